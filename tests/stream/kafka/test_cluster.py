"""Tests `KafkaAdmin` on a three-broker cluster."""

from contextlib import closing, suppress

import pytest
from clusters import KafkaCluster
from services import wait_until

from volstream.stream.kafka.connection import open_admin
from volstream.stream.kafka.errors import KafkaUnavailableError
from volstream.stream.kafka.topics import KafkaAdmin

pytestmark = pytest.mark.services


def test_admin_reads_offsets_soon_after_broker_restart(tmp_path):
    with KafkaCluster(tmp_path) as kafka:
        with closing(open_admin(kafka.address)) as admin:
            admin.create_topics({"single-replica": {"assignments": {0: [3]}}})
        kafka.brokers[2].stop()
        with KafkaAdmin(kafka.brokers[0].address) as kafka_admin:
            kafka.brokers[2].start()

            def has_offsets():
                with suppress(KafkaUnavailableError):
                    return kafka_admin.get_offset_ranges("single-replica", 1) == [(0, 0)]

            wait_until(has_offsets, "the offsets", timeout_seconds=30)
