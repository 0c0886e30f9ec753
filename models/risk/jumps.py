"""Lee and Mykland's jump test, against the variance that was forecast for the bar."""

from math import log, pi, sqrt

from ...stream.jit.compiled import kernel

# The probability of a false positive per day if the variance were known. Forecast errors raise it.
_DAILY_FALSE_POSITIVE_RATE = 0.001
_GUMBEL_QUANTILE = -log(-log(1 - _DAILY_FALSE_POSITIVE_RATE))


@kernel
def compute_jump_threshold(bars_per_day: int) -> float:
    """Return the critical value, in standard deviations, for the largest of `bars_per_day` absolute returns."""
    root = sqrt(2 * log(bars_per_day))
    return root - (log(pi) + log(log(bars_per_day))) / (2 * root) + _GUMBEL_QUANTILE / root
