"""The built-in backtest models, and the resolution of model names and user regressors."""

import ast
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...stream.errors import SettingsError
from ...stream.runtime.plugin_loader import import_object
from ...stream.schema.forecast import MODELS as ENGINE_MODELS
from ..backtesting.config import BacktestConfig, ForecastTarget
from ..backtesting.walk_forward import WalkForward
from ..errors import MissingExtraError, ResearchError
from ..sources.history import ENGINE_HORIZON_DAYS
from . import baselines, garch, har, regressors, svr_garch

type Forecaster = Callable[[WalkForward], np.ndarray]

VARIANCE_TARGETS: tuple[ForecastTarget, ...] = ("variance",)
PRICE_TARGETS: tuple[ForecastTarget, ...] = ("return", "close")
ALL_TARGETS = VARIANCE_TARGETS + PRICE_TARGETS
ENGINE_FAMILY, BASELINE_FAMILY, HAR_FAMILY, GARCH_FAMILY = "engine", "baseline", "HAR", "GARCH"
ML_FAMILY, NEURAL_FAMILY, USER_FAMILY = "machine learning", "neural network", "yours"
OUTCOME_COLUMN = "outcome"

_MODEL_SETS = ("default", "full")
_EXTRA_LIBRARIES = {"ml": ("sklearn", "xgboost"), "neural": ("jax", "optax")}
_MISSING_COLUMN_REASONS = {
    "return": "needs closes or returns",
    "quarticity": "needs an intraday tape or realized quarticity",
    "iv_30d": "needs ORATS history",
    "forecast_20d": "needs ORATS history with orFcst20d",
    "variance_1d": "needs an intraday tape",
}


@dataclass(frozen=True)
class BacktestModel:
    """A model and its requirements. An empty `supported_horizons` allows any horizon.

    If `is_close_to_close`, it forecasts the variance of returns, which realized variance may understate.
    """

    name: str
    family: str
    forecaster: Forecaster
    required_column: str = "variance"
    targets: tuple[ForecastTarget, ...] = VARIANCE_TARGETS
    supported_horizons: tuple[int, ...] = ()
    required_extra: str | None = None
    is_slow: bool = False
    is_close_to_close: bool = False

    def get_skip_reason(self, days: pd.DataFrame, config: BacktestConfig) -> str | None:
        """Return the reason that the model cannot run on `days` with `config`, or None if it can."""
        if config.target not in self.targets:
            return f"does not forecast the {config.target}"
        if self.required_column not in days:
            return _MISSING_COLUMN_REASONS[self.required_column]
        if self.supported_horizons and config.horizon not in self.supported_horizons:
            return f"needs a horizon of {' or '.join(map(str, self.supported_horizons))}"
        return None

    def get_missing_extra_message(self) -> str | None:
        if (extra := self.required_extra) and not all(map(find_spec, _EXTRA_LIBRARIES[extra])):
            return f'needs the {extra} extra: in the volstream directory, run pip install ".[{extra}]"'
        return None


def _import_lazily(module: str, function: str) -> Forecaster:
    """Return a forecaster that imports its module, and so its libraries, on the first call."""
    return lambda walk_forward: getattr(import_module(f"{__package__}.{module}"), function)(walk_forward)


def _make_engine_model(name: str, column_prefix: str, horizons: tuple[int, ...]) -> BacktestModel:
    def read_forecasts(walk_forward: WalkForward) -> np.ndarray:
        return walk_forward.get_column(f"{column_prefix}variance_{walk_forward.horizon}d")

    return BacktestModel(name, ENGINE_FAMILY, read_forecasts, "variance_1d", supported_horizons=horizons)


def _make_ml_model(name: str, forecaster: Forecaster, is_slow: bool = False) -> BacktestModel:
    return BacktestModel(name, ML_FAMILY, forecaster, targets=ALL_TARGETS, required_extra="ml", is_slow=is_slow)


_make_return_model = partial(BacktestModel, is_close_to_close=True)
_make_network = partial(BacktestModel, targets=ALL_TARGETS, required_extra="neural")

