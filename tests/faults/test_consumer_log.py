"""The consumer on a partition whose log the broker has truncated or compacted."""

import json
import os
import signal
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from kafka.record import MemoryRecords

from consumer.settings import SIGN_IN_TOPIC
from scripts.stack.child import wait_until
from scripts.stack.kafka import KafkaBroker
from tests.support.consumer import (
    LONG_SESSION_TIMEOUT,
    OFFSET_RESETS_METRIC,
    build_guest_sign_ins,
    get_logged_message_ids,
    get_message_ids,
    wait_until_caught_up,
)
from tests.support.harness import ServiceHarness, wait_for_outcomes
from tests.support.kafka import KafkaHelper

RETAINED_RECORD_COUNT = 2
TRUNCATED_RECORD_COUNT = 3
# Partition 0 stays shorter than the consumer's offset, and partition 1 grows past it again.
NEW_RECORD_COUNTS = {0: 1, 1: 5}


@pytest.fixture(scope="module")
def broker():
    with (
        tempfile.TemporaryDirectory(prefix="user-activity-") as directory,
        KafkaBroker(Path(directory) / "kafka", {"log.cleaner.backoff.ms": 100}) as broker,
    ):
        yield broker.wait_until_ready()


@pytest.fixture
def harness(db, broker, issuer, tmp_path):
    with closing(ServiceHarness(db, KafkaHelper(broker.bootstrap_servers), issuer, tmp_path)) as harness:
        yield harness


def list_segment_paths(broker, kafka_client, partition):
    return sorted(broker.log_path.parent.glob(f"data/{kafka_client.prefix}{SIGN_IN_TOPIC}-{partition}/*.log"))


def has_empty_control_batch(segment_path):
    try:
        records = MemoryRecords(segment_path.read_bytes())
    except FileNotFoundError:  # The log cleaner has replaced the segment.
        return False
    return any(batch.is_control_batch and not list(batch) for batch in iter(records.next_batch, None))


@pytest.mark.parametrize("consumer_state", ["suspended", "stopped"])
def test_consumer_resumes_from_point_of_divergence_after_log_truncation(harness, db, broker, consumer_state):
    kafka_client = harness.kafka_client
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=len(NEW_RECORD_COUNTS))
    consumer = harness.start_process("consumer", **LONG_SESSION_TIMEOUT)
    retained_sizes = {}
    for partition in NEW_RECORD_COUNTS:
        kafka_client.produce_messages(*build_guest_sign_ins(db, RETAINED_RECORD_COUNT), partition=partition)
        (segment_path,) = list_segment_paths(broker, kafka_client, partition)
        retained_sizes[segment_path] = segment_path.stat().st_size
        kafka_client.produce_messages(*build_guest_sign_ins(db, TRUNCATED_RECORD_COUNT), partition=partition)
    kafka_client.wait_until_committed(db.count_rows("sessions"))
    if consumer_state == "stopped":
        consumer.stop()
    consumer.send_signal(signal.SIGSTOP)

    # In a power failure, the broker loses the part of each log that it has not flushed.
    broker.stop(signal.SIGKILL)
    for segment_path, size in retained_sizes.items():
        os.truncate(segment_path, size)
    broker.start().wait_until_ready()
    for partition, record_count in NEW_RECORD_COUNTS.items():
        kafka_client.produce_messages(*build_guest_sign_ins(db, record_count), partition=partition)
    consumer.send_signal(signal.SIGCONT)
    if consumer_state == "stopped":
        consumer.start()

    wait_until_caught_up(db)
    kafka_client.wait_until_committed(kafka_client.count_records(SIGN_IN_TOPIC))
    assert db.count_rows("sessions WHERE user_id IS NULL") == 0
    assert sorted(entry["partition"] for entry in consumer.get_log_entries("offset-out-of-range")) == [0, 1]
    assert consumer.get_metric(OFFSET_RESETS_METRIC) == len(NEW_RECORD_COUNTS)
    assert consumer.get_log_entries("skipped-duplicate", "offsets-rewound") == []


def test_consumer_reads_past_transaction_marker_emptied_by_compaction(harness, db, broker):
    kafka_client = harness.kafka_client
    compaction = {"cleanup_policy": "compact", "min_cleanable_dirty_ratio": 0, "delete_retention_ms": 0}
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=1, segment_ms=100, **compaction)
    aborted_event, repeated_event, last_event = build_guest_sign_ins(db, 3)
    producer = kafka_client.create_producer(transactional_id=kafka_client.prefix)
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(kafka_client.prefix + SIGN_IN_TOPIC, json.dumps(aborted_event), key="aborted")
    producer.flush()
    # A restarted producer aborts the transaction. The marker has its new epoch, so the cleaner keeps the batch header.
    kafka_client.create_producer(transactional_id=kafka_client.prefix).init_transactions(60)

    def produce_record_and_check_marker():
        kafka_client.produce_messages(repeated_event)  # Only a new record starts a new segment.
        return any(map(has_empty_control_batch, list_segment_paths(broker, kafka_client, 0)))

    wait_until("the log cleaner to empty the marker", produce_record_and_check_marker)
    kafka_client.produce_messages(last_event)
    consumer = harness.start_process("consumer")

    wait_for_outcomes(consumer, last_event)
    assert get_logged_message_ids(consumer, "linked") == get_message_ids([repeated_event, last_event])
