"""Tests volstream's overrides of kafka-python, against the library's own results and on a real broker."""

import random
import subprocess
import sys
import zlib
from contextlib import closing

import lz4.frame
import pytest
import zstandard
from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder
from kafka.record.util import encode_varint
from services import TIMEOUT_SECONDS, wait_until
from support.pipeline import create_pipeline, simulate_events  # noqa: F401

from volstream.stream.kafka import batches, internals
from volstream.stream.kafka.batches import MAX_RETAINED_BYTES, unpack_batch
from volstream.stream.kafka.connection import open_consumer
from volstream.stream.kafka.topics import NamespaceTopics
from volstream.stream.kafka.validation import validate_record

CODECS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
HEADER_BYTES = DefaultRecordBatch.HEADER_STRUCT.size


def build_batch(codec, records):
    builder = DefaultRecordBatchBuilder(2, CODECS[codec], False, -1, -1, -1, 1 << 30)
    for offset, (timestamp, key, value, headers) in enumerate(records):
        builder.append(offset, timestamp, key, value, headers)
    return builder.build()


def unpack_records(batch):
    return [record for chunk in unpack_batch(batch, "t", 0) for record in chunk.records]


@pytest.mark.parametrize("chunk_bytes", [16, 1000, 256 << 10])
@pytest.mark.parametrize("codec", CODECS)
def test_unpack_batch_matches_kafka_python(codec, chunk_bytes, monkeypatch):
    monkeypatch.setattr(batches, "_CHUNK_BYTES", chunk_bytes)
    rng = random.Random(1)

    def make_random_bytes(*sizes):
        return rng.choice([None, *(rng.randbytes(1) * size for size in sizes)])

    records = [
        (
            rng.randrange(2**41),
            make_random_bytes(0, 3, 70),
            make_random_bytes(0, 63, 64, 9000),
            [("é", make_random_bytes(2))] * (index % 3),
        )
        for index in range(600)
    ]
    batch = build_batch(codec, [*records, (5, b"K", b"x" * 700_000, []), (6, b"K", b"y", []), (5, None, None, [])])
    expected = [
        (record.offset, record.timestamp, record.key, record.value, tuple(record.headers))
        for record in DefaultRecordBatch(batch)
    ]
    assert [record[2:7] for record in unpack_records(batch)] == expected


@pytest.mark.parametrize("large_field", ["key", "value", "headers"])
def test_huge_record_is_truncated_and_adjacent_records_are_intact(large_field):
    huge = b"1" * (3 * MAX_RETAINED_BYTES)
    parts = {"key": b"K", "value": b"{}", "headers": []} | {
        large_field: [("h", huge)] if large_field == "headers" else huge
    }
    batch = build_batch("lz4", [(1, b"A", b"before", []), (2, *parts.values()), (3, b"B", b"after", [])])
    before, truncated, after = unpack_records(batch)
    assert (before.value, after.value, after.offset) == (b"before", b"after", 2)
    assert len(truncated.value) <= MAX_RETAINED_BYTES
    assert validate_record(truncated.key, truncated.value, 0, 0, 1)[1][0].error.cause == "oversized"


def build_zero_filled_batch(codec, megabytes):
    """Build a batch with one record of `megabytes` of zeros, compressed incrementally."""

    def pack_varint(number):
        encode_varint(number, (encoded := bytearray()).append)
        return bytes(encoded)

    record_prefix = b"\0\0\0" + pack_varint(1) + b"K" + pack_varint(megabytes << 20)
    chunks = [
        pack_varint(len(record_prefix) + (megabytes << 20) + 1) + record_prefix,
        *[bytes(1 << 20)] * megabytes,
        b"\0",
    ]
    compressor = {
        "gzip": zlib.compressobj(1, wbits=31),
        "lz4": lz4.frame.LZ4FrameCompressor(),
        "zstd": zstandard.ZstdCompressor().compressobj(),
    }[codec]
    compressed = (
        (compressor.begin() if codec == "lz4" else b"")
        + b"".join(map(compressor.compress, chunks))
        + compressor.flush()
    )
    return build_batch(codec, [(1, b"K", bytes(1000), [])])[:HEADER_BYTES] + compressed