MODEL_CATALOG = {
    model.name: model
    for model in (
        _make_engine_model("engine", "", ENGINE_HORIZON_DAYS),
        *(_make_engine_model(f"engine-{name}", f"{name}_", (1,)) for name in ENGINE_MODELS),
        BacktestModel("no-change", BASELINE_FAMILY, baselines.forecast_no_change, targets=PRICE_TARGETS),
        _make_return_model("historical", BASELINE_FAMILY, baselines.forecast_historical),
        _make_return_model("ewma", BASELINE_FAMILY, baselines.forecast_ewma),
        _make_return_model("implied", BASELINE_FAMILY, baselines.forecast_implied, "iv_30d"),
        _make_return_model("orats", BASELINE_FAMILY, baselines.forecast_orats, "forecast_20d"),
        BacktestModel("har", HAR_FAMILY, har.forecast_har),
        BacktestModel("harq", HAR_FAMILY, har.forecast_harq, "quarticity"),
        BacktestModel("log-har", HAR_FAMILY, har.forecast_log_har),
        _make_return_model("garch", GARCH_FAMILY, garch.forecast_garch, "return"),
        _make_return_model("gjr", GARCH_FAMILY, garch.forecast_gjr, "return"),
        _make_return_model(
            "recursive-garch", GARCH_FAMILY, _import_lazily("online", "forecast_recursive_garch"), "return"
        ),
        BacktestModel("svr-garch", GARCH_FAMILY, svr_garch.forecast_svr_garch, "return"),
        BacktestModel("svr-garch-linear", GARCH_FAMILY, svr_garch.forecast_linear_svr_garch, "return"),
        _make_ml_model("forest", regressors.forecast_random_forest),
        _make_ml_model("xgboost", regressors.forecast_xgboost),
        _make_ml_model("svr", regressors.forecast_svr),
        _make_ml_model("modwt-mars", _import_lazily("modwt_mars", "forecast_modwt_mars"), is_slow=True),
        BacktestModel("rbf", NEURAL_FAMILY, _import_lazily("online", "forecast_rbf"), targets=ALL_TARGETS),
        _make_network("mlp", NEURAL_FAMILY, _import_lazily("networks", "forecast_mlp")),
        _make_network("lstm", NEURAL_FAMILY, _import_lazily("networks", "forecast_lstm"), is_slow=True),
    )
}

# Model names, set names and regressors, or a mapping from display name to any of those.
type ModelSpecs = str | Sequence[Any] | Mapping[str, Any]


class ModelRequest(NamedTuple):
    """A requested model. One named explicitly is required; one included through a set may be skipped."""

    model: BacktestModel
    is_required: bool


def find_built_in_model(name: str) -> BacktestModel | None:
    """Return the model called `name`, if any. Raise `MissingExtraError` if its extra is not installed."""
    if (model := MODEL_CATALOG.get(name)) and (message := model.get_missing_extra_message()):
        raise MissingExtraError(f"{name} {message}")
    return model


def resolve_model_requests(model_specs: ModelSpecs) -> list[ModelRequest]:
    """Resolve `model_specs` to models, so that an invalid name fails before any data is loaded."""
    requests: dict[str, ModelRequest] = {}
    for label, spec in _iterate_model_specs(model_specs):
        if isinstance(spec, str) and spec in _MODEL_SETS:
            set_models = [model for model in MODEL_CATALOG.values() if spec == "full" or not model.is_slow]
            if spec == "full" and any(model.get_missing_extra_message() for model in set_models):
                advice = 'in the volstream directory, run pip install ".[research]"'
                raise MissingExtraError(f"the full set needs the research extra: {advice}")
            requests = {model.name: ModelRequest(model, is_required=False) for model in set_models} | requests
            continue
        model = _resolve_model(label, spec)
        existing_request = requests.get(model.name)
        if model.name in (OUTCOME_COLUMN, "date") or (existing_request and existing_request.model != model):
            raise ResearchError(f"the name {model.name} is already in use; pass models as a dict with other names")
        requests[model.name] = ModelRequest(model, is_required=True)
    if not requests:
        raise ResearchError("models is empty; specify at least one model")
    return list(requests.values())


