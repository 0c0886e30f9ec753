"""`volstream backtest`, `evaluate` and `audit`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ..options import files as flags
from ..options.common import ReportDirectory
from ..options.groups import expand_option_groups
from ..options.settings import EngineFlags, load_engine_settings
from ..output.progress import show_progress

Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        metavar="NAME",
        description="default, full, a model such as gjr, or a regressor such as sklearn.linear_model.Ridge. "
        "Repeat it, or use commas.",
    ),
]
Target = Annotated[Literal["variance", "return", "close"], typer.Option("--target", description="What to forecast.")]
Horizon = Annotated[
    int, typer.Option("--horizon", metavar="DAYS", description="Trading days ahead, such as 1, 5 or 22.")
]
TrainDays = Annotated[int, typer.Option("--train-days", description="Length of the rolling training window.")]
RefitDays = Annotated[int, typer.Option("--refit-days", description="Days between fits of the batch models.")]
WarmUpDays = Annotated[
    int | None, typer.Option("--warm-up-days", description="Days before scoring begins. Default: a third of the data.")
]
Seed = Annotated[int, typer.Option("--seed", description="Seed of the random numbers.")]
Units = Annotated[
    Literal["percent", "decimal"] | None,
    typer.Option(
        "--units", description="Of a daily file's returns and variances. Default: inferred from their magnitude."
    ),
]


@expand_option_groups
def run_backtest(
    tapes: flags.Tapes,
    orats: flags.OratsFile = None,
    out: ReportDirectory = Path("backtest"),
    model: Models = None,
    target: Target = "variance",
    horizon: Horizon = 1,
    train_days: TrainDays = 1000,
    refit_days: RefitDays = 21,
    warm_up_days: WarmUpDays = None,
    seed: Seed = 0,
    units: Units = None,
    start: flags.Start = None,
    *,
    engine: EngineFlags,
    format_flags: flags.TapeFlags,
    files: flags.InputFlags,
) -> None:
    """Compare GARCH, machine learning and neural networks on a tape or a daily file."""
    from ... import research
    from ..output.research import print_backtest

    research.BacktestResult.validate_output_directory(out)
    with show_progress("Walking forward") as progress:
        result = research.backtest(
            tapes,
            orats=orats,
            models=model or "default",
            target=target,
            horizon=horizon,
            train_days=train_days,
            refit_days=refit_days,
            warm_up_days=warm_up_days,
            seed=seed,
            units=units,
            settings=engine.to_settings(),
            **vars(files.to_inputs()),
            progress=progress,
            start=start,
            **format_flags.to_keywords(),
        )
    print_backtest(result)
    print(f"Report: {result.save(out)}")


Forecasts = Annotated[
    list[Path],
    typer.Argument(
        metavar="FORECASTS...", description="What replay wrote with --out or --books-out, or the archive directory."
    ),
]
Name = Annotated[
    str | None,
    typer.Option("--symbol", "--book", metavar="NAME", description="The symbol or book to evaluate. Default: all."),
]
Start = Annotated[
    str | None,
    typer.Option("--from", metavar="TIME", description="Records before this date or time only train the baselines."),
]
End = Annotated[str | None, typer.Option("--to", metavar="TIME", description="The last date or time to evaluate.")]
NoPeers = Annotated[
    bool, typer.Option("--no-peers", description="Skip the GARCH and HAR baselines, which take most of the time.")
]
Calendar = Annotated[
    str | None,
    typer.Option("--calendar", description="Calendar for records that name none, such as those of release 0.1.0."),
]
Pnl = Annotated[
    Path | None,
    typer.Option(
        "--pnl", metavar="FILE", description="Actual daily P&L (book, date, amount), to test against the VaR."
    ),
]


def run_evaluation(
    forecasts: Forecasts,
    out: ReportDirectory = Path("evaluation"),
    name: Name = None,
    start: Start = None,
    end: End = None,
    no_peers: NoPeers = False,
    calendar: Calendar = None,
    pnl: Pnl = None,
    date_order: flags.DateOrder = None,
) -> None:
    """Evaluate published forecasts and value at risk against realized values."""
    from ... import research
    from ..output.research import print_evaluation

    research.EvaluationResult.validate_output_directory(out)
    with show_progress("Evaluating") as progress:
        result = research.evaluate(
            forecasts,
            names=name or (),
            start=start,
            end=end,
            peers=not no_peers,
            pnl=pnl,
            date_order=date_order,
            settings=load_engine_settings(calendar),
            progress=progress,
        )
    print_evaluation(result)
    print(f"Report: {result.save(out)}")


Subjects = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SUBJECT]...",
        description="Your function or regressor, as file.py:name or package.module.name, or a built-in "
        "model. Default: everything built in.",
    ),
]
DataFile = Annotated[
    Path | None,
    typer.Option("--table", metavar="FILE", description="A table to pass to your function. Default: simulated closes."),
]
DataColumn = Annotated[
    str | None, typer.Option("--column", description="Pass only this column of --table, as a Series.")
]
Cuts = Annotated[int, typer.Option("--cuts", description="Number of split points to test; one call each.")]


@expand_option_groups
def run_audit(
    subjects: Subjects = None,
    data: DataFile = None,
    column: DataColumn = None,
    cuts: Cuts = 200,
    *,
    format_flags: flags.TableFlags,
) -> None:
    """Detect look-ahead bias by perturbing the future of a series. Exits with 1 if there is a leak."""
    from ... import research
    from ...research.leak_audit.runner import LEAKING_EXAMPLE_NAME, list_built_in_names, read_audit_data

    if (column and not data) or (data and not subjects):
        raise research.ResearchError("--column needs --table, and --table needs a function of yours to audit")
    table = read_audit_data(data, column, format_flags.to_tape_options()) if data else None
    has_failed = False
    for subject in subjects or list_built_in_names():
        try:
            with show_progress("Auditing") as progress:
                result = research.audit(subject, table, cuts=cuts, progress=progress)
        except research.MissingExtraError as error:
            if subjects:
                raise
            print(f"Skipped: {error}")
            continue
        is_example = not subjects and subject == LEAKING_EXAMPLE_NAME
        print(f"{result}{' (the example of a leak; no model uses it)' * is_example}", flush=True)
        has_failed |= result.leaks != is_example
    raise typer.Exit(int(has_failed))
