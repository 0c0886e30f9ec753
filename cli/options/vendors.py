"""Options of the commands that poll vendors."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .files import InputFlags, TapeFormatFlags
from .settings import EngineFlags

if TYPE_CHECKING:
    from ...producers.live.settings import LiveFeedSettings, OratsSettings

Symbols = Annotated[list[str], typer.Argument(metavar="SYMBOL...", description="Such as SPX, NDX or SPY.")]
Source = Annotated[
    str, typer.Option("--source", metavar="NAME", description="yahoo, massive, tradier, or your own module:Class.")
]
SourceUrl = Annotated[
    str | None, typer.Option("--source-url", metavar="URL", description="Another address, such as Tradier's sandbox.")
]
Delay = Annotated[
    float | None,
    typer.Option(
        "--delay", metavar="SECONDS", ge=0, le=7 * 86_400, description="The delay of the feed. Default: measured."
    ),
]
HistoryDays = Annotated[
    int | None,
    typer.Option("--history-days", ge=7, le=15_000, description="Days of bars to request. Default: by source."),
]
WarmUp = Annotated[
    list[str] | None,
    typer.Option(
        "--warm-up", metavar="[SYMBOL=]TAPE", description="Older bars to learn from first, at any price level."
    ),
]
Record = Annotated[
    Path | None, typer.Option("--record", metavar="FILE.jsonl", description="Append every event to this tape.")
]
StartOver = Annotated[
    bool,
    typer.Option("--start-over", description="Discard the saved state of these symbols, and reload their history."),
]
Once = Annotated[bool, typer.Option("--once", description="Catch up, and then stop.")]
WithoutOrats = Annotated[
    bool, typer.Option("--without-orats", description="Do not poll ORATS even if ORATS_TOKEN is set.")
]
WithoutIndexes = Annotated[
    bool, typer.Option("--without-indexes", description="Do not follow volatility indexes such as VIX.")
]
OratsUrl = Annotated[str | None, typer.Option("--orats-url", metavar="URL", description="Another address for ORATS.")]
OratsEndpoint = Annotated[
    str, typer.Option("--orats-endpoint", description="What to poll: cores, summaries or live/summaries.")
]
OratsRequests = Annotated[
    int, typer.Option("--orats-monthly-requests", ge=1, description="Your quota. Polls are spread to stay within it.")
]


@dataclass(frozen=True)
class OratsFlags:
    """Options of the ORATS poller."""

    orats_endpoint: OratsEndpoint = "cores"
    orats_monthly_requests: OratsRequests = 20_000
    orats_url: OratsUrl = None

    def to_settings(self) -> OratsSettings:
        from ...producers.live.settings import OratsSettings

        return OratsSettings(self.orats_endpoint, self.orats_monthly_requests, self.orats_url)


@dataclass(frozen=True, kw_only=True)
class FeedFlags:
    """Options shared by `live` and `produce live`."""

    source: Source = "yahoo"
    source_url: SourceUrl = None
    delay: Delay = None
    history_days: HistoryDays = None
    warm_up: WarmUp = None
    record: Record = None
    start_over: StartOver = False
    once: Once = False
    without_indexes: WithoutIndexes = False
    without_orats: WithoutOrats = False
    orats: OratsFlags
    engine: EngineFlags
    inputs: InputFlags
    tape_flags: TapeFormatFlags

    def to_settings(self) -> LiveFeedSettings:
        from ...producers.live.settings import LiveFeedSettings

        return LiveFeedSettings(
            source=self.source,
            source_url=self.source_url,
            delay_seconds=self.delay,
            history_days=self.history_days,
            warm_up_tapes=self.warm_up or (),
            record_path=self.record,
            start_over=self.start_over,
            once=self.once,
            polls_volatility_indexes=not self.without_indexes,
            orats=None if self.without_orats else self.orats.to_settings(),
            engine=self.engine.to_settings(),
            tape_options=self.tape_flags.to_tape_options(),
            inputs=self.inputs.to_inputs(),
        )
