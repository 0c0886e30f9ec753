"""Delivery failures, record splitting and input validation in `Publisher`."""

import pytest
from support.pipeline import create_pipeline, simulate_events  # noqa: F401

from volstream.producers.kafka.publisher import DeliveryError, Publisher
from volstream.producers.simulator import simulate_market
from volstream.stream.errors import EventError, SettingsError
from volstream.stream.schema.event_batch import IMPLIED, EventBatch
from volstream.stream.schema.events import MAX_RECORD_BYTES, encode_events


def test_broker_rejection_raises_delivery_error_and_blocks_later_events(pipeline, tmp_path):
    with pipeline.open_admin() as admin:
        admin.create_topics({pipeline.topic: {"configs": {"max.message.bytes": "500"}}}, wait_for_metadata=True)
    with pytest.raises(DeliveryError), Publisher(pipeline.kafka, pipeline.namespace) as publisher:
        publisher.send_batch(simulate_events("A"))
        with pytest.raises(DeliveryError, match="234 events"):
            publisher.flush()
        publisher.send_batch(simulate_events("A")[:1])
    assert publisher.delivered_count == 0

    simulate_market(3).tape().to_csv(tmp_path / "tape.csv", index=False)
    assert "did not confirm" in pipeline.start_command(tmp_path / "log", "produce", "tape", "tape.csv").wait_for_exit(1)


def test_oversized_batch_is_split_into_consumable_records(pipeline):
    snapshots = simulate_market(100, fresh_implied=True).batch
    snapshots = EventBatch("𝔸" * 64, snapshots.rows[snapshots.rows["kind"] == IMPLIED][:2000])
    assert len(encode_events(snapshots.to_events())) > MAX_RECORD_BYTES
    pipeline.send_batches(snapshots)
    assert sum(pipeline.consume_to_end().engine.counts.values()) == 2000


def test_invalid_event_namespace_and_address_are_rejected_before_sending(pipeline):
    with Publisher(pipeline.kafka, pipeline.namespace) as publisher, pytest.raises(EventError):
        publisher.send_event({"type": "tick", "symbol": "A", "time": "2024-01-02T14:35:00Z", "price": 1e16})
    with pytest.raises(SettingsError, match="namespace"):
        Publisher(pipeline.kafka, "a:b")
    with pytest.raises(SettingsError, match="HOST:PORT"):
        Publisher(f"kafka://{pipeline.kafka}")
