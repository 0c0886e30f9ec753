"""Measures cold starts on the real tapes, and intraday options snapshots and jump flags on the simulated market."""

import numpy as np
import pandas as pd

from volstream import Engine
from volstream.models.losses import compute_qlike
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.forecast import HORIZONS

from .support.datasets import INDEX_TAPES, load_tape_events
from .support.measurement import print_table

_COLD_START_COUNT, _FIRST_START_DAY = 20, 500
_AGE_RANGES = ((1, 2), (2, 5), (5, 10), (10, 20), (20, 60))
_SHORT_HISTORY_DAYS, _SHOCK_COUNT = 60, 10
_SEEDS, _SIMULATED_DAYS, _UNSCORED_DAYS = range(10, 16), 1500, 250


def _compute_next_day_variances(records: np.ndarray, days: np.ndarray) -> np.ndarray:
    """Return the realized variance from each bar to the same bar of the next day, or NaN if there is no such bar."""
    frame = pd.DataFrame({"day": days, "cumulative": records["rv_today_total"]})
    frame["bar"] = frame.groupby("day").cumcount()
    tomorrow = pd.MultiIndex.from_arrays([frame["day"] + 1, frame["bar"]])
    next_day_variance = frame.set_index(["day", "bar"])["cumulative"].reindex(tomorrow).to_numpy()
    return (frame.groupby("day")["cumulative"].transform("last") - frame["cumulative"]).to_numpy() + next_day_variance


def compute_cold_start_loss_ratios(batch: EventBatch) -> list[float]:
    """Return, by age in trading days, the 1d QLIKE of cold-started engines relative to one with full history."""
    warm = Engine().run(batch).rows
    days = np.unique(warm["time"].astype("datetime64[us]").astype("datetime64[D]"), return_inverse=True)[1]
    targets = _compute_next_day_variances(warm, days)
    cold_losses, warm_losses = np.zeros(len(_AGE_RANGES)), np.zeros(len(_AGE_RANGES))
    for start in np.linspace(_FIRST_START_DAY, days[-1] - 62, _COLD_START_COUNT).astype(int):
        first, stop = days.searchsorted([start, start + 60])
        times = batch.rows["time"]
        in_window = (times > warm["time"][first - 1]) & (times <= warm["time"][stop - 1])
        cold, window = (Engine().run(EventBatch(batch.symbol, batch.rows[in_window])).rows, slice(first, stop))
        for index, (min_age, max_age) in enumerate(_AGE_RANGES):
            in_age_range = (days[window] >= start + min_age) & (days[window] < start + max_age)
            for losses, records in ((cold_losses, cold), (warm_losses, warm[window])):
                losses[index] += np.nansum(compute_qlike(targets[window], records["variance_1d"])[in_age_range])
    return (cold_losses / warm_losses).tolist()


def compute_shock_ratios(batch: EventBatch) -> list[float]:
    """Return the closing VaR with 60 days of history relative to full history, on the ten highest-variance days."""
    warm = Engine().run(batch).rows
    closes = warm[warm["at_close"] == 1]
    ratios = []
    for day in _SHORT_HISTORY_DAYS + np.argsort(closes["rv_today_total"][_SHORT_HISTORY_DAYS:])[-_SHOCK_COUNT:]:
        times = batch.rows["time"]
        short_history = batch[(times > closes["time"][day - _SHORT_HISTORY_DAYS]) & (times <= closes["time"][day])]
        ratios.append(Engine().run(short_history).rows["value_at_risk_99_1d"][-1] / closes["value_at_risk_99_1d"][day])
    return ratios


def compute_simulated_losses(use_intraday_snapshots: bool) -> np.ndarray:
    """Return the mean QLIKE against the true expected variance, by horizon. Intraday snapshots start after a year."""
    losses = []
    for seed in _SEEDS:
        market = simulate_market(_SIMULATED_DAYS, seed)
        rows, switch_time = market.batch.rows, market.time[_UNSCORED_DAYS * 78]
        if use_intraday_snapshots:
            intraday_rows = simulate_market(_SIMULATED_DAYS, seed, fresh_implied=True).batch.rows
            rows = np.concatenate(
                [rows[rows["time"] <= switch_time], intraday_rows[intraday_rows["time"] > switch_time]]
            )
        records, scored = Engine().run(EventBatch("SIM", rows)).rows, market.time > switch_time
        losses.append(
            [
                compute_qlike(market.expected_variance(horizon), records[f"variance_{horizon}"])[scored].mean()
                for horizon in HORIZONS
            ]
        )
    return np.mean(losses, axis=0)


def print_jump_rates() -> None:
    false_positives, detections = [], []
    for seed in _SEEDS:
        jump_free_records = Engine().run(simulate_market(_SIMULATED_DAYS, seed, jumps=False).batch).rows
        false_positives.append(jump_free_records["jumps_today"][jump_free_records["variance_to_close"] == 0] > 0)
        market = simulate_market(_SIMULATED_DAYS, seed)
        detections.append(Engine().run(market.batch).rows["jump"][market.jump])
    print(f"Jump-free days with a flag: {np.concatenate(false_positives).mean():.2%}")
    print(f"True jumps flagged: {np.concatenate(detections).mean():.1%}")


def main() -> None:
    tapes = {name: load_tape_events(name)[0] for name in INDEX_TAPES}
    rows = [
        [
            name,
            *(f"{ratio:.2f}" for ratio in compute_cold_start_loss_ratios(batch)),
            "{:.2f} to {:.2f}".format(*np.quantile(compute_shock_ratios(batch), [0, 1])),
        ]
        for name, batch in tapes.items()
    ]
    ages = (f"{min_age} to {max_age}" for min_age, max_age in _AGE_RANGES)
    print_table(["Days since a cold start", *ages, "VaR in the ten largest shocks"], rows)
    rows = [
        [name, *(f"{loss:.4f}" for loss in compute_simulated_losses(use_intraday_snapshots))]
        for name, use_intraday_snapshots in (("daily snapshots", False), ("also every 15 minutes", True))
    ]
    print_table(["QLIKE against the true expected variance", *HORIZONS], rows)
    print_jump_rates()


if __name__ == "__main__":
    main()
