"""Writes the forecast record's JSON Schema to docs/. Run it after changing the record."""

import json
from pathlib import Path
from typing import Any

import msgspec

from volstream.stream.schema.forecast import Forecast

SCHEMA_FILE = Path(__file__).resolve().parents[1] / "docs" / "forecast.schema.json"


def build_forecast_schema() -> dict[str, Any]:
    record = msgspec.json.schema(Forecast)["$defs"]["Forecast"]
    for name in ("time", "valid_until", "last_trade", "next_announcement_time"):
        record["properties"][name]["format"] = "date-time"
    record["required"] = list(record["properties"])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **record}


if __name__ == "__main__":
    SCHEMA_FILE.write_text(json.dumps(build_forecast_schema(), indent=2) + "\n")