@pytest.mark.parametrize("codec", ["gzip", "lz4", "zstd"])
def test_record_expanding_to_300_mb_is_read_within_50_mb(codec):
    program = """
import psutil, resource, sys
from volstream.stream.kafka.batches import unpack_batch
batch = sys.stdin.buffer.read()
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + (50 << 20)] * 2)
print(*(chunk.records[0].serialized_value_size for chunk in unpack_batch(batch, "t", 0)))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], input=build_zero_filled_batch(codec, 300), capture_output=True
    )
    assert result.stdout.split() == [b"%d" % (300 << 20)], result.stderr


def poll_to_end(consumer, topic):
    topic_partition, polls = TopicPartition(topic, 0), []
    with closing(consumer):
        consumer.assign([topic_partition])
        consumer.seek(topic_partition, 1)
        end = consumer.end_offsets([topic_partition])[topic_partition]
        wait_until(
            lambda: (
                polls.append(consumer.poll(100).get(topic_partition, [])) or consumer.position(topic_partition) >= end
            ),
            "the end",
        )
    return polls


def test_polls_are_bounded_in_bytes_and_skip_aborted_records(kafka_address, namespace, monkeypatch):
    monkeypatch.setattr(internals, "MAX_BYTES_PER_POLL", 250_000)
    with NamespaceTopics(kafka_address, namespace) as topics:
        topics.ensure_topic(topic := topics.dead_letters)
    settings = {"transactional_id": namespace, "compression_type": "gzip", "batch_size": 1 << 22, "linger_ms": 50}
    with closing(KafkaProducer(bootstrap_servers=kafka_address, **settings)) as producer:
        producer.init_transactions()
        for fill_byte in (b"a", b"X", b"b"):
            producer.begin_transaction()
            for future in [producer.send(topic, fill_byte * 100_000) for _ in range(9)]:
                future.get(TIMEOUT_SECONDS)
            producer.abort_transaction() if fill_byte == b"X" else producer.commit_transaction()
    consumer = open_consumer(kafka_address)
    wait_until(lambda: consumer.end_offsets([TopicPartition(topic, 0)]) == {(topic, 0): 30}, "the last marker")
    polls = poll_to_end(consumer, topic)
    assert max(map(len, polls)) <= 5
    assert b"".join(record.value[:1] for poll in polls for record in poll) == b"a" * 8 + b"b" * 9
    reference_polls = poll_to_end(
        KafkaConsumer(bootstrap_servers=kafka_address, isolation_level="read_committed"), topic
    )
    offsets_and_times = [
        [(record.offset, record.timestamp) for poll in source_polls for record in poll]
        for source_polls in (polls, reference_polls)
    ]
    assert offsets_and_times[0] == offsets_and_times[1]


def test_import_does_not_modify_kafka_python():
    program = """
import logging, sys, kafka
def take_snapshot():
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "kafka"]
    classes = [item for module in modules for item in vars(module).values() if isinstance(item, type)]
    loggers = [logging.getLogger(module.__name__) for module in modules]
    return {item: dict(vars(item)) for item in classes}, {item: (item.level, [*item.filters]) for item in loggers}
before = take_snapshot()
import volstream.stream.kafka.topics
assert all(old.items() <= new.items() for old, new in zip(before, take_snapshot()))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_assignor_reports_only_owned_partitions():
    owned_ids = {3, 4}
    assignor = internals.OwnedPartitionsAssignor(owned_ids)
    assignor.metadata(["t"])
    owned_ids.discard(3)
    assert [owned.partitions for owned in assignor.metadata(["t"]).owned_partitions] == [[4]]


def test_future_check_applies_to_event_time_not_announcement_time():
    def get_rejection_causes(time):
        event = b'{"type":"announcement","symbol":"A","time":"%b","at":"2031-01-01T12:00:00Z","kind":"fomc"}'
        return [rejection.error.cause for rejection in validate_record(b"A", event % time, 1_700_000_000_000, 0, 1)[1]]

    assert get_rejection_causes(b"2023-11-14T22:00:00Z") == []
    assert get_rejection_causes(b"2023-11-15T22:00:00Z") == ["future"]


def test_highly_compressed_record_is_dead_lettered_as_oversized(pipeline):
    pipeline.send_raw_records({"key": b"A", "value": bytes(7_000_000)}, codec="zstd")
    pipeline.send_batches(simulate_events("A"))
    pipeline.consume_to_end()
    [(headers, _)] = pipeline.read_dead_letters()
    assert (headers["cause"], headers["bytes"], len(pipeline.get_history("A"))) == ("oversized", "7000000", 234)
