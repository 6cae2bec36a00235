"""The consumer through rebalances, broker outages, retention and transactions."""

import json
import random
import signal
import time
from contextlib import closing
from datetime import timedelta

import pytest
from confluent_kafka import TopicPartition

from consumer.settings import DEAD_LETTER_TOPIC, SIGN_IN_TOPIC
from runtime.kafka.clients import close_consumer, create_consumer
from runtime.kafka.settings import KafkaSettings
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid
from scripts.stack.kafka import KafkaBroker
from tests.support.constants import ANNA, BORIS
from tests.support.consumer import (
    OFFSET_RESETS_METRIC,
    SESSION_TIMEOUT_SECONDS,
    SHORT_SESSION_TIMEOUT,
    build_guest_sign_ins,
    get_logged_message_ids,
)
from tests.support.database import get_past_time
from tests.support.harness import (
    ServiceHarness,
    get_assigned_partition_counts,
    wait_for_log_entries,
    wait_for_outcomes,
)
from tests.support.kafka import KafkaHelper

PARTITION_COUNT = 6


@pytest.fixture(autouse=True)
def sign_in_topic(kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=PARTITION_COUNT)


def assert_committed_records_are_stored(db, kafka_client):
    # The offsets are read first, so that a batch that commits during the check cannot cause a false failure.
    committed_offsets = kafka_client.get_committed_offsets()
    stored_message_ids = {row.key.rpartition(":")[2] for row in db.execute("SELECT key FROM idempotency_keys")}
    dead_letter_rows = db.execute("SELECT payload FROM outbox WHERE topic = %s", DEAD_LETTER_TOPIC)
    dead_letter_payloads = {row.payload for row in dead_letter_rows}
    for record in kafka_client.read_topic(SIGN_IN_TOPIC):
        is_committed = record.offset < committed_offsets.get(record.partition, 0)
        if is_committed and record.value not in dead_letter_payloads:
            assert record.json["MessageId"] in stored_message_ids


