"""Tests the archive: journals, merging, crash recovery and point-in-time reads."""

import multiprocessing
import os
import signal
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from volstream.consumers.sinks.archive import parquet, writer
from volstream.consumers.sinks.archive.codec import FORECAST_CODEC
from volstream.consumers.sinks.archive.journal import ArchiveError, Journal, list_journals
from volstream.consumers.sinks.archive.reader import read_forecasts_as_of
from volstream.consumers.sinks.archive.writer import ArchiveWriter
from volstream.stream.schema.forecast_batch import ForecastBatch, ForecastRow
from volstream.stream.schema.tables import build_forecast_table
from volstream.stream.times import BAR, to_micros

START = datetime(2024, 1, 2, 22, tzinfo=UTC)
MINUTE = timedelta(minutes=1)


def make_records(symbol, bar_count, generation=0):
    """Return one record every five minutes from START. The 25th is the first of the next UTC day."""
    rows = np.zeros(bar_count, ForecastRow.dtype)
    rows["time"] = to_micros(START) + BAR * np.arange(bar_count)
    rows["valid_until"] = rows["time"] + BAR
    rows["price"] = 100 * (1 + generation) + np.arange(bar_count) / 7
    rows["generation"], rows["iv_30d"] = generation, np.nan
    return ForecastBatch(symbol, "abc", rows)


def assert_archive_equals(directory, *batches):
    def sort_rows(frame):
        return frame.sort_values(["symbol", "generation", "time"], ignore_index=True)

    expected = pd.concat(build_forecast_table([batch]).to_pandas() for batch in batches)
    actual = pd.read_parquet(directory / "live")
    assert set(actual.pop("version")) == {version("volstream")}
    del actual["published"]
    pd.testing.assert_frame_equal(sort_rows(actual), sort_rows(expected), check_exact=True)


def list_parquet_names(directory):
    return sorted(path.name for path in (directory / "live").glob("*.parquet"))


def write_journal(directory, *publications):
    """Write the journal of a worker that published each (time, batch) pair and then died."""
    (directory / "live" / ".journals").mkdir(parents=True, exist_ok=True)
    journal = Journal(directory / "live" / ".journals", FORECAST_CODEC.layout)
    for publish_time, batch in publications:
        journal.append(to_micros(publish_time), FORECAST_CODEC.pack_batches([batch]))
    journal.close()
    return list_journals(directory / "live" / ".journals")[-1]


def test_repeated_merges_keep_one_file_per_day(tmp_path):
    first, second = make_records("SPX", 40), make_records("../=NA", 40)
    with ArchiveWriter(tmp_path, "live") as archive:
        for bar_index in range(40):
            archive.append([first[bar_index : bar_index + 1], second[bar_index : bar_index + 1], first[:0]])
            archive.sync()
            if bar_index % 10 == 0:
                archive.merge_journals()
    assert_archive_equals(tmp_path, first, second)
    assert list_parquet_names(tmp_path) == ["2024-01-02_000.parquet", "2024-01-03_000.parquet"]
    assert not list_journals(tmp_path / "live" / ".journals")


