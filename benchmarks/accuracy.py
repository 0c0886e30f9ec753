"""Evaluates the forecasts on the real tapes under `VOLSTREAM_DATA`, with and without each input.

    python -m benchmarks.accuracy [TAPE...]

It prints the tables of docs/accuracy.md. Each tape runs on priors that were fitted without it. The result for a tape
of several symbols is their geometric mean.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from volstream import Engine, EngineSettings, replay
from volstream.research import EvaluationResult, evaluate
from volstream.research.evaluation.result import ANY_ANNOUNCEMENT, AT_CLOSE_HORIZON, PRIMARY_VAR_FIELDS
from volstream.stream.schema.forecast import MODELS
from volstream.stream.schema.outcomes import OUTCOME_HORIZONS

from .fit_priors import TAPE_WEIGHTS, fit_priors, set_priors
from .support.datasets import get_data_path
from .support.measurement import print_table

HORIZON_COLUMNS = (*OUTCOME_HORIZONS, AT_CLOSE_HORIZON)
_SCHEDULE_COLUMNS = ["next_announcement", "next_announcement_time"]
_DAILY_VIX = {"9d": "vix9d_daily.csv", "30d": "vix_daily.csv", "3m": "vix3m_daily.csv"}


@dataclass(frozen=True)
class AccuracyCase:
    """A tape's side inputs and first scored day, `start`: after 500 trading days, or five months on two-year tapes."""

    start: str
    orats: str | None = None
    indexes: Mapping[str, str] = field(default_factory=dict)
    earnings: str | None = None
    has_model_ablations: bool = False

    def build_replay_inputs(self) -> dict[str, dict[str, Any]]:
        """Return the keywords of `replay` for each available side input, by label."""
        indexes = {tenor: get_data_path(f"implied/{name}") for tenor, name in self.indexes.items()}
        return {
            **({"ORATS": {"orats": get_data_path(f"orats/{self.orats}")}} if self.orats else {}),
            **({"indexes": {"implied": indexes}} if indexes else {}),
            **({"earnings": {"announcements": get_data_path(self.earnings)}} if self.earnings else {}),
        }


CASES = {
    "sp500": AccuracyCase("2014-12-26", "spx_hist_cores.csv", _DAILY_VIX),
    "sp500_2019_2024": AccuracyCase(
        "2021-01-01",
        "spx_hist_cores_2019_2024.csv",
        {"1d": "vix1d_5m.parquet", "30d": "vix_5m.parquet"},
        has_model_ablations=True,
    ),
    "nifty": AccuracyCase("2014-11-18", indexes={"30d": "india_vix_daily.csv"}),
    "shanghai": AccuracyCase("2017-01-19"),
    "gbpusd": AccuracyCase("2018-06-01"),
    "gold": AccuracyCase("2018-06-01"),
    "stocks": AccuracyCase("2019-06-01", earnings="earnings.csv"),
}


def build_variants(case: AccuracyCase) -> dict[str, dict[str, Any]]:
    """Return the `replay` keywords and engine settings of each variant of `case`, by label."""
    inputs = case.build_replay_inputs()
    all_inputs = {name: value for keywords in inputs.values() for name, value in keywords.items()}
    return {
        "defaults": {},
        "without announcements": {"settings": EngineSettings(announcements=False)},
        **{f"with {name}": keywords for name, keywords in inputs.items()},
        **({f"with {' and '.join(inputs)}": all_inputs} if len(inputs) > 1 else {}),
        **{
            label: {"settings": EngineSettings(models=models)}
            for model in (MODELS if case.has_model_ablations else ())
            for label, models in ((f"{model} alone", (model,)), (f"without {model}", tuple(set(MODELS) - {model})))
        },
    }