def test_two_consumers_do_not_deadlock_on_same_devices_in_opposite_order(harness, db, kafka_client):
    round_count = 20
    anonymous_ids = db.insert_guest_sessions(200)
    consumers = [harness.start_process("consumer") for _ in range(2)]

    def are_partitions_balanced():
        return all(get_assigned_partition_counts(consumer)[-1:] == [PARTITION_COUNT // 2] for consumer in consumers)

    wait_until("each consumer to own half of the partitions", are_partitions_balanced)
    first_partition, second_partition = (
        consumer.get_log_entries("assigned")[-1]["partitions"][0] for consumer in consumers
    )
    producer = kafka_client.create_producer()

    def produce_sign_ins(ordered_ids, user_id, signed_in_at, partition):
        for anonymous_id in ordered_ids:
            event = build_sign_in_event(anonymous_id, user_id, signed_in_at)
            producer.produce(kafka_client.prefix + SIGN_IN_TOPIC, json.dumps(event), partition=partition)

    start_time = get_past_time(minutes=1)
    for round_index in range(round_count):
        round_time = start_time + timedelta(seconds=2 * round_index)
        produce_sign_ins(anonymous_ids, ANNA, round_time, first_partition)
        produce_sign_ins(reversed(anonymous_ids), BORIS, round_time + timedelta(seconds=1), second_partition)
        producer.flush()
    kafka_client.wait_until_committed(2 * round_count * len(anonymous_ids))

    assert db.count_rows("sessions WHERE status = 'Active' AND user_id = %s", BORIS) == len(anonymous_ids)
    for consumer in consumers:
        assert consumer.get_log_entries("skipped-no-active-session", "failed") == []
        for retry in consumer.get_log_entries("retrying"):
            assert "DeadlockDetected" not in retry["error"]
    assert db.fetch_value("SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()") == 0


def test_rebalance_never_commits_unstored_offsets(harness, db, kafka_client):
    # Slow transactions make it likely that a rebalance starts between a poll and its database commit.
    db.execute("""
        CREATE FUNCTION delay_insert() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM pg_sleep(0.7); RETURN NULL; END $$;
        CREATE TRIGGER delay_insert AFTER INSERT ON idempotency_keys EXECUTE FUNCTION delay_insert()
    """)
    events_per_burst = 500
    anonymous_ids = db.insert_guest_sessions(200)
    rng = random.Random(3)
    burst_count = 0

    def produce_burst():
        nonlocal burst_count
        burst_count += 1
        events = [build_sign_in_event(rng.choice(anonymous_ids), generate_uuid()) for _ in range(events_per_burst)]
        kafka_client.produce_messages(*events, f"poison {burst_count}".encode())

    first_consumer = harness.start_process_and_wait("consumer", **SHORT_SESSION_TIMEOUT)
    second_consumer = harness.start_process("consumer", **SHORT_SESSION_TIMEOUT)
    restarts = [
        (second_consumer, signal.SIGTERM),
        (first_consumer, signal.SIGKILL),
        (second_consumer, signal.SIGTERM),
        (first_consumer, signal.SIGKILL),
    ]
    for consumer, stop_signal in restarts:
        produce_burst()
        assert_committed_records_are_stored(db, kafka_client)
        consumer.wait_until_ready()
        produce_burst()
        assert_committed_records_are_stored(db, kafka_client)
        consumer.stop(stop_signal)
        consumer.start()

    kafka_client.wait_until_committed(burst_count * (events_per_burst + 1))
    assert db.count_rows("idempotency_keys") == burst_count * events_per_burst
    for consumer in (first_consumer, second_consumer):
        assert consumer.get_log_entries("offsets-rewound") == []


def test_idle_consumer_is_not_rebalanced(harness, db, kafka_client):
    consumer = harness.start_process_and_wait("consumer", **SHORT_SESSION_TIMEOUT)
    (event,) = build_guest_sign_ins(db, 1)

    time.sleep(2 * SESSION_TIMEOUT_SECONDS + 1)
    kafka_client.produce_messages(event)

    assert wait_for_outcomes(consumer, event) == ["linked"]
    assert get_assigned_partition_counts(consumer) == [PARTITION_COUNT]


def test_consumer_recovers_from_broker_outage_at_start_up_and_later(db, issuer, world_readable_directory, tmp_path):
    first_event, second_event = build_guest_sign_ins(db, 2)
    broker = KafkaBroker(world_readable_directory / "kafka")
    kafka_client = KafkaHelper(broker.bootstrap_servers)

    with closing(ServiceHarness(db, kafka_client, issuer, tmp_path)) as harness:
        consumer = harness.start_process("consumer")
        assert broker.bootstrap_servers in wait_for_log_entries(consumer, "retrying")[0]["error"]
        assert consumer.send_request("GET", "/healthz").status_code == 200
        assert consumer.send_request("GET", "/readyz").status_code == 503

        # The consumer is suspended until the topic exists, as it would on a broker that had run before.
        consumer.send_signal(signal.SIGSTOP)
        with broker:
            broker.wait_until_ready()
            kafka_client.create_topics(SIGN_IN_TOPIC)
            kafka_client.produce_messages(first_event)
            consumer.send_signal(signal.SIGCONT)
            assert wait_for_outcomes(consumer, first_event) == ["linked"]
            consumer.wait_until_ready()

            broker.stop(signal.SIGKILL)
            wait_until("the consumer to be unready", lambda: not consumer.is_ready())
            broker.start().wait_until_ready()
            kafka_client.produce_messages(second_event)
            assert wait_for_outcomes(consumer, second_event) == ["linked"]

            # An unresponsive broker must not prevent a graceful shutdown.
            broker.send_signal(signal.SIGSTOP)
            assert consumer.stop() == 0


def test_close_consumer_logs_no_error_with_request_in_flight(kafka_broker, caplog):
    consumer = create_consumer(KafkaSettings(kafka_bootstrap_servers=kafka_broker.bootstrap_servers))
    consumer.topics()
    kafka_broker.send_signal(signal.SIGSTOP)
    consumer.subscribe([SIGN_IN_TOPIC])
    time.sleep(0.5)  # The client's I/O thread sends a metadata request, which gets no response.

    close_consumer(consumer)

    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


def test_consumer_resets_to_earliest_offset_when_retention_passed_committed_offset(harness, db, kafka_client):
    consumed_event, deleted_event, *retained_events = build_guest_sign_ins(db, 4)
    consumer = harness.start_process_and_wait("consumer")
    kafka_client.produce_messages(consumed_event, partition=0)
    kafka_client.wait_until_committed(1)
    consumer.stop()
    assert consumer.get_log_entries("offset-out-of-range") == []

    kafka_client.produce_messages(deleted_event, *retained_events, partition=0)
    first_retained_offset = TopicPartition(kafka_client.prefix + SIGN_IN_TOPIC, partition=0, offset=2)
    (deletion,) = kafka_client.admin.delete_records([first_retained_offset]).values()
    deletion.result()
    consumer.start()
    kafka_client.wait_until_committed(4)

    expected_message_ids = [event["MessageId"] for event in (consumed_event, *retained_events)]
    assert get_logged_message_ids(consumer, "linked") == expected_message_ids
    assert consumer.get_log_entries("offset-out-of-range", level="error", partition=0, offset=1)
    assert consumer.get_metric(OFFSET_RESETS_METRIC) == 1


def test_consumer_skips_aborted_transactions_and_commits_past_them(harness, db, kafka_client):
    events = build_guest_sign_ins(db, 3)
    committed_event = events[1]
    consumer = harness.start_process("consumer")
    producer = kafka_client.create_producer(transactional_id=kafka_client.prefix)
    producer.init_transactions(60)
    consumer.wait_until_ready()

    for event in events:
        producer.begin_transaction()
        producer.produce(kafka_client.prefix + SIGN_IN_TOPIC, json.dumps(event), partition=0)
        producer.flush()
        if event is committed_event:
            producer.commit_transaction()
        else:
            producer.abort_transaction()

    kafka_client.wait_until_committed(2 * len(events))  # Each record is followed by a transaction marker.
    assert get_logged_message_ids(consumer, "consumed") == [committed_event["MessageId"]]
