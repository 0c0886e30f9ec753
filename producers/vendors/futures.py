"""Maps Yahoo's continuous futures tickers, such as `ES=F`, to dated contracts, such as `ESH27.CME`."""

from datetime import UTC, datetime, timedelta
from itertools import count

from .errors import NotFoundError

_MONTH_CODES = "FGHJKMNQUVXZ"
_SATURDAY = 5
# Roots: the exchange suffix, the liquid delivery months, and the latest roll date in days after the first day of the
# delivery month. That date precedes both the expiry and the first notice day.
_CONTRACT_SPECIFICATIONS = {
    "ES MES NQ MNQ RTY M2K": ("CME", "HMUZ", 14),
    "YM MYM": ("CBT", "HMUZ", 14),
    "NKD": ("CME", "HMUZ", 6),
    "6A 6B 6C 6E 6J 6M 6N 6S": ("CME", "HMUZ", 11),
    "BTC MBT ETH": ("CME", _MONTH_CODES, 20),
    "ZT ZF ZN TN ZB UB": ("CBT", "HMUZ", -4),
    "GC MGC": ("CMX", "GJMQZ", -4),
    "SI SIL HG": ("CMX", "HKNUZ", -4),
    "PL": ("NYM", "FJNV", -4),
    "PA": ("NYM", "HMUZ", -4),
    "CL MCL": ("NYM", _MONTH_CODES, -15),
    "NG HO RB": ("NYM", _MONTH_CODES, -8),
    "BZ": ("NYM", _MONTH_CODES, -38),
    "ZC ZW KE ZO": ("CBT", "HKNUZ", -4),
    "ZS": ("CBT", "FHKNX", -4),
    "ZL ZM": ("CBT", "FHKNZ", -4),
    "LE": ("CME", "GJMQVZ", -4),
    "HE": ("CME", "GJMNQVZ", -4),
    "KC CC": ("NYB", "HKNUZ", -18),
    "CT": ("NYB", "HKNZ", -18),
    "SB": ("NYB", "HKNV", -11),
}
_SPECIFICATION_BY_TICKER = {
    f"{root}=F": specification for roots, specification in _CONTRACT_SPECIFICATIONS.items() for root in roots.split()
}


def find_active_contract(ticker: str, time: datetime) -> str:
    """Return the dated contract that represents the continuous `ticker` at `time`. Rolls are on Saturdays at 12:00 UTC.

    >>> find_active_contract("ES=F", datetime(2024, 12, 16, tzinfo=UTC))
    'ESH25.CME'
    """
    if ticker not in _SPECIFICATION_BY_TICKER:
        raise NotFoundError(
            f"Yahoo does not adjust {ticker} for rolls, and its contract months are unknown; "
            "name a dated contract such as ESH27.CME, or give the rolls with --adjustments"
        )
    suffix, month_codes, roll_offset_days = _SPECIFICATION_BY_TICKER[ticker]
    for month_count in count(time.year * 12 + time.month - 1):
        year, month_index = divmod(month_count, 12)
        latest_roll_time = datetime(year, month_index + 1, 1, 12, tzinfo=UTC) + timedelta(roll_offset_days)
        roll_time = latest_roll_time - timedelta((latest_roll_time.weekday() - _SATURDAY) % 7)
        if _MONTH_CODES[month_index] in month_codes and time < roll_time:
            return f"{ticker.removesuffix('=F')}{_MONTH_CODES[month_index]}{year % 100:02}.{suffix}"
    raise AssertionError("unreachable")
