"""The relay loses no row and preserves the order of each key through crashes and outages."""

import random
import signal
import subprocess
import time
from contextlib import closing

from relay.batch import MAX_BATCH_ROWS
from scripts.stack.child import wait_until
from scripts.stack.kafka import KafkaBroker
from tests.support.database import DatabaseHelper
from tests.support.harness import wait_for_log_entries
from tests.support.outbox import assert_ordered_and_get_unique_numbers, insert_numbered_rows
from tests.support.relay import block_outbox_deletes

TOPIC = "orders"


def assert_published_in_order(harness, topic, row_count):
    """Wait until the outbox is empty, and assert that `topic` has rows 0 to `row_count - 1`, in order per key."""
    records = harness.wait_and_read_topic(topic)
    assert assert_ordered_and_get_unique_numbers(records) == set(range(row_count))


def test_relays_lose_no_row_when_killed_at_random_times(harness, db, kafka_client):
    kill_count = 6
    rng = random.Random(1)
    kafka_client.create_topics(TOPIC)
    relays = [harness.start_process("relay") for _ in range(2)]

    row_count = 0
    for _ in range(kill_count):
        for relay in relays:
            relay.wait_until_ready()
        row_count = insert_numbered_rows(db, TOPIC, 2 * MAX_BATCH_ROWS, start=row_count)
        time.sleep(rng.uniform(0, 0.3))
        killed_relay = rng.choice(relays)
        killed_relay.stop(signal.SIGKILL)
        killed_relay.start()

    records = harness.wait_and_read_topic(TOPIC)
    assert assert_ordered_and_get_unique_numbers(records) == set(range(row_count))
    assert len(records) - row_count <= kill_count * MAX_BATCH_ROWS  # Each kill duplicates at most one batch.


def test_suspended_relay_loses_lock_and_preserves_order_on_resume(harness, db, kafka_client):
    # The trigger divides the relay's own idle timeout by 10. If the relay set none, it would stay disabled.
    db.execute("""
        CREATE FUNCTION shorten_idle_timeout() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM set_config(name, (setting::int / 10)::text, true)
            FROM pg_settings WHERE name = 'idle_in_transaction_session_timeout';
            RETURN NULL;
        END $$;
        CREATE TRIGGER shorten_idle_timeout BEFORE DELETE ON outbox EXECUTE FUNCTION shorten_idle_timeout()
    """)
    kafka_client.create_topics(TOPIC)
    row_count = insert_numbered_rows(db, TOPIC, 100)
    with block_outbox_deletes(db):
        suspended_relay = harness.start_process("relay")
        db.wait_until_blocked()
        suspended_relay.send_signal(signal.SIGSTOP)

    harness.start_process_and_wait("relay")
    row_count = insert_numbered_rows(db, TOPIC, 100, start=row_count)
    assert_published_in_order(harness, TOPIC, row_count)

    suspended_relay.send_signal(signal.SIGCONT)
    wait_for_log_entries(suspended_relay, "retrying")
    row_count = insert_numbered_rows(db, TOPIC, 100, start=row_count)
    assert_published_in_order(harness, TOPIC, row_count)
    suspended_relay.wait_until_ready()


def test_relay_preserves_order_when_broker_is_suspended_or_killed(harness_with_dedicated_kafka, db, kafka_broker):
    harness = harness_with_dedicated_kafka
    harness.kafka_client.create_topics(TOPIC)
    relay = harness.start_process_and_wait("relay")
    row_count = insert_numbered_rows(db, TOPIC, 1000)
    assert_published_in_order(harness, TOPIC, row_count)

    # The produce request stays in the broker's socket buffer, and is appended after the relay's request timed out.
    kafka_broker.send_signal(signal.SIGSTOP)
    row_count = insert_numbered_rows(db, TOPIC, 1000, start=row_count)
    wait_for_log_entries(relay, "retrying")
    row_count = insert_numbered_rows(db, TOPIC, 1000, start=row_count)
    assert db.count_rows("outbox WHERE NOT held") == 2000
    assert not relay.is_ready()
    kafka_broker.send_signal(signal.SIGCONT)
    assert_published_in_order(harness, TOPIC, row_count)

    # The broker is killed while the relay publishes a backlog of several batches.
    row_count = insert_numbered_rows(db, TOPIC, 6 * MAX_BATCH_ROWS, start=row_count)
    kafka_broker.stop(signal.SIGKILL)
    row_count = insert_numbered_rows(db, TOPIC, 1000, start=row_count)
    kafka_broker.start().wait_until_ready()
    assert_published_in_order(harness, TOPIC, row_count)


