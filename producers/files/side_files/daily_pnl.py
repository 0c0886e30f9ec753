"""Reading of a firm's actual P&L: one row for each book and date, in any supported table format."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC
from itertools import takewhile, tee
from typing import TYPE_CHECKING

from ..aliases import ALIASES
from ..errors import TapeError, prefix_errors
from ..formats.named_table import NamedTable
from ..formats.table import TableSource
from ..formats.timestamps import NO_TIME
from .books.units import Unit, find_title_unit, parse_unit

if TYPE_CHECKING:
    import pandas as pd

_TIME_OF_DAY = re.compile(r"[T ]\d\d?:\d\d.*")


class _PnlTable(NamedTable):
    """A table that keeps the titles above its header, because they may state the unit of the amounts."""

    def _open_rows(
        self, source: TableSource, is_header: Callable[[list[str]], bool]
    ) -> tuple[str, Iterator[tuple[int, list[str]]]]:
        delimiter, rows = super()._open_rows(source, is_header)
        rows, first_rows = tee(rows)
        self._titles = [" ".join(row) for _, row in takewhile(lambda line: not is_header(line[1]), first_rows)]
        return delimiter, rows

    def find_unit(self) -> Unit:
        """Return the scale and the currency code that the amounts' header states, or else the titles."""
        with prefix_errors(f"{self.source_name}, column {self.get_header('amount')!r}"):
            units = [parse_unit(self.get_header_suffix("amount")), *map(find_title_unit, self._titles)]
            scales = [unit.scale for unit in units if unit.scale != 1]
            if units[0].scale == 1 and len(set(scales)) > 1:
                raise TapeError("the titles state several units; give the unit in the header")
        return Unit(next(iter(scales), 1.0), next((unit.currency for unit in units if unit.currency.isupper()), ""))


def read_daily_pnl(source: TableSource, date_order: str | None = None) -> pd.DataFrame:
    """Return the columns `book`, `date`, `amount` (negative for a loss) and `currency`. An empty cell is null."""
    import pandas as pd

    aliases = {name: ALIASES["positions"][name] for name in ("book", "currency")} | ALIASES["daily_pnl"]
    table = _PnlTable(source, aliases, ["book", "date", "amount"], date_order=date_order, has_amounts=True)
    # The date is taken as written, because a conversion to UTC could move it to an adjacent day.
    table.set_texts("date", [_TIME_OF_DAY.sub("", text) for text in table.get_texts("date")])
    times, _ = table.parse_times("date", UTC)
    unit = table.find_unit()
    rows = pd.DataFrame(
        {
            "book": table.get_texts("book"),
            "date": pd.Series(times.view("M8[us]")).where(times != NO_TIME).dt.normalize(),
            "amount": table.parse_numbers("amount") * unit.scale,
            "currency": [code.upper() or unit.currency or None for code in table.get_texts("currency")],
        }
    )
    is_repeated = rows.duplicated(["book", "date"]) & rows["date"].notna()
    table.validate_rows(
        ~is_repeated.to_numpy(), "date", "is repeated for this book; give one row for each book and date"
    )
    return rows
