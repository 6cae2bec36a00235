"""The consumer follows its topic when it is created late, recreated, or given more partitions."""

import signal

import pytest

from consumer.settings import SIGN_IN_TOPIC
from scripts.stack.child import wait_until
from tests.support.consumer import (
    LINKED_SESSIONS,
    LONG_SESSION_TIMEOUT,
    OFFSET_RESETS_METRIC,
    build_guest_sign_ins,
    get_stored_offsets,
    wait_until_assigned,
    wait_until_caught_up,
    wait_until_linked,
)
from tests.support.harness import wait_for_log_entries, wait_for_outcomes

OLD_RECORD_COUNT = 2
NEW_RECORD_COUNT = 5  # The old offset is valid in the new topic.


def recreate_topic(kafka_client, partition_count):
    kafka_client.delete_topics(SIGN_IN_TOPIC)
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=partition_count)


def start_consumer_with_old_records(harness, partition_count):
    harness.kafka_client.create_topics(SIGN_IN_TOPIC, partitions=partition_count)
    harness.kafka_client.produce_messages(*build_guest_sign_ins(harness.db, OLD_RECORD_COUNT), partition=0)
    consumer = harness.start_process("consumer", **LONG_SESSION_TIMEOUT)
    harness.kafka_client.wait_until_committed(OLD_RECORD_COUNT)
    return consumer


def test_consumer_reads_topic_created_after_start_up(harness, db, kafka_client):
    (event,) = build_guest_sign_ins(db, 1)
    consumer = harness.start_process("consumer")
    wait_for_log_entries(consumer, "retrying")
    wait_until("/readyz to report the topic", lambda: "does not exist" in consumer.send_request("GET", "/readyz").text)
    assert kafka_client.list_topics() == set()

    kafka_client.create_topics(SIGN_IN_TOPIC)
    kafka_client.produce_messages(event)

    assert wait_for_outcomes(consumer, event) == ["linked"]
    consumer.wait_until_ready()


@pytest.mark.parametrize("consumer_state", ["suspended", "stopped"])
def test_consumer_reads_recreated_topic_from_start_when_old_offset_is_valid(harness, db, kafka_client, consumer_state):
    consumer = start_consumer_with_old_records(harness, partition_count=1)

    if consumer_state == "stopped":
        consumer.stop()
    consumer.send_signal(signal.SIGSTOP)
    recreate_topic(kafka_client, partition_count=1)
    kafka_client.produce_messages(*build_guest_sign_ins(db, NEW_RECORD_COUNT))
    consumer.send_signal(signal.SIGCONT)
    if consumer_state == "stopped":
        consumer.start()

    wait_until_caught_up(db)
    assert db.count_rows(LINKED_SESSIONS) == OLD_RECORD_COUNT + NEW_RECORD_COUNT
    assert "recreated" in consumer.get_log_entries("offset-out-of-range")[-1]["detail"]
    assert consumer.get_metric(OFFSET_RESETS_METRIC) == 1
    assert consumer.get_log_entries("offsets-rewound") == []


def test_running_consumer_reads_topic_after_each_immediate_recreation(harness, db, kafka_client):
    consumer = start_consumer_with_old_records(harness, partition_count=2)

    for partition_count in (2, 2, 3, 1):
        recreate_topic(kafka_client, partition_count)
        kafka_client.produce_messages(*build_guest_sign_ins(db, NEW_RECORD_COUNT), partition=partition_count - 1)

        wait_until_caught_up(db)
        assert db.count_rows("sessions WHERE user_id IS NULL") == 0
        assert sorted(get_stored_offsets(db)) == list(range(partition_count))
    assert consumer.get_log_entries("offsets-rewound") == []


def test_two_consumers_read_partitions_added_to_topic(harness, db, kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=2)
    consumers = [harness.start_process("consumer") for _ in range(2)]
    for consumer in consumers:
        wait_until_assigned(consumer, 1)

    kafka_client.add_partitions(SIGN_IN_TOPIC, total_count=4)
    for partition in range(4):
        kafka_client.produce_messages(*build_guest_sign_ins(db, 1), partition=partition)

    wait_until_linked(db, 4)
    for consumer in consumers:
        wait_until_assigned(consumer, 2)
        assert consumer.get_log_entries("offsets-rewound", "offset-out-of-range") == []
    wait_until_caught_up(db)
