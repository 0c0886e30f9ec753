"""Baseline programs for the Kafka benchmarks. Each runs as a separate process:

    python -m benchmarks.support.kafka_baselines relay|quix|send ...

Both consumers make a worker's writes: they append every record to its symbol's history, and store each symbol's last
record of a batch as its latest. A worker also writes a change index, a high-water mark per symbol, and its state.
"""

import json
import math
import sys
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HISTORY_LENGTH = 100
EWMA_WEIGHT = 0.06
COMMANDS_PER_PIPELINE = 500


def write_records(client: Any, namespace: str, records: Iterable[tuple[bytes, bytes]]) -> None:
    """Append each (symbol, record) pair to the symbol's history stream, and set each symbol's latest record."""
    records_by_symbol = defaultdict(list)
    for symbol, record in records:
        records_by_symbol[symbol].append(record)
    forecast_prefix, history_prefix = f"{namespace}:forecast:".encode(), f"{namespace}:history:".encode()
    pipeline = client.pipeline(transaction=False)
    for symbol, (*earlier_records, latest_record) in records_by_symbol.items():
        key = history_prefix + symbol
        for record in earlier_records:
            pipeline.execute_command("XADD", key, b"*", b"json", record)
        pipeline.execute_command("XADD", key, b"MAXLEN", HISTORY_LENGTH, b"*", b"json", latest_record)
        pipeline.execute_command("SET", forecast_prefix + symbol, latest_record)
        if len(pipeline) >= COMMANDS_PER_PIPELINE:
            pipeline.execute()
    pipeline.execute()


def run_relay(
    kafka: str, redis_url: str, namespace: str, record_file: str, count: str, fetch_settings_json: str
) -> None:
    """Write a fixed record for each of `count` ticks, with a worker's fetch settings but no group and no parsing."""
    import redis
    from kafka import KafkaConsumer, TopicPartition

    record, client = Path(record_file).read_bytes(), redis.Redis.from_url(redis_url)
    consumer = KafkaConsumer(
        bootstrap_servers=kafka, auto_offset_reset="earliest", metrics_enabled=False, **json.loads(fetch_settings_json)
    )
    topic, remaining_count = f"{namespace}.events", float(count)
    consumer.assign([TopicPartition(topic, partition) for partition in consumer.partitions_for_topic(topic)])
    while remaining_count > 0:
        ticks = [(tick.key, record) for ticks in consumer.poll(timeout_ms=200).values() for tick in ticks]
        write_records(client, namespace, ticks)
        remaining_count -= len(ticks)
    consumer.close()


@contextmanager
def open_quix_app(kafka: str, **settings: Any) -> Iterator[Any]:
    from quixstreams import Application

    with tempfile.TemporaryDirectory() as state_directory:
        yield Application(
            kafka,
            consumer_group=uuid.uuid4().hex,
            auto_offset_reset="earliest",
            state_dir=state_directory,
            loglevel="ERROR",
            # By default, librdkafka pauses fetching for a second whenever its queue is full.
            consumer_extra_config={"fetch.queue.backoff.ms": 10},
            **settings,
        )


def run_quix_consumer(kafka: str, redis_url: str, namespace: str, record_file: str, count: str) -> None:
    """Track realized variance and an EWMA in Quix Streams state, and write them in a record of a worker's size."""
    import orjson
    import redis
    from quixstreams import State
    from quixstreams.sinks import BatchingSink, SinkBatch

    template, client = orjson.loads(Path(record_file).read_bytes()), redis.Redis.from_url(redis_url)

    def update_variance(tick: dict[str, Any], state: State) -> bytes:
        day, price = tick["time"][:10], tick["price"]
        last_day, last_price, realized, ewma = state.get("all") or (day, price, 0.0, 0.0)
        squared_return = math.log(price / last_price) ** 2
        realized = realized + squared_return if day == last_day else 0.0
        ewma += EWMA_WEIGHT * (squared_return - ewma)
        state.set("all", (day, price, realized, ewma))
        template.update(symbol=tick["symbol"], time=tick["time"], price=price, rv_today=realized, variance_5m=ewma)
        return orjson.dumps(template)

    class RedisSink(BatchingSink):
        def write(self, batch: SinkBatch) -> None:
            write_records(client, namespace, ((item.key, item.value) for item in batch))

    with open_quix_app(kafka) as app:
        app.dataframe(app.topic(f"{namespace}.events")).apply(update_variance, stateful=True).sink(RedisSink())
        app.run(count=int(count), collect=False)


def send_tape(kafka: str, namespace: str, tape: str) -> None:
    """Send each bar of the Parquet file `tape` as one Kafka record."""
    import pyarrow.parquet as pq
    from kafka import KafkaProducer

    producer = KafkaProducer(bootstrap_servers=kafka, linger_ms=20, batch_size=256 << 10, metrics_enabled=False)
    for bar in pq.read_table(tape).to_pylist():
        bar.update(type="tick", time=bar["time"].isoformat(), price=bar.pop("close"))
        producer.send(f"{namespace}.events", json.dumps(bar).encode(), bar["symbol"].encode())
    producer.close()


if __name__ == "__main__":
    {"relay": run_relay, "quix": run_quix_consumer, "send": send_tape}[sys.argv[1]](*sys.argv[2:])
