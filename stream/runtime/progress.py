"""Types of the progress reporting that a caller passes to long-running work."""

from collections.abc import Callable
from contextlib import AbstractContextManager

# Takes a description, and yields a callback for the completed amount and the total, if known.
type ProgressBarFactory = Callable[[str], AbstractContextManager[Callable[[float, float | None], None]]]