def select_runnable_models(
    requests: Iterable[ModelRequest], days: pd.DataFrame, config: BacktestConfig
) -> tuple[list[BacktestModel], dict[str, str]]:
    """Return the models that can run, and the skip reason of each other model by name."""
    models, skipped = [], {}
    for model, is_required in requests:
        skip_reason = model.get_skip_reason(days, config) or model.get_missing_extra_message()
        if not skip_reason:
            models.append(model)
        elif is_required:
            raise ResearchError(f"{model.name} {skip_reason}")
        elif config.target in model.targets:
            skipped[model.name] = skip_reason
    baseline = MODEL_CATALOG["no-change"]
    if config.target in baseline.targets and baseline not in models:
        models.append(baseline)
    return models, skipped


def _split_model_names(text: str) -> list[str]:
    """Split `text` at commas, unless it has parentheses, in which case the commas may separate arguments."""
    parts = [text] if "(" in text else text.split(",")
    return [part.strip() for part in parts if part.strip()]


def _iterate_model_specs(model_specs: ModelSpecs) -> Iterable[tuple[str | None, Any]]:
    """Yield (label, spec) pairs. The label is None unless `model_specs` is a mapping."""
    if isinstance(model_specs, Mapping):
        yield from model_specs.items()
        return
    for spec in model_specs if isinstance(model_specs, list | tuple) else [model_specs]:
        for part in _split_model_names(spec) if isinstance(spec, str) else [spec]:
            yield None, part


def _resolve_model(label: str | None, spec: Any) -> BacktestModel:
    if not isinstance(spec, str):
        return wrap_regressor(label or type(spec).__name__, spec)
    if model := find_built_in_model(spec.lower()):
        return replace(model, name=label) if label else model
    if "." not in spec:
        raise ResearchError(
            f"there is no model {spec!r}. Choose from {', '.join([*_MODEL_SETS, *MODEL_CATALOG])}, "
            "or name a regressor, as in sklearn.linear_model.Ridge"
        )
    path, parenthesis, arguments = spec.partition("(")
    return wrap_regressor(label or re.split("[.:]", path)[-1] + parenthesis + arguments, load_user_object(spec))


def is_regressor(candidate: Any) -> bool:
    """Return whether `candidate` is a river or scikit-learn regressor, as an instance or a class."""
    return _is_online_regressor(candidate) or all(hasattr(candidate, name) for name in ("fit", "predict", "get_params"))


def _is_online_regressor(candidate: Any) -> bool:
    return all(hasattr(candidate, name) for name in ("learn_one", "predict_one", "clone"))


def wrap_regressor(name: str, regressor: Any) -> BacktestModel:
    if isinstance(regressor, type) or not is_regressor(regressor):
        raise ResearchError(f"{name} is not an instance of a river or scikit-learn regressor")
    forecaster = (
        regressors.forecast_with_online_regressor
        if _is_online_regressor(regressor)
        else regressors.forecast_with_batch_regressor
    )
    return BacktestModel(name, USER_FAMILY, partial(forecaster, regressor=regressor), targets=ALL_TARGETS)


def load_user_object(reference: str) -> Any:
    """Import `package.module.name` or `file.py:name`. Instantiate a regressor class, with any `(key=literal, ...)`."""
    path, parenthesis, arguments = reference.partition("(")
    imported = _import_user_object(path.strip())
    if not (isinstance(imported, type) and is_regressor(imported)):
        if parenthesis:
            raise ResearchError(f"{path} is not a regressor class, so it takes no arguments here")
        return imported
    try:
        return imported(**_parse_keyword_arguments(arguments)) if parenthesis else imported()
    except (TypeError, ValueError, SyntaxError) as error:
        raise ResearchError(f"cannot build {reference}: {error}") from None


def _parse_keyword_arguments(arguments: str) -> dict[str, Any]:
    """Parse `arguments`, the text after an opening parenthesis, as keyword arguments with literal values."""
    call = ast.parse(f"regressor({arguments}", mode="eval").body
    if not isinstance(call, ast.Call) or call.args:
        raise ValueError("pass arguments by keyword, as in Ridge(alpha=10)")
    return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}


def _import_user_object(path: str) -> Any:
    if path.startswith(("sklearn.", "xgboost.")) and not find_spec(path.partition(".")[0]):
        raise MissingExtraError(f"{path} {MODEL_CATALOG['forest'].get_missing_extra_message()}")
    try:
        return import_object(path)
    except SettingsError as error:
        raise ResearchError(str(error)) from error.__cause__
