"""The size and currency of each position: which of a row's amounts to use, checked against the others."""

import re
from collections import defaultdict
from math import isclose, isnan, nan
from statistics import median_low
from typing import NamedTuple

import numpy as np

from .....stream.currencies import MINOR_UNITS, infer_currency, parse_currency_pair
from .....stream.symbols import CURRENCY_PATTERN, infer_calendar_name
from .instruments import Instrument
from .rows import Row
from .table import PLACEHOLDER, PositionTable
from .units import CURRENCY_BY_SIGN

_CASH = re.compile(r"(?<![a-z])(cash|money market|pending activity|sweep)(?![a-z])", re.IGNORECASE)
_CASH_CLASS = re.compile(r"(cash|money market)(?!.*(deriv|equit|stock|bond))", re.IGNORECASE)
_CLASS_HEADER = re.compile("asset|sec|instrument$")
_SHARE_CLASS = re.compile(r"(common )?(stocks?|shares?)|stk|eq|equity|equities|etfs?", re.IGNORECASE)
_CODES_BY_SIGN = {"$": ("USD", "CAD", "AUD", "NZD", "HKD", "SGD", "TWD", "MXN"), "¥": ("JPY", "CNY", "CNH")}
# A value and a price may be from slightly different times.
_VALUE_TOLERANCE = 0.03
_OCC_MULTIPLIER = 100.0
_PENCE_CURRENCIES = {*MINOR_UNITS, *MINOR_UNITS.values()}


class StatedAmount(NamedTuple):
    """The fields of a `Position` that give its size."""

    value: float | None
    quantity: float | None
    multiplier: float
    currency: str | None
    is_cash: bool = False


