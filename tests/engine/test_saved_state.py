"""Saved state is bounded in size, is validated, and can be restored by every later release."""

import gzip
import json
from pathlib import Path

import msgspec
import numpy as np
import pytest
from support.engine_runs import make_bars

from volstream import Books, Engine, EngineSettings, Position
from volstream.engine.serialization import STATE_FORMAT
from volstream.engine.state import EngineState
from volstream.stream.errors import StateError
from volstream.stream.schema.event_batch import EventBatch

# Each release saved its state after the first 3,600 of these simulated events. Never regenerate these samples.
SAMPLE_DIRECTORY, SAVE_INDEX = Path(__file__).with_name("saved"), 3600
EVENTS = list(map(json.loads, gzip.decompress((SAMPLE_DIRECTORY / "events.jsonl.gz").read_bytes()).splitlines()))
RELEASES = sorted(path.stem for path in SAMPLE_DIRECTORY.glob("*.json"))
COMPARED_FIELDS = ("vol_1d", "vol_5d", "vol_22d", "value_at_risk_99_1d", "rv_today")


def restore_release(release, settings=None):
    engine = Engine(settings)
    engine.restore(gzip.decompress((SAMPLE_DIRECTORY / f"{release}.state.gz").read_bytes()))
    return engine


def run_and_save(days):
    engine = Engine()
    engine.run(EventBatch("SIM", make_bars(days)))
    return engine.save("SIM")


def test_state_size_is_bounded_even_if_incompressible():
    engine = Engine()
    models = engine.model_state(engine.restore(run_and_save(1)))
    np.asarray(models).reshape(1).view(np.uint8)[:] = list(np.random.default_rng(0).bytes(models.nbytes))
    assert len(run_and_save(300)) < len(engine.save("SIM")) < 124_000
    assert EngineState.dtype.itemsize < 192_000


@pytest.mark.parametrize("release", RELEASES)
def test_last_record_of_each_release_is_restored_completely(release):
    stored, restored_record = (
        json.loads((SAMPLE_DIRECTORY / f"{release}.json").read_text()),
        restore_release(release).latest("SIM"),
    )
    del stored["settings"]
    assert json.loads(msgspec.json.encode(restored_record)).items() >= stored.items()


@pytest.mark.parametrize("release", RELEASES)
def test_state_of_each_release_continues_like_an_uninterrupted_run(release):
    """Announcements are disabled, because only the uninterrupted run has had time to learn their multipliers."""
    settings = EngineSettings(announcements=False)
    engine, uninterrupted = restore_release(release, settings), Engine(settings)
    uninterrupted.update_many(EVENTS[:SAVE_INDEX])
    pairs = list(zip(*(instance.update_many(EVENTS[SAVE_INDEX:]) for instance in (engine, uninterrupted)), strict=True))
    assert len(pairs) > 300
    for actual, expected in pairs:
        assert (actual.time, actual.status, actual.iv_30d) == (expected.time, "ok", expected.iv_30d)
        assert (actual.exception_days, actual.model_resets) == (expected.exception_days, 0)
        assert (actual.vol_5m, actual.vol_1h) == pytest.approx((expected.vol_5m, expected.vol_1h), rel=0.15)
        for name in COMPARED_FIELDS:
            assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=0.1), name


@pytest.mark.parametrize("path", sorted(SAMPLE_DIRECTORY.glob("*.books.gz")), ids=lambda path: path.name)
def test_book_of_each_release_continues_like_an_uninterrupted_run(path):
    engine = Engine(EngineSettings(announcements=False))
    books, uninterrupted = Books(), Books([Position("desk", "SIM", quantity=-20, multiplier=50, limit=30_000)])
    for data in msgspec.msgpack.decode(gzip.decompress(path.read_bytes())):
        books.restore(data)
    uninterrupted.add_records(engine.update_many(EVENTS[:SAVE_INDEX]))
    later_records, last_records = engine.update_many(EVENTS[SAVE_INDEX:]), []
    for instance in (books, uninterrupted):
        instance.add_records(later_records)
        last_records.append(list(instance.finish())[-1].records()[-1])
    actual, expected = last_records
    assert (actual.values, actual.limit, actual.exception_days) == (expected.values, 30_000, expected.exception_days)
    assert actual.value_at_risk_99_1d == pytest.approx(expected.value_at_risk_99_1d, rel=0.1)


def test_announcements_apply_from_the_first_bar_after_an_upgrade():
    engine = restore_release("0.1.0")
    [record] = engine.update(EVENTS[SAVE_INDEX])
    assert (record.status, record.next_announcement) == ("ok", engine.outlook("SIM").announcements[0].kind)


def test_clock_renews_the_forecast_immediately_after_an_upgrade():
    engine = restore_release("0.1.0")
    before = engine.latest("SIM")
    [renewed] = engine.update({"type": "clock", "symbol": "SIM", "time": EVENTS[SAVE_INDEX]["time"]})
    assert (renewed.reason, renewed.variance_63d) == ("no_trades", None)
    assert renewed.value_at_risk_99_1d == pytest.approx(before.value_at_risk_99_1d)
    assert renewed.har_variance_1d == pytest.approx(before.har_variance_1d)


def test_settings_are_not_taken_from_saved_state():
    [record] = restore_release("0.1.0", EngineSettings(grace_seconds=7)).update(EVENTS[SAVE_INDEX])
    assert (record.valid_until - record.time).total_seconds() == 300 + 7


@pytest.mark.parametrize(
    ("settings", "cause"),
    [(EngineSettings("XLON"), "calendar XNYS, not XLON"), (EngineSettings(models=("har",)), "models")],
)
def test_state_from_other_settings_is_rejected(settings, cause):
    with pytest.raises(StateError, match=cause):
        Engine(settings).restore(run_and_save(1))


def test_newer_state_format_is_rejected():
    with pytest.raises(StateError, match="upgrade volstream"):
        Engine().restore(msgspec.msgpack.encode({"format": STATE_FORMAT + 1, "other": "fields"}))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:-9],
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
        bytes.upper,
    ],
)
def test_corrupt_state_is_rejected(corrupt):
    with pytest.raises(StateError, match="damaged"):
        Engine().restore(corrupt(run_and_save(1)))
