"""The accepted column headers of every reader, by table and canonical column name."""

import tomllib
from pathlib import Path

ALIASES: dict[str, dict[str, list[str]]] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
