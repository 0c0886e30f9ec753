"""Lets a command take a group of options, declared once, as one parameter."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any


def expand_option_groups(function: Callable[..., Any]) -> Callable[..., Any]:
    """Replace each dataclass parameter of `function` with its fields in the signature that Typer sees.

    `function` receives the populated dataclass. Groups may be nested.
    """
    parameters = inspect.signature(function).parameters
    group_types: dict[str, Any] = {
        name: declared.annotation for name, declared in parameters.items() if is_dataclass(declared.annotation)
    }
    groups = {name: expand_option_groups(group_type) for name, group_type in group_types.items()}
    group_parameters = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat_parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, declared in parameters.items()
        for parameter in (group_parameters[name].values() if name in groups else [declared])
    ]

    @wraps(function, updated=())
    def call_with_groups(**arguments: Any) -> Any:
        instances = {
            name: groups[name](**{key: arguments.pop(key) for key in group_parameters[name]}) for name in groups
        }
        return function(**arguments, **instances)

    vars(call_with_groups)["__signature__"] = inspect.Signature(flat_parameters)
    call_with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return call_with_groups
