"""Reads `volstream.toml`, and gives every option its `VOLSTREAM_*` variable."""

import os
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

from ...stream.errors import SettingsError
from ...stream.settings import EngineSettings
from .common import CalendarName

_ENGINE_KEYS = {"calendars": dict, "sessions": dict, "grace_seconds": (int, float), "max_symbols": int, "models": list}

# Tables that are parsed and validated by the code that uses them.
_CONFIG_TABLES = {"alerts"}


@dataclass(frozen=True)
class EngineFlags:
    """Options of every command that runs the engine."""

    calendar: CalendarName = None
    no_announcements: Annotated[
        bool, typer.Option("--no-announcements", description="Turn the built-in schedule of announcements off.")
    ] = False

    def to_settings(self) -> EngineSettings:
        return load_engine_settings(self.calendar, self.no_announcements)


@cache
def _load_config_file() -> dict[str, Any]:
    configured_path = os.environ.get("VOLSTREAM_CONFIG")
    path = Path(configured_path or "volstream.toml")
    if not configured_path and not path.exists():
        return {}
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot read {path}: {error}") from None
    except RecursionError:
        raise SettingsError(f"cannot read {path}: its arrays or tables are nested too deeply") from None
    return {key.replace("-", "_"): value for key, value in settings.items()}


def get_config_table(name: str) -> dict[str, Any]:
    table = _load_config_file().get(name, {})
    if not isinstance(table, dict):
        raise SettingsError(f"{name} in volstream.toml must be a table, headed [{name}]")
    return table


def apply_option_defaults(root: Any) -> None:
    """Make each option under the `root` command default to its environment variable, then to the config file."""
    settings = _load_config_file()
    known_keys = _CONFIG_TABLES | set(_ENGINE_KEYS)
    for option in _collect_options(root):
        key = max(option.opts, key=len).lstrip("-").replace("-", "_")
        known_keys.add(key)
        option.envvar = option.envvar or f"VOLSTREAM_{key.upper()}"
        if key in settings:
            # The file may hold a password, which the help must not show.
            option.default, option.required, option.show_default = settings[key], False, False
    if unknown_keys := sorted(settings.keys() - known_keys):
        raise SettingsError(f"volstream.toml has settings that no command takes: {', '.join(unknown_keys)}")


def _collect_options(command: Any) -> list[Any]:
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    return options + [
        option for child in getattr(command, "commands", {}).values() for option in _collect_options(child)
    ]


def load_engine_settings(calendar: str | None, no_announcements: bool = False) -> EngineSettings:
    """Build the engine settings from `--calendar`, `--no-announcements` and the config file."""
    values = {key: value for key, value in _load_config_file().items() if key in _ENGINE_KEYS}
    for key, value in values.items():
        if not isinstance(value, _ENGINE_KEYS[key]):
            raise SettingsError(f"{key} in volstream.toml cannot be {value!r}")
    if "models" in values:
        values["models"] = tuple(values["models"])
    return EngineSettings(calendar=calendar, announcements=not no_announcements, **values)
