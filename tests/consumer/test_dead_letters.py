"""The dead letters that the consumer writes for records that it cannot process."""

import os

from hypothesis import example, given
from hypothesis import strategies as st

from consumer.dlq.codec import encode_dead_letter
from consumer.messages import ProcessingError
from consumer.settings import DEAD_LETTER_TOPIC, SIGN_IN_TOPIC
from scripts.stack.identity import build_sign_in_event, generate_uuid
from sql.outbox import insert_messages
from tests.support.batches import build_record
from tests.support.constants import ANNA
from tests.support.harness import wait_for_outcomes

DLQ_HEADER_COUNT = 5
MAX_VALUE_BYTES = 4 << 20
BROKER_MAX_MESSAGE_BYTES = 1_048_588
RECORD_BATCH_OVERHEAD_BYTES = 80


def test_malformed_records_become_dead_letters_and_processing_continues(harness, db, kafka_client):
    consumer, _ = harness.start_consumer_and_relay()
    malformed_values_by_code = {
        "invalid-json": b"\xff{",
        "null-value": None,
        "not-an-object": b"[]",
        "invalid-user-id": build_sign_in_event(generate_uuid(), "anna"),
        "invalid-time": build_sign_in_event(generate_uuid(), ANNA, CreatedAt=5, OccurredAt="today"),
    }
    malformed_count = len(malformed_values_by_code)
    valid_event = build_sign_in_event(db.insert_session().anonymous_id, ANNA)
    kafka_client.produce_messages(
        *malformed_values_by_code.values(), valid_event, key=b"\0\xff", partition=3, headers={"origin": "identity"}
    )
    assert wait_for_outcomes(consumer, valid_event) == ["linked"]
    kafka_client.wait_until_committed(malformed_count + 1)

    originals = kafka_client.read_topic(SIGN_IN_TOPIC)
    dead_letters = harness.wait_and_read_topic(DEAD_LETTER_TOPIC)
    dead_letters.sort(key=lambda dead_letter: dead_letter.headers["x-original-offset"])
    for offset, (dead_letter, code) in enumerate(zip(dead_letters, malformed_values_by_code, strict=True)):
        assert dead_letter.key == originals[offset].key
        assert dead_letter.value == (originals[offset].value or b"")
        reason = dead_letter.headers["x-dlq-reason"]
        assert reason
        assert dead_letter.headers == {
            "origin": b"identity",
            "x-dlq-reason": reason,
            "x-dlq-error-code": code.encode(),
            "x-source-topic": (kafka_client.prefix + SIGN_IN_TOPIC).encode(),
            "x-original-partition": b"3",
            "x-original-offset": str(offset).encode(),
        }
    assert db.count_rows("idempotency_keys") == 1
    assert consumer.get_metric("user_activity_signin_dlq_total") == malformed_count
    assert len(consumer.get_log_entries("failed")) == malformed_count


def test_value_over_4_mib_becomes_too_large_dead_letter(harness, db, kafka_client):
    consumer, _ = harness.start_consumer_and_relay()
    valid_event = build_sign_in_event(db.insert_session().anonymous_id, ANNA)
    large_event = build_sign_in_event(db.insert_session().anonymous_id, ANNA, Padding="x" * MAX_VALUE_BYTES)
    producer_config = {"compression_type": "zstd", "message_max_bytes": 2 * MAX_VALUE_BYTES}

    kafka_client.produce_messages(large_event, valid_event, config=producer_config)

    assert wait_for_outcomes(consumer, valid_event) == ["linked"]
    (dead_letter,) = kafka_client.read_topic(DEAD_LETTER_TOPIC, min_record_count=1)
    assert dead_letter.headers["x-dlq-error-code"] == b"too-large"
    assert dead_letter.json == large_event
    assert consumer.get_log_entries("failed")[0]["UserId"] is None  # The value was not parsed.


def test_dead_letter_preserves_duplicate_binary_and_reserved_headers(harness, kafka_client):
    harness.start_consumer_and_relay()
    original_headers = [
        ("a", b"1"),
        ("a", b"2"),
        ("null", None),
        ("binary", b"\xff\0"),
        ("surrogate", b"\xed\xa0\x80"),
        ("x-dlq-reason", b"forged"),
        ("esc\x1b", b"3"),
    ]
    kafka_client.produce_messages(b'{"UserId": "\\u0000\\ud800"}', headers=original_headers)
    (dead_letter,) = kafka_client.read_topic(DEAD_LETTER_TOPIC, min_record_count=1)
    expected_headers = {
        "a": b"2",
        "x-original-repeat-1-a": b"1",
        "x-original-b64-null": b"",
        "x-original-b64-binary": b"/wA=",
        "x-original-b64-surrogate": b"7aCA",
        "x-original-repeat-1-x-dlq-reason": b"forged",
        "x-dlq-reason": b"UserId is missing, nil or not a Guid",
        "esc\\x1b": b"3",
    }
    assert {name: dead_letter.headers.get(name) for name in expected_headers} == expected_headers


@given(
    reason=st.text(st.characters(exclude_categories=())),
    headers=st.lists(st.tuples(st.text(), st.none() | st.binary())),
)
@example(reason="\0\ud800", headers=[("\0", b"\0"), ("", None)])
def test_outbox_accepts_any_dead_letter(db, reason, headers):
    record = build_record(b"\0", headers, key=b"\0")
    message = encode_dead_letter(record, ProcessingError(code="code", reason=reason))
    with db.database.begin_transaction(commit=False) as connection:
        insert_messages(connection, [message])
        (stored_headers,) = connection.execute("SELECT headers FROM user_activity.outbox").fetchone()
    assert len(stored_headers) == DLQ_HEADER_COUNT + len(headers)


def test_dead_letter_is_published_when_record_is_near_broker_size_limit(harness, kafka_client):
    assert harness.run_command("topics", "create").returncode == 0
    kafka_client.create_topics(SIGN_IN_TOPIC)
    harness.start_process("relay")
    harness.start_process_and_wait("consumer")
    large_value = os.urandom(BROKER_MAX_MESSAGE_BYTES - RECORD_BATCH_OVERHEAD_BYTES)
    producer_config = {"message_max_bytes": 2 * BROKER_MAX_MESSAGE_BYTES}
    kafka_client.produce_messages(large_value, config=producer_config)
    # A binary header is encoded as base64 in the dead letter, which makes it a third larger.
    kafka_client.produce_messages(b"", headers={"binary": large_value}, config=producer_config)
    dead_letters = kafka_client.read_topic(DEAD_LETTER_TOPIC, min_record_count=2)
    assert {dead_letter.value for dead_letter in dead_letters} == {large_value, b""}
