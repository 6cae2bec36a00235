"""Rows that a parked row blocked, after someone deleted that row with SQL."""

import pytest

from relay import held_rows, main
from scripts.stack.child import wait_until
from tests.support.harness import wait_for_log_entries
from tests.support.in_process_relay import open_relay
from tests.support.outbox import assert_topic_has_rows_in_order, insert_numbered_rows

TOPIC = "orders"
OTHER_TOPIC = "payments"
KEY = b"0"  # The key of every numbered row when `key_count` is 1.
TOPIC_MAX_MESSAGE_BYTES = 100_000
OVERSIZED_PAYLOAD = bytes(2 * TOPIC_MAX_MESSAGE_BYTES)


@pytest.fixture(autouse=True)
def create_topics(kafka_client):
    kafka_client.create_topics(TOPIC, OTHER_TOPIC, partitions=1, max_message_bytes=TOPIC_MAX_MESSAGE_BYTES)


@pytest.fixture
def relay(db, kafka_client, monkeypatch):
    monkeypatch.setattr(main, "RELEASE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(main, "MAX_RELEASE_BUSY_FRACTION", 1)
    with open_relay(db, kafka_client) as relay:
        yield relay


def run_until_all_rows_held(relay, db):
    relay.run_until("every remaining row to be held", lambda: not db.count_rows("outbox WHERE NOT held"))


def delete_row(db, row):
    db.execute("DELETE FROM outbox WHERE id = %s", row.id)


def test_newer_row_is_held_when_read_before_blocked_rows_are_released(relay, db, kafka_client):
    parked_row = db.insert_outbox_row(TOPIC, KEY, OVERSIZED_PAYLOAD)
    row_count = insert_numbered_rows(db, TOPIC, 3, key_count=1)
    run_until_all_rows_held(relay, db)
    delete_row(db, parked_row)
    row_count = insert_numbered_rows(db, TOPIC, 1, key_count=1, start=row_count)
    assert db.count_rows("outbox WHERE NOT held") == 1

    assert relay.publish_batch()  # Unlike `run_once`, this releases no row.
    assert db.count_rows("outbox WHERE held") == row_count
    assert kafka_client.count_records(TOPIC) == 0

    relay.drain_topic(db, TOPIC)
    assert_topic_has_rows_in_order(kafka_client, TOPIC, row_count)


def test_blocked_rows_precede_rows_inserted_between_partial_releases(relay, db, kafka_client):
    parked_row = db.insert_outbox_row(TOPIC, KEY, OVERSIZED_PAYLOAD)
    row_count = insert_numbered_rows(db, TOPIC, 2 * held_rows.MAX_ROWS_PER_KEY + 1, key_count=1)
    run_until_all_rows_held(relay, db)
    delete_row(db, parked_row)

    for _ in range(5):
        row_count = insert_numbered_rows(db, TOPIC, 10, key_count=1, start=row_count)
        relay.run_once()

    relay.drain_topic(db, TOPIC)
    assert_topic_has_rows_in_order(kafka_client, TOPIC, row_count)


@pytest.mark.parametrize(("released_topic", "blocked_topic"), [(TOPIC, OTHER_TOPIC), (OTHER_TOPIC, TOPIC)])
def test_same_key_in_other_topic_stays_blocked(relay, db, kafka_client, released_topic, blocked_topic):
    parked_row = db.insert_outbox_row(released_topic, KEY, OVERSIZED_PAYLOAD)
    db.insert_outbox_row(blocked_topic, KEY, OVERSIZED_PAYLOAD)
    insert_numbered_rows(db, blocked_topic, 3, key_count=1)
    row_count = insert_numbered_rows(db, released_topic, 3, key_count=1)
    run_until_all_rows_held(relay, db)

    delete_row(db, parked_row)

    relay.drain_topic(db, released_topic)
    assert_topic_has_rows_in_order(kafka_client, released_topic, row_count)
    assert db.count_rows("outbox WHERE held") == 4


def test_rows_stay_blocked_behind_a_second_rejected_row(relay, db, kafka_client):
    first_parked_row = db.insert_outbox_row(TOPIC, KEY, OVERSIZED_PAYLOAD)
    released_count = insert_numbered_rows(db, TOPIC, 3, key_count=1)
    second_parked_row = db.insert_outbox_row(TOPIC, KEY, OVERSIZED_PAYLOAD)
    row_count = insert_numbered_rows(db, TOPIC, 3, key_count=1, start=released_count)
    run_until_all_rows_held(relay, db)

    delete_row(db, first_parked_row)
    relay.run_until("the second row to be parked", lambda: db.count_rows("outbox WHERE error IS NOT NULL"))
    assert_topic_has_rows_in_order(kafka_client, TOPIC, released_count)

    delete_row(db, second_parked_row)
    relay.drain_topic(db, TOPIC)
    assert_topic_has_rows_in_order(kafka_client, TOPIC, row_count)


def test_relay_releases_rows_that_were_orphaned_before_it_started(harness, db, kafka_client):
    key_count = 2 * held_rows.MAX_KEYS_PER_CALL + 1
    held_count = insert_numbered_rows(db, TOPIC, 3 * key_count, key_count)
    db.execute("UPDATE outbox SET held = true")
    for key in (None, b"still parked"):
        db.insert_row("outbox", topic=OTHER_TOPIC, key=key, payload=b"", held=True, error="rejected")
    row_count = insert_numbered_rows(db, TOPIC, key_count, key_count, start=held_count)

    relay = harness.start_process("relay")

    wait_for_log_entries(relay, "held-rows-released")
    kafka_client.read_topic(TOPIC, min_record_count=row_count)
    assert_topic_has_rows_in_order(kafka_client, TOPIC, row_count)
    assert db.count_rows("outbox WHERE held") == 2


def test_relay_preserves_order_when_rows_are_inserted_during_release(harness, db, kafka_client):
    parked_row = db.insert_outbox_row(TOPIC, KEY, OVERSIZED_PAYLOAD)
    row_count = insert_numbered_rows(db, TOPIC, held_rows.MAX_ROWS_PER_KEY + 1, key_count=1)
    relay = harness.start_process("relay")
    wait_for_log_entries(relay, "parked")

    def insert_row_and_check_release():
        nonlocal row_count
        row_count = insert_numbered_rows(db, TOPIC, 1, key_count=1, start=row_count)
        return not db.count_rows("outbox WHERE held")

    delete_row(db, parked_row)
    wait_until("every held row to be released", insert_row_and_check_release)

    harness.wait_until_outbox_empty()
    assert_topic_has_rows_in_order(kafka_client, TOPIC, row_count)
