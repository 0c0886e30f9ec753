"""Recursive GARCH(1,1) as a river forecaster."""

from river.time_series.base import Forecaster

from ...stream.errors import SettingsError
from ...stream.jit.compiled import entry_point
from ...stream.jit.record import Array
from ..numerics.garch import GarchSettings, GarchState, create_garch_settings, initialize_garch, update_garch
from .validation import validate_finite, validate_positive


@entry_point
def _update_state(states: Array[GarchState], final_forgetting: float, warm_up: int, square: float) -> None:
    update_garch(states[0], GarchSettings(final_forgetting, warm_up), square)


class RecursiveGarch(Forecaster):
    """GARCH(1,1), h' = ω + α·y² + β·h, with ω, α and β estimated anew after every return.

    It learns from returns of any scale, and forecasts their variance, in that scale squared.

    Parameters
    ----------
    alpha, beta
        The initial estimates. Their sum must be below 0.999.
    half_life
        The number of returns after which an observation has half its weight.
    warm_up
        The number of returns that set the scale before estimation begins.

    Examples
    --------
    >>> model = RecursiveGarch()
    >>> for log_return in [0.01, -0.01] * 50:
    ...     model.learn_one(log_return)
    >>> [round(variance, 6) for variance in model.forecast(2)]
    [0.0001, 0.0001]

    References
    ----------
    Hendrych and Cipra (2018), on recursive estimation of GARCH, Kybernetika 54(6), 1138.
    """

    def __init__(self, alpha: float = 0.05, beta: float = 0.9, half_life: float = 1386, warm_up: int = 60) -> None:
        validate_positive(alpha=alpha, beta=beta, half_life=half_life, warm_up=warm_up)
        if alpha + beta >= 0.999:
            raise SettingsError(f"alpha + beta must be below 0.999, not {alpha + beta}")
        self.alpha, self.beta, self.half_life, self.warm_up = alpha, beta, half_life, warm_up
        self._states, state = GarchState.allocate()
        self._settings = create_garch_settings(half_life, int(warm_up))
        initialize_garch(state, self._settings, alpha, beta)

    def learn_one(self, y: float, x: dict | None = None) -> None:
        _update_state(self._states, *self._settings, validate_finite("y", y) ** 2)

    def forecast(self, horizon: int, xs: object = None) -> list[float]:
        """Return the variance of each of the next `horizon` returns, or zeros before the first nonzero return."""
        omega, alpha, beta = self.parameters
        variance, variances = float(self._states["variance"][0] * self._states["scale"][0]), []
        for _ in range(horizon):
            variances.append(variance)
            variance = omega + (alpha + beta) * variance
        return variances

    @property
    def parameters(self) -> tuple[float, float, float]:
        """The current ω, α and β."""
        state = self._states[0]
        omega, alpha, beta = state["weights"].tolist()
        return omega * float(state["scale"]), alpha, beta
