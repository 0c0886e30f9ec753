"""Reads published records from replay files, the archive or a DataFrame, one symbol or book at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds

from ...stream.schema.outcomes import OUTCOME_HORIZONS, OUTCOME_INPUTS
from ...stream.schema.tables import BOOK_TABLE_SCHEMA, FORECAST_TABLE_SCHEMA
from ..errors import MAX_NAMES_IN_MESSAGE, ResearchError

type PublishedRecordSource = str | PathLike[str] | pd.DataFrame

_REQUIRED_COLUMNS = {
    "symbol": ("time", "variance_1d", "price", "log_return", "overnight_return", "rv_today", "variance_to_close"),
    "book": ("time", "variance_1d", "at_close", "static_profit_today", "rv_today_total"),
}
_OPTIONAL_COLUMNS = (
    *OUTCOME_INPUTS,
    *(f"variance_{horizon}" for horizon in (*OUTCOME_HORIZONS, "1d_low", "1d_high")),
    *(f"vol_{horizon}" for horizon in OUTCOME_HORIZONS),
    *(name for name in FORECAST_TABLE_SCHEMA.names if name.startswith(("value_at_risk", "shortfall"))),
    *("generation", "status", "calendar", "valid_until", "published", "iv_10d", "iv_30d"),
    *("next_announcement", "next_announcement_time"),
)
_COLUMNS_BY_KEY = {"symbol": _OPTIONAL_COLUMNS, "book": (*_OPTIONAL_COLUMNS, *BOOK_TABLE_SCHEMA.names)}
_COLUMN_TYPES = {field.name: field.type for field in (*BOOK_TABLE_SCHEMA, *FORECAST_TABLE_SCHEMA)}
_COLUMN_TYPES["published"] = _COLUMN_TYPES["time"]
_ROWS_PER_PASS = 1_000_000


class PublishedRecordReader:
    """An iterable of (name, records) pairs. `key_column`, "symbol" or "book", is the column that holds the name."""

    def __init__(
        self, source: PublishedRecordSource | Sequence[PublishedRecordSource], selected_names: Sequence[str] = ()
    ) -> None:
        sources = [source] if isinstance(source, str | PathLike | pd.DataFrame) else list(source)
        parts = [
            part for item in sources for part in ([item] if isinstance(item, pd.DataFrame) else _list_files(Path(item)))
        ]
        if not parts:
            raise ResearchError("no forecasts were given")
        self._source_name = str(sources[0]) if isinstance(parts[0], Path) else "the DataFrame"
        with self._translate_read_errors():
            key_columns = {_detect_key_column(part) for part in parts}
            if len(key_columns) > 1:
                raise ResearchError("the input has records of both symbols and books; evaluate them separately")
            self.key_column = key_columns.pop()
            column_names = dict.fromkeys(
                [self.key_column, *_REQUIRED_COLUMNS[self.key_column], *_COLUMNS_BY_KEY[self.key_column]]
            )
            schema = pa.schema((name, _COLUMN_TYPES[name]) for name in column_names)
            self._dataset = ds.dataset([_open_dataset(part, schema) for part in parts], schema)
            self._row_counts = self._count_rows(selected_names)

    def __len__(self) -> int:
        return len(self._row_counts)

    def __iter__(self) -> Iterator[tuple[str, pd.DataFrame]]:
        """Yield each name's records, sorted by time and then by publication order.

        The data is read in passes of about `_ROWS_PER_PASS` rows, so an archive may be larger than memory.
        """
        pass_indices = (self._row_counts.cumsum() - self._row_counts) // _ROWS_PER_PASS
        for _, row_counts in self._row_counts.groupby(pass_indices):
            with self._translate_read_errors():
                table = self._dataset.to_table(filter=ds.field(self.key_column).isin(list(row_counts.index)))
            sorted_table = table.sort_by(
                [(name, "ascending") for name in (self.key_column, "time", "generation", "published")]
            )
            for name, records in sorted_table.to_pandas().dropna(subset="time").groupby(self.key_column):
                yield _unescape_name(str(name)), records

    def _count_rows(self, selected_names: Sequence[str]) -> pd.Series:
        """Count the rows of each selected name, or of all names if `selected_names` is empty."""
        batches = self._dataset.to_batches(columns=[self.key_column])
        batch_counts = [batch[0].value_counts().flatten() for batch in batches if len(batch)]
        if not batch_counts:
            raise ResearchError(f"{self._source_name} contains no records")
        names, row_counts = (pa.chunked_array(chunks).to_pandas() for chunks in zip(*batch_counts, strict=True))
        row_counts = row_counts.groupby(names).sum()
        available_names = row_counts.index.map(_unescape_name)
        if missing_names := [name for name in selected_names if name not in available_names]:
            raise ResearchError(
                f"{self._source_name} has no {self.key_column} {missing_names[0]!r}; "
                f"it has {', '.join(available_names[:MAX_NAMES_IN_MESSAGE])}"
                + " and more"
                * (len(available_names) > MAX_NAMES_IN_MESSAGE)
            )
        return row_counts[available_names.isin(selected_names)] if selected_names else row_counts

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
            raise ResearchError(f"cannot read {self._source_name} as records that volstream wrote: {error}") from None


def _list_files(path: Path) -> list[Path]:
    """List a single file, a directory's Parquet files, or else those of its only namespace subdirectory."""
    if not path.exists():
        raise ResearchError(f"there is no file or directory {path}")
    if not path.is_dir():
        return [path]
    files = sorted(path.glob("[!.]*.parquet")) or sorted(path.glob("[!.]*/[!.]*.parquet"))
    directories = sorted({str(file.parent) for file in files})
    if len(directories) != 1:
        advice = f"; name one of {', '.join(directories)}" if directories else ""
        raise ResearchError(f"the directory {path} contains no Parquet files{advice}")
    return files


