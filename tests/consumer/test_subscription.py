"""Joining the consumer group, and reading record batches that other clients wrote."""

import json
import signal
from contextlib import closing

from kafka import KafkaProducer

from consumer.settings import SIGN_IN_TOPIC
from consumer.subscription import JOIN_POLL_SECONDS
from scripts.stack.identity import build_sign_in_event
from tests.runtime.kafka_scenarios import InvalidUtf8HeaderName
from tests.support.constants import ANNA
from tests.support.harness import get_assigned_partition_counts, wait_for_outcomes


def test_consumer_start_causes_one_rebalance(harness, kafka_client):
    partition_count = 6
    restart_count = 3
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=partition_count)
    consumer = harness.start_process_and_wait("consumer")
    for _ in range(restart_count):
        consumer.stop()
        consumer.start().wait_until_ready()
    assert get_assigned_partition_counts(consumer) == [partition_count] * (1 + restart_count)


def test_consumer_logs_no_retry_while_group_waits_for_crashed_member(harness, kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=1)
    session_timeout_ms = (JOIN_POLL_SECONDS + 5) * 1000
    consumer = harness.start_process_and_wait("consumer", UA_KAFKA_SESSION_TIMEOUT_MS=str(session_timeout_ms))

    consumer.stop(signal.SIGKILL)
    consumer.start().wait_until_ready()

    assert get_assigned_partition_counts(consumer) == [1, 1]
    assert consumer.get_log_entries("retrying") == []


def test_consumer_reads_every_codec_and_any_key(harness, db, kafka_client):
    keys_by_codec = {"gzip": None, "snappy": b"\0", "lz4": b"\xed\xa0\x80", "zstd": b""}
    events_per_codec = 50
    sign_in_count = len(keys_by_codec) * events_per_codec
    kafka_client.create_topics(SIGN_IN_TOPIC)
    for codec, key in keys_by_codec.items():
        events = [
            build_sign_in_event(anonymous_id, ANNA) for anonymous_id in db.insert_guest_sessions(events_per_codec)
        ]
        kafka_client.produce_messages(*events, key=key, config={"compression_type": codec})
    sign_out_event = build_sign_in_event(None, ANNA, EventType="UserSignedOut")
    kafka_client.produce_messages(sign_out_event)

    consumer = harness.start_process_and_wait("consumer")
    kafka_client.wait_until_committed(sign_in_count + 1)
    assert db.count_rows("sessions WHERE user_id IS NOT NULL") == sign_in_count
    assert wait_for_outcomes(consumer, sign_out_event) == ["skipped-other-event"]
    assert db.count_rows("idempotency_keys") == sign_in_count


def test_consumer_loses_no_record_when_header_name_is_invalid_utf8(harness, db, kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC)
    events = [build_sign_in_event(anonymous_id, ANNA) for anonymous_id in db.insert_guest_sessions(3)]
    values = [*(json.dumps(event).encode() for event in events), b"poison"]
    # `linger_ms` puts all records in one batch. Every second record has the invalid header name.
    with closing(KafkaProducer(bootstrap_servers=kafka_client.bootstrap_servers, linger_ms=500)) as producer:
        for index, value in enumerate(values):
            headers = [(InvalidUtf8HeaderName(), b"v")] if index % 2 else []
            producer.send(kafka_client.prefix + SIGN_IN_TOPIC, value, partition=0, headers=headers)
        producer.flush()

    harness.start_process_and_wait("consumer")
    kafka_client.wait_until_committed(len(values))
    assert db.count_rows("sessions WHERE user_id IS NOT NULL") == len(events)
    dead_letter_headers = db.fetch_value("SELECT headers FROM outbox WHERE payload = 'poison'")
    assert dead_letter_headers[r"\xff\x00\xed\xa0\x80"] == "v"
