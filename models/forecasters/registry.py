"""The registry of base models, and the kernels that dispatch one step to each of them in order."""

from collections.abc import Callable
from functools import reduce
from importlib import import_module
from math import exp
from typing import TYPE_CHECKING

from ...stream.jit.compiled import clamp, copy_record, kernel
from ...stream.jit.record import Record
from ...stream.schema.forecast import MODELS
from ..horizons import FORECAST_HORIZON_COUNT
from ..numerics.simd import reduce_sum, store_vector
from . import Member, MemberStep, ModelContext
from .rbf import RbfModel

MEMBERS: dict[str, Member] = {name: import_module(f".{name}", __package__).MEMBER for name in MODELS}


class BaseModels(Record, extra_fields={name: member.state for name, member in MEMBERS.items()}):
    """The state of each base model, by name. `diverged_mask` has a bit for each that just diverged."""

    diverged_mask: int
    if TYPE_CHECKING:
        rbf: RbfModel

    def __getitem__(self, name: str) -> Record:
        return getattr(self, name)


MAX_RELATIVE_FORECAST = exp(5.0)
# No input can produce a relative forecast above this or below its inverse, unless the model has diverged.
_DIVERGENCE_THRESHOLD = exp(15.0)


def _create_step_factory(step_name: str) -> Callable[[str], MemberStep]:
    def create_step(name: str) -> MemberStep:
        step_kernel = getattr(MEMBERS[name], step_name)

        @kernel
        def run_step(members: BaseModels, context: ModelContext) -> None:
            step_kernel(members[name], context)

        return run_step

    return create_step


def _create_guarded_forecast(name: str) -> MemberStep:
    """Return the forecast kernel of model `name`. On divergence it resets the model and forecasts the baseline."""
    index, forecast = MODELS.index(name), MEMBERS[name].forecast_relative
    initial_states, initial_state = MEMBERS[name].state.allocate()
    MEMBERS[name].initialize_state(initial_state)

    @kernel
    def run_forecast(members: BaseModels, context: ModelContext) -> None:
        relative = forecast(members[name], context)
        clamped = clamp(relative, 1 / MAX_RELATIVE_FORECAST, MAX_RELATIVE_FORECAST)
        store_vector(clamped, context.relative_forecasts, index)
        if reduce_sum(relative - clamp(relative, 1 / _DIVERGENCE_THRESHOLD, _DIVERGENCE_THRESHOLD)) != 0:
            copy_record(members[name], initial_states[0])
            for horizon in range(FORECAST_HORIZON_COUNT):
                context.relative_forecasts[index, horizon] = 1.0
            members.diverged_mask |= 1 << index

    return run_forecast


def _chain_pair[A, B](first: Callable[[A, B], None], second: Callable[[A, B], None]) -> Callable[[A, B], None]:
    @kernel
    def run_both(members: A, context: B) -> None:
        first(members, context)
        second(members, context)

    return run_both


def chain_kernels[A, B](create_kernel: Callable[[str], Callable[[A, B], None]]) -> Callable[[A, B], None]:
    """Return a kernel that calls `create_kernel(name)` for each name in `MODELS`, in order."""
    return reduce(_chain_pair, map(create_kernel, MODELS))


dispatch_observe_bar = chain_kernels(_create_step_factory("observe_bar"))
dispatch_observe_day = chain_kernels(_create_step_factory("observe_day"))
dispatch_store_inputs = chain_kernels(_create_step_factory("store_inputs"))
dispatch_learn_sample = chain_kernels(_create_step_factory("learn_sample"))
dispatch_prepare_inputs = chain_kernels(_create_step_factory("prepare_inputs"))
dispatch_forecast_relative = chain_kernels(_create_guarded_forecast)