def _detect_key_column(part: Path | pd.DataFrame) -> str:
    """Return "book" or "symbol". Raise `ResearchError` if `part` lacks a column required for that record type."""
    column_names = list(part.columns) if isinstance(part, pd.DataFrame) else _open_dataset(part, None).schema.names
    key_column = "book" if "book" in column_names else "symbol"
    if missing_columns := [name for name in (key_column, *_REQUIRED_COLUMNS[key_column]) if name not in column_names]:
        source_name = part if isinstance(part, Path) else "the DataFrame"
        column_preview = str(column_names[:MAX_NAMES_IN_MESSAGE])[1:-1]
        raise ResearchError(
            f"{source_name} lacks {', '.join(missing_columns)}; its columns begin {column_preview[:100]}. "
            "It must contain records written by `volstream replay --out`, `--books-out` or the archive, "
            "in Parquet or CSV format"
        )
    return key_column


def _open_dataset(part: Path | pd.DataFrame, schema: Any) -> ds.Dataset:
    """Open `part` with `schema`. Columns that an earlier release did not write are null."""
    if isinstance(part, pd.DataFrame):
        table = pa.Table.from_pandas(part.filter(schema.names), preserve_index=False)
        columns = [table[name] if name in part else pa.nulls(len(part)) for name in schema.names]
        return ds.dataset(pa.table(columns, schema.names).cast(schema))
    if part.name.lower().endswith((".csv", ".csv.gz")):
        convert_options = pyarrow.csv.ConvertOptions(null_values=[""], strings_can_be_null=True)
        return ds.dataset(part, schema, ds.CsvFileFormat(convert_options=convert_options))
    scan_options = ds.ParquetFragmentScanOptions(page_checksum_verification=True)
    return ds.dataset(part, schema, ds.ParquetFileFormat(default_fragment_scan_options=scan_options))


def _unescape_name(text: str) -> str:
    """Remove the leading apostrophe that stops a spreadsheet from evaluating a CSV cell as a formula."""
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text
