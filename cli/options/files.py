"""Options that name tapes, side files and portfolio files, and say how to parse them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ...stream.errors import SettingsError

if TYPE_CHECKING:
    from ...pipelines.book_options import BookOptions
    from ...producers.files.options import TapeOptions
    from ...producers.files.reader import TapeRequest
    from ...producers.files.side_files.inputs import SideInputs
    from ...stream.settings import EngineSettings

Tapes = Annotated[
    list[str],
    typer.Argument(metavar="TAPE...", description="Files, directories or globs: CSV, Parquet, JSON Lines or xlsx."),
]
Symbol = Annotated[
    str | None,
    typer.Option(
        "--symbol", description="Select one of the tape's symbols, or name the symbol of a single-symbol tape."
    ),
]
Timezone = Annotated[
    str | None,
    typer.Option("--timezone", description="Time zone of naive timestamps, such as UTC. Default: the exchange's."),
]
Label = Annotated[
    str | None,
    typer.Option(
        "--label",
        metavar="start|end",
        description="Whether a bar's timestamp is its start or end. Default: inferred from the trading hours.",
    ),
]
Start = Annotated[
    str | None,
    typer.Option("--from", metavar="TIME", description="Bars before this date or time only warm up the models."),
]
End = Annotated[str | None, typer.Option("--to", metavar="TIME", description="The last date or time to read.")]
DateOrder = Annotated[
    str | None, typer.Option("--date-order", metavar="dmy|mdy|ymd", description="How to read 01/02/2024.")
]
Decimal = Annotated[
    str | None, typer.Option("--decimal", metavar=".|,", description="The decimal mark, for prices such as 1,234.")
]
TimeColumn = Annotated[
    str | None, typer.Option("--time-column", description="The column of times, by name or position from 1.")
]
PriceColumn = Annotated[
    str | None, typer.Option("--price-column", description="The column of prices, by name or position from 1.")
]
ExtendedHours = Annotated[
    bool,
    typer.Option(
        "--extended-hours", description="Accept a tape that lies mostly outside regular hours, skipping those rows."
    ),
]
LocalEpochs = Annotated[
    bool, typer.Option("--local-epochs", description="Epoch timestamps are local to --timezone, as in MetaTrader.")
]
OratsFile = Annotated[
    Path | None, typer.Option("--orats", metavar="FILE", description="ORATS history to merge with the prices.")
]
AnnouncementFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--announcements",
        metavar="FILE",
        description="Custom announcements: time, kind and optionally symbol. Repeatable.",
    ),
]
ImpliedFiles = Annotated[
    list[str] | None,
    typer.Option("--implied", metavar="TENOR=FILE", description="A volatility index, as in 30d=vix.csv. Repeatable."),
]
Adjustments = Annotated[
    Path | None,
    typer.Option("--adjustments", metavar="FILE", description="Splits, dividends and rolls: time and factor."),
]
Signals = Annotated[
    Path | None, typer.Option("--signals", metavar="FILE", description="Your own inputs: time, name and value.")
]


@dataclass(frozen=True)
class TableFlags:
    """Parsing options for any table with timestamps."""

    date_order: DateOrder = None
    decimal: Decimal = None
    time_column: TimeColumn = None

    def to_keywords(self) -> dict[str, Any]:
        return asdict(self)

    def to_tape_options(self, **overrides: Any) -> TapeOptions:
        from ...producers.files.options import TapeOptions

        return TapeOptions(**self.to_keywords(), **overrides)


@dataclass(frozen=True)
class TapeFormatFlags(TableFlags):
    """Parsing options for a tape."""

    price_column: PriceColumn = None
    timezone: Timezone = None
    label: Label = None
    extended_hours: ExtendedHours = False
    local_epochs: LocalEpochs = False


@dataclass(frozen=True)
class TapeFlags(TapeFormatFlags):
    """Parsing options for a tape, plus the symbol and end time to select."""

    symbol: Symbol = None
    end: End = None

    def to_request(
        self,
        tapes: list[str],
        orats: Path | None,
        files: InputFlags,
        settings: EngineSettings,
        start: str | None = None,
    ) -> TapeRequest:
        from ...producers.files.reader import TapeRequest

        return TapeRequest(tapes, self.to_tape_options(start=start), settings, orats, files.to_inputs())


@dataclass(frozen=True)
class InputFlags:
    """Side files: a symbol's inputs other than prices."""

    announcements: AnnouncementFiles = None
    implied: ImpliedFiles = None
    adjustments: Adjustments = None
    signals: Signals = None

    def to_inputs(self) -> SideInputs:
        from ...producers.files.errors import TapeError
        from ...producers.files.side_files.inputs import SideInputs

        file_by_tenor: dict[str, str] = {}
        for argument in self.implied or ():
            tenor, _, file = argument.partition("=")
            if not file or tenor in file_by_tenor:
                raise TapeError(f"--implied takes one file for each tenor, as in 30d=vix.csv, not {argument!r}")
            file_by_tenor[tenor] = file
        return SideInputs(self.announcements, file_by_tenor, self.adjustments, self.signals)


BooksFile = Annotated[
    Path | None, typer.Option("--books", metavar="FILE", description="Positions: book, symbol, and value or quantity.")
]


@dataclass(frozen=True)
class BookFlags:
    """How positions are valued, in `replay`, `live` and `books`."""

    base_currency: Annotated[
        str | None,
        typer.Option(
            "--base-currency",
            metavar="CODE",
            description="Convert the books to this currency, by rates such as EURUSD.",
        ),
    ] = None
    position_mode: Annotated[
        Literal["changes", "snapshot"] | None,
        typer.Option(
            "--position-mode", description="With snapshot, the rows of one time are the whole book. Default: changes."
        ),
    ] = None

    def to_options(self, books: Path | None, timezone: str | None, date_order: str | None) -> BookOptions:
        from ...pipelines.book_options import BookOptions

        if not books and (self.base_currency or self.position_mode):
            raise SettingsError("--base-currency and --position-mode need the positions: --books FILE")
        return BookOptions(self.base_currency, self.position_mode, timezone, date_order)


@dataclass(frozen=True)
class PortfolioFlags:
    """The positions file and the portfolio output files of `replay`."""

    books: BooksFile = None
    books_out: Annotated[
        Path | None,
        typer.Option("--books-out", metavar="FILE", description="Write the risk of every book at every bar."),
    ] = None
    positions_out: Annotated[
        Path | None,
        typer.Option(
            "--positions-out", metavar="FILE", description="Write every position's value and VaR contribution too."
        ),
    ] = None
    covariance_out: Annotated[
        Path | None,
        typer.Option("--covariance-out", metavar="FILE", description="Write the held symbols' last covariance."),
    ] = None

    def __post_init__(self) -> None:
        if not self.books and (self.books_out or self.positions_out or self.covariance_out):
            raise SettingsError("--books-out, --positions-out and --covariance-out need the positions: --books FILE")
