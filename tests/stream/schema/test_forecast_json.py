"""The bulk JSON encoder agrees with msgspec."""

import json

import numpy as np

from volstream import Engine
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.forecast import encode_forecast
from volstream.stream.schema.forecast_batch import FIELD_TYPES, NULLABLE_FLOAT_FIELDS, ROW_FIELDS, ForecastBatch
from volstream.stream.schema.forecast_json import encode_forecast_rows
from volstream.stream.schema.rows import concatenate_records


def parse_with_types(text):
    return {name: (type(value), repr(value)) for name, value in json.loads(bytes(text)).items()}


def test_encode_forecast_rows_matches_msgspec():
    engine_batch = Engine().run(simulate_market(12).batch)
    rng, rows = np.random.default_rng(1), engine_batch.rows[-300:].copy()
    edge_cases = [0.0, -0.0, 1.0, 1e16, 1e-5, -2.2250738585072014e-308, -0.000012345678901234567, 5e-324]
    for name in ROW_FIELDS:
        if FIELD_TYPES[name] is float:
            random_floats = np.nan_to_num(rng.integers(-(2**63), 2**63, len(rows)).view(float))
            edge_values = rng.choice(edge_cases + [np.nan] * (name in NULLABLE_FLOAT_FIELDS), len(rows))
            rows[name] = np.where(rng.random(len(rows)) < 0.5, random_floats, edge_values)
        elif FIELD_TYPES[name] is int:
            rows[name] = rng.choice([0, 7, 10**6, 2**63 - 1, 2**53 + 1], len(rows))
    rows["valid_until"] += rng.integers(0, 10**6, len(rows))
    rows["next_announcement"][::2] = b"x" * 24
    batches = [engine_batch, ForecastBatch('a "b",\\ 日経', "abc", rows), engine_batch[:1]]
    for selected_batches in (batches, batches[1:2], batches[2:]):
        expected = [encode_forecast(record) for batch in selected_batches for record in batch.to_forecasts()]
        actual = encode_forecast_rows(selected_batches, concatenate_records([batch.rows for batch in selected_batches]))
        assert list(map(parse_with_types, actual)) == list(map(parse_with_types, expected))
