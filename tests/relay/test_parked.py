"""Rows that Kafka will never accept, and the `outbox` commands."""

import pytest

from relay.queries import MAX_ROW_BYTES
from scripts.stack.child import wait_until
from tests.support.harness import wait_for_log_entries
from tests.support.outbox import assert_ordered_and_get_unique_numbers, insert_numbered_rows

TOPIC = "orders"
TOPIC_MAX_MESSAGE_BYTES = 10_000
OVERSIZED_PAYLOAD = b"x" * (2 * TOPIC_MAX_MESSAGE_BYTES)


def get_values_of_key(records, key):
    return [record.value for record in records if record.key == key]


@pytest.mark.parametrize(
    ("payload_size", "expected_error"),
    [
        pytest.param(MAX_ROW_BYTES + 1, f"exceeds the maximum of {MAX_ROW_BYTES} bytes", id="relay limit"),
        pytest.param(len(OVERSIZED_PAYLOAD), "TooLarge", id="topic limit"),
    ],
)
def test_oversized_row_blocks_only_its_key_until_discarded(harness, db, kafka_client, payload_size, expected_error):
    key = b"k\x1b"  # The commands must escape the control character.
    kafka_client.create_topics(TOPIC, partitions=1, max_message_bytes=TOPIC_MAX_MESSAGE_BYTES)
    oversized_row = db.insert_outbox_row(TOPIC, key, b"x" * payload_size, source="test")
    blocked_row = db.insert_outbox_row(TOPIC, key, b"second")
    db.insert_outbox_row(TOPIC, key, b"third")
    next_number = insert_numbered_rows(db, TOPIC, 3000)
    relay = harness.start_process_and_wait("relay")
    db.insert_outbox_row(TOPIC, key, b"fourth")
    db.insert_outbox_row(TOPIC, key=None, payload=str(next_number).encode())
    numbered_row_count = next_number + 1

    records = kafka_client.read_topic(TOPIC, min_record_count=numbered_row_count)
    assert get_values_of_key(records, key) == []
    assert assert_ordered_and_get_unique_numbers(records) == set(range(numbered_row_count))
    wait_until("the gauge to count the parked row", lambda: relay.get_metric("user_activity_outbox_parked") == 1)

    (listed_row,) = harness.run_json_command("outbox", "list")
    assert expected_error in listed_row.pop("error")
    assert listed_row == {"id": oversized_row.id, "topic": TOPIC, "key": key.decode(), "size": payload_size}
    assert r"k\x1b" in harness.run_command("outbox", "list").stdout

    assert harness.run_command("outbox", "discard", blocked_row.id).returncode == 1  # It is blocked, not parked.
    (discarded_row,) = harness.run_json_command("outbox", "discard", oversized_row.id)
    assert len(discarded_row["payload"]) == payload_size
    assert set(discarded_row["payload"]) == {"x"}
    assert discarded_row["headers"] == {"source": "test"}
    assert get_values_of_key(harness.wait_and_read_topic(TOPIC), key) == [b"second", b"third", b"fourth"]


def test_outbox_retry_parks_row_again_until_topic_accepts_it(harness, db, kafka_client):
    key = b"k"
    kafka_client.create_topics(TOPIC, max_message_bytes=TOPIC_MAX_MESSAGE_BYTES)
    db.insert_outbox_row(TOPIC, key, b"before")
    oversized_row = db.insert_outbox_row(TOPIC, key, OVERSIZED_PAYLOAD)
    db.insert_outbox_row(TOPIC, key, b"after")
    relay = harness.start_process_and_wait("relay")
    wait_for_log_entries(relay, "parked", id=oversized_row.id)

    assert harness.run_command("outbox", "retry", oversized_row.id).returncode == 0
    wait_for_log_entries(relay, "parked", count=2, id=oversized_row.id)
    assert get_values_of_key(kafka_client.read_topic(TOPIC), key) == [b"before"]

    kafka_client.set_topic_config(TOPIC, "max.message.bytes", 2 * len(OVERSIZED_PAYLOAD))
    assert harness.run_command("outbox", "retry", "--all").returncode == 0
    assert get_values_of_key(harness.wait_and_read_topic(TOPIC), key) == [b"before", OVERSIZED_PAYLOAD, b"after"]


def test_relay_parks_invalid_rows_and_publishes_the_others(harness, db, kafka_client):
    invalid_topic_names = ["has space", "", "..", "x" * 250, "тема", "orders\n"]
    kafka_client.create_topics(TOPIC)
    kafka_client.create_topics("compacted", cleanup_policy="compact")
    valid_row_count = insert_numbered_rows(db, TOPIC, 500)
    invalid_rows = [db.insert_outbox_row(topic, b"k") for topic in invalid_topic_names]
    invalid_rows.append(db.insert_outbox_row("compacted", key=None))  # A compacted topic requires a key.
    valid_row_count = insert_numbered_rows(db, TOPIC, 500, start=valid_row_count)

    relay = harness.start_process("relay")

    wait_for_log_entries(relay, "parked", count=len(invalid_rows))
    records = kafka_client.read_topic(TOPIC, min_record_count=valid_row_count)
    assert assert_ordered_and_get_unique_numbers(records) == set(range(valid_row_count))
    parked_ids = [row["id"] for row in harness.run_json_command("outbox", "list")]
    assert parked_ids == [row.id for row in invalid_rows]
