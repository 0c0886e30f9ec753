"""Matches a firm's actual daily P&L with the days of its books, and accounts for every row that does not match."""

from collections.abc import Collection
from typing import Any

import pandas as pd

from ...stream.times import DAY


class ActualPnl:
    """The rows of `read_daily_pnl` that belong to `selected_names`, or all rows if that is empty.

    `unselected_count` counts the rows that the selection of books and times has excluded so far.
    """

    def __init__(self, rows: pd.DataFrame, selected_names: Collection[str]) -> None:
        selected_rows = rows.loc[rows["book"].isin(list(selected_names))] if selected_names else rows
        self._rows_by_book = dict(iter(selected_rows.groupby("book")))
        self._empty_rows = rows.iloc[:0]
        self.unselected_count = len(rows) - len(selected_rows)

    def match_days(
        self, book: str, days: pd.DataFrame, currency: str | None, time_range: tuple[int, int]
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Join the rows of `book` with its `days` by date. Return the matched rows, and the others with their `cause`.

        `currency` is the book's, if it has one. `days["is_selected"]` marks the VaR published within `time_range`.
        """
        pnl_rows = self._rows_by_book.pop(book, self._empty_rows)
        rows = days.loc[days["has_var"]].merge(pnl_rows, "outer", on="date", sort=True)
        first_date, last_date = pd.to_datetime([time // DAY for time in time_range], unit="D")
        is_date_selected = ~((rows["date"] < first_date) | (rows["date"] > last_date))
        is_selected = rows["is_selected"].fillna(is_date_selected).astype(bool)
        self.unselected_count += int(rows.loc[~is_selected, "book"].count())
        cases: list[Any] = [
            (rows["start"].isna(), "no_var"),
            (rows["amount"].isna(), "no_actual_pnl"),
            (rows["currency"].notna() & (rows["currency"] != currency) & bool(currency), "other_currency"),
        ]
        rows = rows.assign(cause=pd.Series(None, rows.index, object).case_when(cases)).loc[is_selected]
        return rows.loc[rows["cause"].isna()], rows.dropna(subset="cause")

    def list_unknown_books(self) -> list[pd.DataFrame]:
        """Return the rows of each book that `match_days` was not called for."""
        return [rows.assign(name=book, cause="unknown_book") for book, rows in self._rows_by_book.items()]
