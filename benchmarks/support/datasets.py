"""Real market data: the tapes under `VOLSTREAM_DATA`, and the S&P 500 series of arch."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from arch.data import sp500

from volstream import EngineSettings
from volstream.producers.files.options import TapeOptions
from volstream.producers.files.reader import read_tapes
from volstream.producers.files.side_files.inputs import SideInputs
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.rows import concatenate_records

INDEX_TAPES = ("sp500", "nifty", "shanghai")


def get_data_path(name: str) -> Path:
    """Return the path of the file `name` under `VOLSTREAM_DATA`, or exit if it is missing."""
    path = Path(os.environ.get("VOLSTREAM_DATA", ""), name)
    if not path.is_file():
        sys.exit(f"{path} does not exist: set VOLSTREAM_DATA to the directory that contains {name}")
    return path


def load_tape_events(name: str, orats: Path | None = None, **inputs: Any) -> list[EventBatch]:
    """Return one event batch per symbol of the tape `name`. `inputs` are keywords of `SideInputs`."""
    rows_by_symbol: dict[str, list] = {}
    path = get_data_path(f"tapes/{name}.parquet")
    for batch in read_tapes(path, TapeOptions(), EngineSettings(), orats=orats, inputs=SideInputs(**inputs)):
        rows_by_symbol.setdefault(batch.symbol, []).append(batch.rows)
    return [EventBatch(symbol, concatenate_records(rows)) for symbol, rows in rows_by_symbol.items()]


def load_sp500_returns() -> np.ndarray:
    """Return the daily log returns of the S&P 500 from 1999 to 2018, from arch's sample data."""
    return np.diff(np.log(sp500.load()["Adj Close"].to_numpy()))