def evaluate_variants(name: str, case: AccuracyCase) -> Iterator[tuple[str, EvaluationResult]]:
    """Evaluate each variant on the same announcement days. Baselines are refitted only where their inputs differ."""
    tape, keys = get_data_path(f"tapes/{name}.parquet"), ["symbol", "time"]
    schedule = replay(tape, **case.build_replay_inputs().get("earnings", {})).filter([*keys, *_SCHEDULE_COLUMNS])
    priors = fit_priors(excluded_tapes=[name]) if name in TAPE_WEIGHTS else {}
    for variant, keywords in build_variants(case).items():
        engine = set_priors(Engine(keywords.pop("settings", None)), schedule["symbol"].unique(), priors)
        records = (
            replay(tape, engine=engine, **keywords).drop(columns=_SCHEDULE_COLUMNS).merge(schedule, "left", on=keys)
        )
        yield variant, evaluate(records, start=case.start, peers=variant in ("defaults", "with ORATS"))


def format_qlike_ratios(result: EvaluationResult, baseline_result: EvaluationResult) -> list[str]:
    """Format, for each horizon, the QLIKE of `result` divided by that of the best baseline in `baseline_result`."""
    engine_scores, baseline_scores = (
        evaluation.accuracy.set_index(["horizon", "name"]) for evaluation in (result, baseline_result)
    )
    log_ratios = np.log(engine_scores["qlike"] / baseline_scores[["garch_qlike", "har_qlike"]].min(axis=1))
    return [f"{np.exp(log_ratios[column].mean()):.3f}" if column in log_ratios else "-" for column in HORIZON_COLUMNS]


def _format_exception_rate(tests: pd.DataFrame, column: str = "exceptions") -> str:
    count, days = np.nansum(tests[[column, "periods"]].to_numpy(float), axis=0)
    return f"{count / days:.2%} ({count:,.0f} of {days:,.0f})" if days else "-"


def format_exception_rates(result: EvaluationResult) -> list[str]:
    """Format the 99% VaR exception rates, long and short, for all days, announcement days and earnings days."""
    tests = [result.risk.loc[result.risk["field"] == name] for name in PRIMARY_VAR_FIELDS.values()]
    announcement_tests = [
        result.announcements.loc[result.announcements["kind"] == kind] for kind in (ANY_ANNOUNCEMENT, "earnings")
    ]
    return [
        *(_format_exception_rate(rows) for rows in tests),
        *(
            _format_exception_rate(rows, f"exceptions_{side}")
            for rows in announcement_tests
            for side in PRIMARY_VAR_FIELDS
        ),
    ]


def print_var_coverage(results: Mapping[str, EvaluationResult]) -> None:
    risk = pd.concat(result.risk.assign(tape=name) for name, result in results.items())
    rows = [
        [f"`{name}`", *(_format_exception_rate(tape_tests) for _, tape_tests in tests.groupby("tape", sort=False))]
        for name, tests in risk.groupby("field", sort=False)
    ]
    rows.append(
        ["80% interval coverage", *(f"{evaluation.intervals['inside'].mean():.1%}" for evaluation in results.values())]
    )
    print_table(["Exception rate, with defaults", *results], rows)


def main(names: Sequence[str]) -> None:
    loss_rows, exception_rows, default_results = [], [], {}
    for name in names or CASES:
        for variant, result in evaluate_variants(name, CASES[name]):
            default_result = default_results.setdefault(name, result)
            loss_rows.append([name, variant, *format_qlike_ratios(result, default_result)])
            if variant == "with ORATS":
                loss_rows.append([name, "with ORATS, also for the baselines", *format_qlike_ratios(result, result)])
            exception_rows.append([name, variant, *format_exception_rates(result)])
    print_table(["QLIKE relative to the best baseline", "Inputs", *HORIZON_COLUMNS], loss_rows)
    columns = [f"{days}, {side}" for days in ("All", "Announcements", "Earnings") for side in PRIMARY_VAR_FIELDS]
    print_table(["99% VaR exception rate at the next close", "Inputs", *columns], exception_rows)
    print_var_coverage(default_results)


if __name__ == "__main__":
    main(sys.argv[1:])
