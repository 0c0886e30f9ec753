"""Expansion of dataclass parameters into command-line options."""

from dataclasses import dataclass
from typing import Annotated

import typer
from typer.testing import CliRunner

from volstream.cli.options.groups import expand_option_groups


@dataclass
class Inner:
    depth: Annotated[int, typer.Option("--max-depth")] = 1


@dataclass
class Outer:
    names: Annotated[list[str], typer.Argument()]
    inner: Inner


def test_command_receives_populated_nested_groups():
    app = typer.Typer()

    @app.command()
    @expand_option_groups
    def print_options(group: Outer, verbose: bool = False):
        """Command help text."""
        print(group, verbose)

    output = CliRunner().invoke(app, ["a", "b", "--max-depth", "3", "--verbose"]).output
    assert output == f"{Outer(['a', 'b'], Inner(3))} True\n"
    assert "Command help text." in CliRunner().invoke(app, ["--help"]).output
