"""The books file of a long-running process."""

from collections.abc import Callable
from pathlib import Path

from ..stream.runtime.files import WatchedFile
from ..stream.schema.book import Position


class WatchedBooksFile(WatchedFile[list[Position]]):
    """A books file that is read again when it changes. `is_refused` is true while its latest version is invalid."""

    def __init__(
        self,
        path: Path,
        read_positions: Callable[[Path], list[Position]],
        set_ready: Callable[[str, bool], None] = lambda *_: None,
    ) -> None:
        def record_result(name: str, is_valid: bool) -> None:
            self.is_refused = not is_valid
            set_ready(name, is_valid)

        self.is_refused = False
        super().__init__(path, read_positions, record_result)
