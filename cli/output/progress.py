"""Progress bars and warnings, on standard error so that results can be piped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[float, float | None], None]]:
    """Yield a function to call with the work done and, if known, the total."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(description, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


def print_warning(message: str) -> None:
    typer.echo(f"volstream: {message}", err=True)
