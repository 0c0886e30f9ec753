"""Reading of daily tables, with the same column and symbol inference as tapes."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import TapeError, prefix_errors
from ..formats.cells import compute, is_text, parse_numbers
from ..formats.table import TableSource, get_source_name, open_table
from ..formats.timestamps import NO_TIME, TimeFormat, parse_timestamps
from ..inference.headers import format_columns, normalize_column_name, parse_price_header
from ..inference.layout import ColumnRoles, infer_column_roles, is_daily_table
from ..inference.price_columns import ColumnSamples, group_samples_by_symbol, select_price_columns
from ..options import TapeOptions
from ..sources import get_file_stem, is_recording


def is_daily_source(source: TableSource, options: TapeOptions) -> bool:
    with prefix_errors(get_source_name(source)):
        return not is_recording(source) and is_daily_table(open_table(source), options, get_file_stem(source))


def read_daily_bars(
    source: TableSource, options: TapeOptions, measure_aliases: Mapping[str, Sequence[str]]
) -> pd.DataFrame:
    """Read one row for each day and symbol. `measure_aliases` maps each realized measure to its accepted headers.

    The columns are `date` as written, `timestamp` (`NO_TIME` without a zone), `symbol` if specified, `close` and each
    measure found. `attrs` holds the `columns` used and the number of `malformed_rows`.
    """
    with prefix_errors(get_source_name(source)):
        table = open_table(source)
        columns, (cells, malformed_rows) = infer_column_roles(table, options), table.read_columns()
        groups = group_samples_by_symbol(columns.headers, columns.parse_samples(options.decimal)) or {"": {}}
        groups = {symbol: group for symbol, group in groups.items() if columns.selected_price_index in group} or groups
        roles_by_symbol = {name: _assign_column_roles(columns, groups[name], measure_aliases) for name in groups}
        decimal_mark = options.decimal or table.infer_decimal_mark(
            [index for roles in roles_by_symbol.values() for index in roles.values()]
        )
        micros, has_zone = columns.time_columns.parse_timestamps(cells)
        common_columns = {
            "date": _parse_local_dates(cells[columns.time_columns.timestamp_index], columns.time_columns.time_format),
            "timestamp": np.where(has_zone, micros, NO_TIME),
        }
        if columns.symbol_index is not None:
            common_columns["symbol"] = cells[columns.symbol_index].cast(pa.string()).to_pandas().str.strip()
        frames = [
            pd.DataFrame(
                common_columns
                | {role: parse_numbers(cells[index], decimal_mark) for role, index in roles.items()}
                | ({"symbol": symbol} if symbol else {})
            )
            for symbol, roles in roles_by_symbol.items()
        ]
        rows = pd.concat(frames, ignore_index=True)
        rows = rows.dropna(how="all", subset=[name for name in rows if name != "timestamp"])
        used_headers = {
            role: columns.headers.names[index] for role, index in next(iter(roles_by_symbol.values())).items()
        }
        if "close" in used_headers:
            _reject_negative_closes(rows, used_headers["close"])
    rows.attrs = {"columns": used_headers, "malformed_rows": len(malformed_rows)}
    return rows


def _parse_local_dates(cells: pa.Array, time_format: TimeFormat) -> np.ndarray:
    """Return the dates as written, without zone conversion, which could move midnight to another day."""
    if is_text(cells):
        cells = compute.replace_substring_regex(cells, r"[T ]+\d\d?:\d.*$", "")
    elif getattr(cells.type, "tz", None):
        cells = compute.local_timestamp(cells)
    return parse_timestamps(cells, time_format).micros.view("M8[us]").astype("M8[D]").astype("M8[us]")


def _assign_column_roles(
    columns: ColumnRoles, samples: ColumnSamples, measure_aliases: Mapping[str, Sequence[str]]
) -> dict[str, int]:
    """Return the column index of `close` and of each realized measure that is present."""
    names, index_by_role = columns.headers.names, {}
    for measure, aliases in measure_aliases.items():
        matches = [index for index in samples if normalize_column_name(names[index]) in aliases]
        # Libraries of realized measures have one column for each sampling interval.
        matches = [index for index in matches if names[index].lower() == "rv5"] or matches
        if len(matches) > 1:
            raise TapeError(f"the {measure} may be any of {format_columns(names, matches)}; keep only one of them")
        if matches:
            index_by_role[measure] = matches[0]
    prices = {index: values for index, values in samples.items() if index not in index_by_role.values()}
    price_headers = {index: name for index in prices if (name := parse_price_header(names[index]))}
    # Prefer the adjusted close, since splits and dividends would otherwise appear as returns.
    adjusted_indices = [index for index, name in price_headers.items() if name.is_adjusted and name.role == "close"]
    if columns.selected_price_index is not None:
        if columns.selected_price_index not in samples:
            column = format_columns(names, [columns.selected_price_index])
            raise TapeError(f"--price-column {column} does not hold numbers")
        index_by_role["close"] = columns.selected_price_index
    elif len(samples) == 1 and not measure_aliases:
        [index_by_role["close"]] = samples  # FRED names the column after the series, as in VIXCLS.
    elif price_headers or not index_by_role:
        index_by_role["close"] = (
            adjusted_indices[0] if len(adjusted_indices) == 1 else select_price_columns(names, prices).close[0]
        )
    return index_by_role


def _reject_negative_closes(rows: pd.DataFrame, header: str) -> None:
    """Reject several distinct negative closes, which indicate subtractive adjustment. One is a missing-value marker."""
    negative_rows = rows.loc[rows["close"] < 0]
    if negative_rows["close"].nunique() > 1:
        raise TapeError(
            f"{len(negative_rows):,} closes in {header!r} are negative, such as {negative_rows['close'].iloc[0]:g} on "
            f"{negative_rows['date'].iloc[0].date()}, so the returns of those near zero are false too; "
            "choose the unadjusted closes with --price-column"
        )
