"""What the relay publishes, and how it hands over to its next run or to a standby."""

import random
import signal

import psycopg
import pytest

from relay.batch import MAX_BATCH_ROWS
from scripts.stack.child import wait_until
from tests.support.outbox import assert_ordered_and_get_unique_numbers, insert_numbered_rows
from tests.support.relay import block_outbox_deletes

TOPIC = "orders"
PUBLISHED_METRIC = "user_activity_outbox_published_total"


@pytest.fixture
def orders_topic(kafka_client):
    kafka_client.create_topics(TOPIC)


@pytest.mark.usefixtures("orders_topic")
def test_relay_publishes_rows_of_any_writer_unchanged_and_deletes_them(harness, db):
    relay = harness.start_process_and_wait("relay")
    binary_key = b"\0\xff"
    db.execute("INSERT INTO user_activity.outbox (topic, key, payload) VALUES (%s, NULL, '')", TOPIC)
    db.insert_outbox_row(TOPIC, binary_key, b"\xfe\0", Кому="всем", empty="")

    records_by_key = {record.key: record for record in harness.wait_and_read_topic(TOPIC)}

    assert records_by_key.keys() == {None, binary_key}
    assert records_by_key[None].value == b""
    assert records_by_key[None].headers == {}
    assert records_by_key[binary_key].value == b"\xfe\0"
    assert records_by_key[binary_key].headers == {"Кому": "всем".encode(), "empty": b""}
    wait_until("the metric to count both rows", lambda: relay.get_metric(PUBLISHED_METRIC) == 2)


@pytest.mark.parametrize("headers_json", ['{"a": 1}', '{"a": null}', '{"a": ["b"]}', "[]", '"a"'])
def test_outbox_rejects_insert_when_headers_are_not_an_object_of_strings(db, headers_json):
    with pytest.raises(psycopg.errors.CheckViolation, match="ck_outbox_headers_are_text"):
        db.insert_row("outbox", topic=TOPIC, payload=b"", headers=headers_json)


@pytest.mark.usefixtures("orders_topic")
def test_relay_partitions_keys_like_the_java_client(harness, db, kafka_client):
    reference_topic = "reference"
    kafka_client.create_topics(reference_topic)
    reference_producer = kafka_client.create_producer()  # Its partitioner is compatible with the Java client's.
    rng = random.Random(1)
    keys = [rng.randbytes(length) for length in range(60)]
    for key in keys:
        db.insert_outbox_row(TOPIC, key)
        reference_producer.produce(kafka_client.prefix + reference_topic, value=b"", key=key)
    reference_producer.flush()

    harness.start_process("relay")

    actual_partitions = {record.key: record.partition for record in harness.wait_and_read_topic(TOPIC)}
    expected_partitions = {record.key: record.partition for record in kafka_client.read_topic(reference_topic)}
    assert actual_partitions.keys() == set(keys)
    assert actual_partitions == expected_partitions


@pytest.mark.usefixtures("orders_topic")
def test_relay_publishes_row_that_commits_after_a_higher_id(harness, db, kafka_client):
    harness.start_process("relay")

    with db.connect() as uncommitted_connection:
        uncommitted_connection.execute("INSERT INTO outbox (topic, payload) VALUES (%s, 'lower id')", [TOPIC])
        db.insert_outbox_row(TOPIC, payload=b"higher id")
        records = kafka_client.read_topic(TOPIC, min_record_count=1)
        assert [record.value for record in records] == [b"higher id"]

    records = kafka_client.read_topic(TOPIC, min_record_count=2)
    assert {record.value for record in records} == {b"lower id", b"higher id"}


@pytest.mark.usefixtures("orders_topic")
@pytest.mark.parametrize("row_count", [100, 2 * MAX_BATCH_ROWS], ids=["one small batch", "two full batches"])
def test_relay_publishes_no_duplicate_after_sigterm_during_a_batch(harness, db, row_count):
    insert_numbered_rows(db, TOPIC, row_count)
    with block_outbox_deletes(db):
        relay = harness.start_process("relay")
        db.wait_until_blocked()
        relay.send_signal(signal.SIGTERM)
    assert relay.process.wait(timeout=30) == 0

    relay.start().wait_until_ready()

    records = harness.wait_and_read_topic(TOPIC)
    assert assert_ordered_and_get_unique_numbers(records) == set(range(row_count))
    assert len(records) == row_count


@pytest.mark.usefixtures("orders_topic")
def test_standby_relay_takes_over_when_active_relay_is_killed(harness, db):
    active_relay = harness.start_process("relay")
    standby_relay = harness.start_process("relay")
    active_relay.wait_until_ready()
    standby_relay.wait_until_ready()

    with block_outbox_deletes(db):
        # Either relay can take the lock, so one is suspended until the other holds it.
        standby_relay.send_signal(signal.SIGSTOP)
        row_count = insert_numbered_rows(db, TOPIC, 2 * MAX_BATCH_ROWS)
        db.wait_until_blocked()
        standby_relay.send_signal(signal.SIGCONT)
        assert standby_relay.get_metric(PUBLISHED_METRIC) == 0
        active_relay.stop(signal.SIGKILL)

    records = harness.wait_and_read_topic(TOPIC)
    assert assert_ordered_and_get_unique_numbers(records) == set(range(row_count))
    assert len(records) - row_count <= MAX_BATCH_ROWS  # Only the uncommitted batch is duplicated.
    wait_until("the standby to count every row", lambda: standby_relay.get_metric(PUBLISHED_METRIC) == row_count)