class AmountReader:
    """Reads the amounts of `rows`, which hold `instruments`. A value with no currency is in `base_currency`."""

    def __init__(
        self,
        table: PositionTable,
        rows: list[Row],
        instruments: dict[int, Instrument],
        base_currency: str | None,
        has_value_total: bool,
    ) -> None:
        self._table, self._instruments, self._base_currency = table, instruments, base_currency
        skipped_rows = set(range(len(table))) - instruments.keys()
        checked_rows = [row for row in rows if not isnan(row.quantity) and not isnan(self._get_exposure(row))]
        unchecked_rows = set(range(len(table))) - {row.index for row in checked_rows}
        self._prices, self._fx_rates = (table.parse_numbers(name, unchecked_rows) for name in ("price", "fx_rate"))
        self._multipliers, self._lot_sizes = (
            table.parse_numbers(name, skipped_rows) for name in ("multiplier", "lot_size")
        )
        table.validate_rows(~(self._multipliers <= 0), "multiplier", "must be above zero")
        if table.normalize_header(table.get_header("quantity") or "") in ("lots", "contracts"):
            self._multipliers = np.where(np.isnan(self._multipliers), self._lot_sizes, self._multipliers)
        self._currencies = {self._get_listing_currency(row) for row in rows}
        self._signs = {self._find_sign(row) for row in rows} - {""}
        value_currencies = {table.units["value"].currency, *self._signs, *table.get_texts("value_currency")}
        self._value_currencies = value_currencies - {"", "local"}
        self._stated_currencies: dict[str, set[str]] = defaultdict(set)
        for row in rows:
            self._stated_currencies[row.book] |= {self._get_code(row, "currency")} - {""}
        self._implied_rates = self._infer_rates(checked_rows)
        self._is_converted = any(rate != 1 for rate in self._implied_rates.values())
        self._has_common_currency = has_value_total or self._is_converted or self._are_values_weighted(rows)

    def _infer_rates(self, rows: list[Row]) -> dict[str, float]:
        """Return the exchange rate from each listing currency to that of the values, where priced `rows` imply one."""
        rows_by_currency, rates = defaultdict(list), {}
        for row in rows:
            is_linear = self._instruments[row.index].type in (None, "share", "index")
            if is_linear and not self._is_cash(row) and self._compute_ratio(row) > 0:
                rows_by_currency[self._get_listing_currency(row)].append(row)
        for currency, group in rows_by_currency.items():
            ratios = [self._compute_ratio(row) for row in group]
            rate = median_low(ratios)
            agreeing_count = sum(_is_near(ratio, rate) for ratio in ratios)
            # A round ratio could also be a multiplier.
            is_round = bool(_round_multiplier(rate))
            if self._may_be_converted(currency):
                is_rate = agreeing_count > 1 or not is_round or _is_share(self._instruments[group[0].index])
            else:
                is_rate = agreeing_count > 1 and not is_round
            if any(_is_near(ratio, 1) or (currency in _PENCE_CURRENCIES and _is_near(ratio, 0.01)) for ratio in ratios):
                rates[currency] = 1.0
            elif is_rate and currency != self._table.units["value"].currency:
                rates[currency] = rate
        return rates

    def read_amount(self, row: Row) -> StatedAmount:
        table, instrument = self._table, self._instruments[row.index]
        exposure, multiplier = self._get_exposure(row), float(self._multipliers[row.index])
        if row.side == "long" and (exposure if isnan(row.quantity) else row.quantity) < 0:
            table.reject_row(row.index, "the side long contradicts a negative amount")
        if self._is_cash(row):
            code = re.search(rf"(?<![A-Z]){CURRENCY_PATTERN}(?![A-Z])", row.symbol)
            if isnan(exposure) or (code and not isnan(row.quantity)):
                currency = code[0] if code else self._get_code(row, "price_currency") or self._get_code(row, "currency")
                return StatedAmount(row.quantity, None, 1.0, currency or None, True)
            return StatedAmount(exposure, None, 1.0, self._find_value_currency(row), True)
        if instrument.type == "currency" and instrument.symbol != row.symbol and not isnan(row.quantity):
            return StatedAmount(None, row.quantity, 1.0, None)
        has_unknown_multiplier = isnan(multiplier) and isnan(self._compute_ratio(row))
        is_notional_only = instrument.type == "future" and has_unknown_multiplier and abs(row.notional) > 0
        if isnan(row.quantity) or is_notional_only or not row.symbol:
            self._validate_value(row, instrument, multiplier)
            value = -abs(exposure) if row.quantity < 0 else exposure
            return StatedAmount(value, None, 1.0, self._find_value_currency(row))
        if row.quantity > 0 > exposure and not row.side and not instrument.is_derivative:
            table.reject_row(
                row.index, "the quantity is positive and the value negative; sign the quantity or add a side"
            )
        return StatedAmount(None, row.quantity, self._find_multiplier(row, instrument), self._find_price_currency(row))

    def _get_exposure(self, row: Row) -> float:
        """Return the notional of a future or of a row with no market value, and otherwise the market value."""
        kind = self._instruments[row.index].type
        if kind == "option" and not isnan(row.quantity):
            return row.value
        return row.notional if not isnan(row.notional) and (kind == "future" or not abs(row.value) > 0) else row.value

    def _validate_value(self, row: Row, instrument: Instrument, multiplier: float) -> None:
        exposure, reject_row = self._get_exposure(row), self._table.reject_row
        if isnan(exposure):
            reject_row(row.index, "the symbol is empty; each row needs its own")
        if instrument.delta is not None:
            reject_row(row.index, "a delta applies to a quantity, not a value")
        if not isnan(multiplier) and multiplier != 1 and not (instrument.type == "future" and abs(row.notional) > 0):
            reject_row(row.index, f"the multiplier {multiplier:g} applies to a quantity, not a value")
        if instrument.type == "future" and exposure == 0 and isnan(row.notional) and not self._has_plain_header():
            reject_row(row.index, "a future's market value is not its exposure; give its notional, or a quantity")
        if abs(row.notional) > 0 and not _is_near(abs(exposure), abs(row.notional)) and not _is_share(instrument):
            reject_row(row.index, "the value and the notional differ; remove the column that is not the exposure")

    def _has_plain_header(self) -> bool:
        """Return whether the values are headed `value`, and so follow the schema of position events."""
        return self._table.normalize_header(self._table.get_header("value") or "") == "value"

    def _is_cash(self, row: Row) -> bool:
        instrument = self._instruments[row.index]
        if instrument.type or parse_currency_pair(row.symbol):
            return False
        if any(_CLASS_HEADER.match(key) and _CASH_CLASS.match(text) for key, text in instrument.classes.items()):
            return True
        # CASH is also a ticker, and `Cash` under `Type` may be the kind of account.
        label = row.symbol or self._table.get_texts("description")[row.index]
        if _CASH.search(label) and not re.fullmatch(r"CASH(\.\w+)?|cash", row.symbol):
            return True
        texts = [label, self._table.get_texts("description")[row.index]]
        if isnan(row.quantity):
            is_unpriced = "quantity" in self._table and "price" in self._table
            return is_unpriced and any(map(_CASH.search, [*texts, *instrument.classes.values()]))
        is_at_par = isclose(row.quantity, row.value, rel_tol=1e-3)
        return is_at_par and (not row.symbol or any(map(_CASH.search, texts)))

    def _compute_ratio(self, row: Row) -> float:
        """Return the value over quantity x price x any stated multiplier, or NaN if one of them is missing or 0."""
        product = row.quantity * self._prices[row.index] * np.nan_to_num(self._multipliers[row.index], nan=1)
        return (abs(float(self._get_exposure(row) / product)) or nan) if product else nan

    def _find_multiplier(self, row: Row, instrument: Instrument) -> float:
        """Return the stated multiplier, or the one that the value implies. Reject a value that contradicts the row."""
        stated, ratio = float(self._multipliers[row.index]), self._compute_ratio(row)
        # A future's market value may be its unrealized P&L.
        if not isnan(stated) and (isnan(ratio) or (instrument.type == "future" and isnan(row.notional))):
            return stated
        if isnan(ratio):
            if instrument.is_contract_symbol and isnan(self._lot_sizes[row.index]):
                return _OCC_MULTIPLIER
            if self._lot_sizes[row.index] > 1 or (instrument.is_derivative and row.quantity and not isnan(row.value)):
                self._table.reject_row(
                    row.index, "the units per contract or lot are unknown; add a column named multiplier"
                )
            return 1.0
        fx_rate, currency = float(self._fx_rates[row.index]) or nan, self._get_listing_currency(row)
        rates = [self._implied_rates.get(currency, 1.0), fx_rate, 1 / fx_rate]
        # Allow for a value that is rounded to its unit, and a price that is rounded to cents.
        value, unit = abs(self._get_exposure(row)), self._table.units["value"].scale
        rounding = (0 if value % unit else unit / 2 / value) + 0.005 / abs(self._prices[row.index])
        # Prices may be in pence, or in percent of a bond's face value.
        for scale in [1.0] if instrument.is_derivative else [1.0, 0.01]:
            if any(isclose(ratio, rate * scale, rel_tol=_VALUE_TOLERANCE + min(rounding, 0.3)) for rate in (1, *rates)):
                is_percent = currency not in _PENCE_CURRENCIES and not _is_share(instrument)
                return (scale if is_percent else 1.0) if isnan(stated) else stated
        may_be_rate = self._may_be_converted(currency) and currency not in self._implied_rates and isnan(fx_rate)
        if isnan(stated) and (instrument.is_derivative or not (may_be_rate or _is_share(instrument))):
            multipliers = {_round_multiplier(ratio / rate) for rate in rates} - {None}
            if len(multipliers) == 1 and (multiplier := multipliers.pop()):
                return multiplier
        self._table.reject_row(
            row.index,
            f"the value is {ratio:.6g} times quantity x price x multiplier; "
            "correct the row, or give the multiplier, the fx rate or the value's unit",
        )

    def _get_code(self, row: Row, name: str) -> str:
        text = self._table.get_texts(name)[row.index]
        if PLACEHOLDER.fullmatch(text):
            return ""
        code = "GBX" if text == "GBp" else CURRENCY_BY_SIGN.get(text, text.upper())
        return _CODES_BY_SIGN.get(code, (code,))[0]

    def _get_listing_currency(self, row: Row) -> str:
        return (
            self._get_code(row, "price_currency") or self._get_code(row, "currency") or infer_currency(row.symbol) or ""
        )

    def _may_be_converted(self, currency: str) -> bool:
        """Return whether the values of rows that are listed in `currency` may be in another."""
        return len(self._currencies) > 1 or any(
            currency not in _CODES_BY_SIGN.get(code, (code,)) for code in self._value_currencies
        )

    def _find_sign(self, row: Row) -> str:
        text = self._table.get_texts("value")[row.index] + self._table.get_texts("notional")[row.index]
        return next((code for sign, code in CURRENCY_BY_SIGN.items() if sign in text), "")

    def _are_values_weighted(self, rows: list[Row]) -> bool:
        """Return whether the values are proportional to the weights, which shows that they share a currency."""
        if len(self._currencies) < 2 or "weight" not in self._table:
            return False
        weights = np.abs(self._table.parse_numbers("weight", set(range(len(self._table))) - self._instruments.keys()))
        pairs = np.array([(abs(row.value), weights[row.index]) for row in rows])
        values, weights = pairs[~np.isnan(pairs).any(axis=1)].T
        return bool(values.sum() and weights.sum()) and np.allclose(
            values / values.sum(), weights / weights.sum(), 0.01, 1e-4
        )

    def _find_price_currency(self, row: Row) -> str | None:
        """Return the currency of the symbol's prices, or None if it is to be inferred from the symbol."""
        explicit = self._get_code(row, "price_currency")
        currency = explicit or self._get_code(row, "currency")
        inferred = infer_calendar_name(row.symbol) and infer_currency(row.symbol)
        if not (currency and inferred) or currency == inferred or isnan(self._get_exposure(row)):
            return currency or None
        # An export says GBP for shares that are quoted in pence, and may give the account's currency on every row.
        if MINOR_UNITS.get(inferred) == currency:
            return None
        if explicit or len(self._stated_currencies[row.book]) > 1:
            return currency
        if inferred in MINOR_UNITS:
            self._table.reject_row(
                row.index,
                f"{row.symbol} may be quoted in {currency} or {inferred}; "
                "head the column price currency or value currency",
            )
        return None

    def _find_value_currency(self, row: Row) -> str | None:
        """Return the currency of the row's value, or None if that is the base currency."""
        table, column_currency = self._table, self._get_code(row, "currency")
        unit = table.units["value" if self._get_exposure(row) == row.value else "notional"]
        candidates = (unit.currency, self._find_sign(row), self._get_code(row, "value_currency"))
        currency = max(candidates, key=lambda text: (text == "local", text.isupper(), len(text)))
        if currency == "local":
            return self._get_listing_currency(row) or None
        is_mixed = len(self._stated_currencies[row.book]) > 1
        if codes := _CODES_BY_SIGN.get(currency):
            if column_currency in codes and not (is_mixed and (self._has_common_currency or unit.currency)):
                currency = column_currency
            elif self._base_currency in codes or not (self._base_currency or len(self._signs) > 1):
                return None
            else:
                currency = codes[0]
        elif not currency and column_currency:
            if "price_currency" not in table and (self._is_converted or (is_mixed and self._has_common_currency)):
                return None
            if is_mixed and not self._has_plain_header() and len(self._implied_rates) < 2:
                table.reject_row(
                    row.index,
                    f"the value may be in {column_currency} or in the account's currency; "
                    "add (local) or a currency such as (USD) to its header",
                )
            currency = column_currency
        # With no currency, a value in the base currency keeps the risk of its listing's exchange rate.
        is_in_base = (
            currency == self._base_currency
            and infer_calendar_name(row.symbol)
            and infer_currency(row.symbol) != currency
        )
        return None if currency in ("", "base") or is_in_base else currency


def _is_share(instrument: Instrument) -> bool:
    return not instrument.is_derivative and any(map(_SHARE_CLASS.fullmatch, instrument.classes.values()))


def _is_near(first: float, second: float) -> bool:
    return isclose(first, second, rel_tol=_VALUE_TOLERANCE)


def _round_multiplier(ratio: float) -> float | None:
    """Return the contract size that `ratio` equals up to rounding, or None if it is not a plausible one."""
    rounded = float(f"{ratio:.3g}")
    is_plausible = rounded in (0.1, 0.5, 2.5) or (rounded >= 2 and rounded.is_integer())
    return rounded if is_plausible and isclose(ratio, rounded, rel_tol=2e-4) else None