def test_leaderless_partition_blocks_no_other_topic(
    harness_with_dedicated_kafka, db, kafka_broker, world_readable_directory
):
    harness = harness_with_dedicated_kafka
    kafka_client = harness.kafka_client
    two_broker_topic = "payments"
    relay = harness.start_process("relay")

    with KafkaBroker(world_readable_directory / "second-kafka", controller_broker=kafka_broker) as second_broker:
        second_broker.wait_until_ready()
        kafka_client.create_topic_on_brokers(TOPIC, [1])
        kafka_client.create_topic_on_brokers(two_broker_topic, [1, 2])
        row_count = insert_numbered_rows(db, two_broker_topic, 100)
        assert {record.partition for record in harness.wait_and_read_topic(two_broker_topic)} == {0, 1}

        def has_logged_missing_leader():
            return any("no leader" in entry["error"] for entry in relay.get_log_entries("topic-blocked"))

        second_broker.stop()
        row_count = insert_numbered_rows(db, two_broker_topic, 100, start=row_count)
        wait_until("the relay to log the missing leader", has_logged_missing_leader)
        insert_numbered_rows(db, TOPIC, 100)
        assert len(kafka_client.read_topic(TOPIC, min_record_count=100)) == 100

        second_broker.start().wait_until_ready()
        assert_published_in_order(harness, two_broker_topic, row_count)


def test_backlog_of_missing_topic_blocks_no_other_topic(harness, db, kafka_client):
    missing_topic = "missing"
    kafka_client.create_topics(TOPIC)
    # The oldest rows fill many batches. tests/sql/test_plans.py checks that their number does not slow the queries.
    backlog_row_count = insert_numbered_rows(db, missing_topic, 10 * MAX_BATCH_ROWS)
    other_row_count = insert_numbered_rows(db, TOPIC, 1000)

    relay = harness.start_process_and_wait("relay")

    assert len(kafka_client.read_topic(TOPIC, min_record_count=other_row_count)) == other_row_count
    assert wait_for_log_entries(relay, "topic-blocked")[0]["error"] == "UnknownTopicOrPartitionError"
    assert missing_topic not in kafka_client.list_topics()

    kafka_client.create_topics(missing_topic)

    assert_published_in_order(harness, missing_topic, backlog_row_count)
    wait_until(
        "the metric to count every row",
        lambda: relay.get_metric("user_activity_outbox_published_total") == backlog_row_count + other_row_count,
    )


def test_relay_publishes_pending_rows_after_restore_into_new_cluster(harness, db, kafka_client, postgres_server):
    kafka_client.create_topics(TOPIC)
    row_count = insert_numbered_rows(db, TOPIC, 1000)
    dump = subprocess.check_output([postgres_server.bin_directory / "pg_dump", "--no-acl", db.url])
    restore_command = [postgres_server.bin_directory / "psql", "--quiet", "--set=ON_ERROR_STOP=1", postgres_server.url]
    subprocess.run(restore_command, input=dump, check=True)
    with closing(DatabaseHelper(postgres_server.url)) as restored_db:
        row_count = insert_numbered_rows(restored_db, TOPIC, 1000, start=row_count)

    harness.start_process_and_wait("relay", UA_DATABASE_URL=postgres_server.url)

    records = kafka_client.read_topic(TOPIC, min_record_count=row_count)
    assert assert_ordered_and_get_unique_numbers(records) == set(range(row_count))
