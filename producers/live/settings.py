"""Settings of the vendor feeds, and the feeds that they open."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from ...stream.settings import EngineSettings
from ..files.options import TapeOptions
from ..files.side_files.inputs import SideInputs
from ..symbols import parse_symbols
from ..vendors.http import find_token
from ..vendors.orats.client import TOKEN_VARIABLE, OratsClient
from ..vendors.orats.feed import ORATS_CALENDAR, OratsFeed
from ..vendors.source import open_source
from .feed import LiveFeed
from .input_polls import InputFilePoll
from .recorder import TapeRecorder
from .warm_up import read_warm_up_tapes


@dataclass(frozen=True)
class OratsSettings:
    """The ORATS snapshot endpoint, the monthly request quota, and an optional override of the API's URL."""

    endpoint: str
    monthly_requests: int
    url: str | None

    def open_feed(self, stack: ExitStack, token: str, engine: EngineSettings) -> OratsFeed:
        """Open the ORATS feed. `stack` closes its client."""
        client = stack.enter_context(closing(OratsClient(token, self.url)))
        return OratsFeed(client, self.endpoint, self.monthly_requests, engine.get_calendar_by_name(ORATS_CALENDAR))


@dataclass(frozen=True, kw_only=True)
class LiveFeedSettings:
    """Settings of a live feed.

    A `delay_seconds` or `history_days` of None keeps the source's default. `orats=None` disables ORATS.
    """

    source: str
    source_url: str | None
    delay_seconds: float | None
    history_days: int | None
    warm_up_tapes: Sequence[str]
    record_path: Path | None
    start_over: bool
    once: bool
    polls_volatility_indexes: bool
    orats: OratsSettings | None
    engine: EngineSettings
    tape_options: TapeOptions
    inputs: SideInputs

    def open_feed(self, stack: ExitStack, symbol_arguments: list[str]) -> LiveFeed:
        """Open the bar feed, with ORATS if its token is set. `stack` closes the connections."""
        symbols = parse_symbols(symbol_arguments)
        source = stack.enter_context(closing(open_source(self.source, self.source_url)))
        source.delay = source.delay if self.delay_seconds is None else self.delay_seconds
        source.history_days = self.history_days or source.history_days
        feed = LiveFeed(
            symbols, self.engine, source, once=self.once, polls_volatility_indexes=self.polls_volatility_indexes
        )
        if self.orats and (token := find_token(TOKEN_VARIABLE)):
            feed.orats = self.orats.open_feed(stack, token, self.engine)
        feed.warm_up_tapes = read_warm_up_tapes(self.warm_up_tapes, symbols, self.tape_options, self.engine)
        if self.inputs.list_sources():
            feed.input_file_poll = InputFilePoll(self.inputs, symbols, self.engine, self.tape_options)
        return feed

    def open_recorder(self, stack: ExitStack) -> TapeRecorder | None:
        return stack.enter_context(closing(TapeRecorder(self.record_path))) if self.record_path else None