def test_large_day_spills_into_more_files_without_duplicates(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_ROWS_PER_FILE", 8)
    batch = make_records("SPX", 24)
    with ArchiveWriter(tmp_path, "live") as archive:
        for end in (8, 16, 24, 24):
            archive.append([batch[:end]])
            archive.merge_journals()
    assert_archive_equals(tmp_path, batch)
    assert len(list_parquet_names(tmp_path)) == 3


def test_overlapping_owners_archive_each_record_once(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_JOURNAL_BYTES", 5000)
    batch = make_records("SPX", 100)
    with ArchiveWriter(tmp_path, "live") as old_owner, ArchiveWriter(tmp_path, "live") as new_owner:
        for bar_index in range(0, 70, 2):
            old_owner.append([batch[bar_index : bar_index + 2]])
            new_owner.append([batch[bar_index + 30 : bar_index + 32]])
    assert_archive_equals(tmp_path, batch)


def run_worker_until_killed(directory, batch, kill_step):
    """Archive `batch` from the saved position, and SIGKILL this process at disk operation number `kill_step`."""
    calls = count()

    def add_kill_point(function):
        def wrapper(*args, **kwargs):
            if next(calls) == kill_step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return wrapper

    os.fsync, Path.unlink, Path.replace = (
        add_kill_point(os.fsync),
        add_kill_point(Path.unlink),
        add_kill_point(Path.replace),
    )
    checkpoint_path = directory / "saved"
    with ArchiveWriter(directory, "live") as archive:
        for end in range(int(checkpoint_path.read_text()) + 10, len(batch) + 1, 10):
            archive.append([batch[end - 10 : end]])
            if end % 20 == 0:
                archive.sync()
                checkpoint_path.write_text(str(end))
            if end == 30:
                archive.merge_journals()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_sigkill_at_each_step_leaves_no_gap_or_duplicate(tmp_path):
    batch = make_records("SPX", 40)
    for kill_step in count():
        directory = tmp_path / str(kill_step)
        directory.mkdir()
        (directory / "saved").write_text("0")
        worker = multiprocessing.get_context("fork").Process(
            target=run_worker_until_killed, args=(directory, batch, kill_step)
        )
        worker.start()
        worker.join(180)
        with ArchiveWriter(directory, "live") as successor:
            successor.append([batch[int((directory / "saved").read_text()) :]])
        assert_archive_equals(directory, batch)
        if worker.exitcode != -signal.SIGKILL:
            break
    assert worker.exitcode == 0
    assert kill_step > 15


def test_truncated_journal_yields_its_complete_frames(tmp_path):
    batch = make_records("SPX", 2)
    path = write_journal(tmp_path, (START, batch[:1]), (START, batch[1:]))
    contents = path.read_bytes()
    counts = []
    for length in [*range(40), *range(40, len(contents) - 1, 29), len(contents) - 1, len(contents)]:
        path.write_bytes(contents[:length])
        actual = FORECAST_CODEC.read_journal_table(path)["price"].to_pylist()
        assert actual == batch.rows["price"].tolist()[: len(actual)]
        counts.append(len(actual))
    assert counts == sorted(counts)
    assert counts[-2:] == [1, 2]


def test_corrupt_frame_is_logged_and_later_frames_are_kept(tmp_path, caplog):
    batch = make_records("SPX", 2)
    path = write_journal(tmp_path, (START, batch[:1]), (START, batch[1:]))
    contents = bytearray(path.read_bytes())
    contents[-ForecastRow.dtype.itemsize - 200] ^= 1
    path.write_bytes(contents)
    ArchiveWriter(tmp_path, "live").close()
    assert_archive_equals(tmp_path, batch[1:])
    assert "damaged frame" in caplog.text


def test_journal_in_unknown_format_is_preserved(tmp_path):
    path = write_journal(tmp_path, (START, make_records("SPX", 1)))
    path.write_bytes(path.read_bytes().replace(b"journal 2", b"journal 3"))
    with pytest.raises(ArchiveError, match="another format"):
        ArchiveWriter(tmp_path, "live").close()
    assert path.exists()


def test_sync_fails_after_failed_write(tmp_path):
    archive = ArchiveWriter(tmp_path / "disk", "live")
    archive.merge_journals()
    (tmp_path / "disk").rename(tmp_path / "away")
    (tmp_path / "disk").touch()
    with pytest.raises(ArchiveError, match="cannot write the archive"):
        archive.append([make_records("SPX", 1)])
    (tmp_path / "disk").unlink()
    (tmp_path / "away").rename(tmp_path / "disk")
    for call in (archive.sync, archive.close):
        with pytest.raises(ArchiveError, match="cannot write the archive"):
            call()


@pytest.mark.parametrize("merged", [False, True])
def test_as_of_read_matches_redis_through_outage_and_reload(tmp_path, merged):
    live, reloaded = make_records("SPX", 40), make_records("SPX", 40, generation=1)
    on_time = [(START + (5 * bar_index + 1) * MINUTE, live[bar_index : bar_index + 1]) for bar_index in range(20)]
    write_journal(tmp_path, *on_time, (START + 200 * MINUTE, live), (START + 300 * MINUTE, reloaded))
    if merged:
        ArchiveWriter(tmp_path, "live").close()

    def read_as_of(minutes):
        return read_forecasts_as_of(tmp_path, "live", ["SPX", "NDX"], START + minutes * MINUTE)

    assert read_as_of(-1) == {}
    assert read_as_of(10.5) == {"SPX": (live.to_forecasts()[1], START + 6 * MINUTE)}
    assert read_as_of(11)["SPX"].forecast == live.to_forecasts()[2]
    assert read_as_of(199)["SPX"] == (live.to_forecasts()[19], START + 96 * MINUTE)
    assert read_as_of(299)["SPX"].forecast == live.to_forecasts()[39]
    assert read_as_of(300)["SPX"].forecast == reloaded.to_forecasts()[39]


def test_as_of_read_uses_bar_time_for_backfilled_history(tmp_path):
    batch = make_records("SPX", 40)
    with ArchiveWriter(tmp_path, "live") as archive:
        archive.append([batch])
    actual = read_forecasts_as_of(tmp_path, "live", ["SPX"], START + 152 * MINUTE)["SPX"]
    assert actual.forecast == batch.to_forecasts()[30]
    assert actual.publish_time > START + timedelta(days=1)
    with pytest.raises(ArchiveError, match="no archive of the namespace other"):
        read_forecasts_as_of(tmp_path, "other", ["SPX"], START)
