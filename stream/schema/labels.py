"""Short labels, such as an announcement's kind, stored at the fixed width that kernels need."""

import re
from functools import lru_cache
from hashlib import blake2b
from typing import Annotated

import numpy as np

from .events import MAX_LABEL_LENGTH

LABEL_DTYPE = np.dtype(f"S{MAX_LABEL_LENGTH}")
Label = Annotated[bytes, LABEL_DTYPE]
_FISCAL_PERIOD = r"[qh][1-4]|[1-4][qh]|fy|(quarter(ly)?|annual|interim|year(ly)?|financial)_"
_EARNINGS = re.compile(rf"(^|_)(earnings?|eps)(\d|_|$)|(^|_)({_FISCAL_PERIOD})\w*results?(_|$)|^results_([qh]\d|fy)")
# Wage statistics, such as average hourly earnings, are not a company's earnings.
_WAGE_STATISTIC = re.compile(r"(^|_)(hourly|weekly|average|avg|real_earnings|cash_earnings)(_|$)")


def canonicalize_announcement_kind(label: str) -> str:
    """Return `earnings` for a `label` such as `earnings_release` or `q4_2025_results`, and any other unchanged."""
    return "earnings" if _EARNINGS.search(label) and not _WAGE_STATISTIC.search(label) else label


@lru_cache(maxsize=256)
def decode_label(padded: bytes) -> str | None:
    return padded.rstrip(b"\0").decode() or None


@lru_cache(maxsize=256)
def hash_label(label: bytes) -> int:
    """Return a nonzero 56-bit hash of `label`. Kernels compare hashes, because comparing bytes in numba is slow."""
    return int.from_bytes(blake2b(label, digest_size=7).digest(), "little") + 1
