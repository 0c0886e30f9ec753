"""The loss function that scores variance forecasts."""

from typing import Any

import numpy as np


def compute_qlike(realized: Any, forecasts: Any) -> Any:
    """Return y/f − ln(y/f) − 1 for positive `realized` y and `forecasts` f, as scalars or arrays.

    The loss ranks forecasts consistently even if y is a noisy proxy of the variance. Patton (2011), "Volatility
    forecast comparison using imperfect volatility proxies".
    """
    ratios = realized / forecasts
    return ratios - np.log(ratios) - 1
