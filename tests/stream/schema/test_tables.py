"""Conversion of forecast batches to a DataFrame."""

import pandas as pd
import pytest
from support.engine_runs import make_bars

from volstream import Engine
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.tables import ForecastTableBuilder


@pytest.mark.parametrize("expected_rows", [0, 100, 1250, 100_000])
def test_to_frame_sorts_all_records_by_symbol_for_any_initial_capacity(expected_rows):
    engine, rows = Engine(), make_bars(12)
    chunks = [("B", slice(0, 600)), ("A", slice(20, 300)), ("B", slice(600, 700)), ("A", slice(300, 520))]
    batches = [engine.run(EventBatch(symbol, rows[part])) for symbol, part in chunks]
    builder = ForecastTableBuilder(expected_rows)
    for batch in batches:
        builder.add_batch(batch)
    frame = builder.to_frame()

    records = sorted((record for batch in batches for record in batch.to_forecasts()), key=lambda record: record.symbol)
    assert len(records) > 1100
    for name in ("symbol", "time", "status", "price", "vol_63d", "at_close", "next_announcement", "qlike_1d"):
        assert [None if pd.isna(value) else value for value in frame[name]] == [
            getattr(record, name) for record in records
        ]
