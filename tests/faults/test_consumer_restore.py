"""The consumer rewinds when the database has lost commits, and in no other case."""

import signal
import subprocess

import pytest

from consumer.settings import SIGN_IN_TOPIC
from scripts.stack.identity import build_sign_in_event
from scripts.stack.programs import find_postgres_bin_directory
from tests.support.constants import ANNA
from tests.support.consumer import (
    LINKED_SESSIONS,
    REWINDS_METRIC,
    SHORT_SESSION_TIMEOUT,
    build_guest_sign_ins,
    get_logged_message_ids,
    get_message_ids,
    get_stored_offsets,
    wait_until_assigned,
    wait_until_caught_up,
    wait_until_linked,
)
from tests.support.database import lock_session
from tests.support.harness import wait_for_log_entries, wait_for_outcomes
from tests.support.pgbouncer import PgBouncer

PARTITION_COUNT = 2
REWIND_TIMEOUT_SECONDS = 30


@pytest.fixture(autouse=True)
def sign_in_topic(kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=PARTITION_COUNT)


def create_backup(db):
    return subprocess.check_output([find_postgres_bin_directory() / "pg_dump", "--format=custom", db.url])


def restore_backup(db, backup):
    """Replace every table. Connections stay open, as they appear to behind a pooler."""
    command = [find_postgres_bin_directory() / "pg_restore", "--clean", "--single-transaction", f"--dbname={db.url}"]
    subprocess.run(command, input=backup, check=True)


def assert_restore_is_repaired(harness, *, is_stopped=False, **settings):
    """Restore a backup that has the first of three sign-ins. No record is produced afterwards."""
    db, kafka_client = harness.db, harness.kafka_client
    retained_event, *lost_events = build_guest_sign_ins(db, 3)
    consumer = harness.start_process_and_wait("consumer", **settings)
    kafka_client.produce_messages(retained_event, partition=0)
    kafka_client.wait_until_committed(1)
    wait_until_caught_up(db)
    backup = create_backup(db)
    kafka_client.produce_messages(*lost_events, partition=0)
    kafka_client.wait_until_committed(3)

    if is_stopped:
        consumer.stop()
    restore_backup(db, backup)
    if is_stopped:
        consumer.start()

    (rewind,) = wait_for_log_entries(consumer, "offsets-rewound", timeout_seconds=REWIND_TIMEOUT_SECONDS)
    assert (rewind["partition"], rewind["offset"]) == (0, 1)
    wait_until_caught_up(db)
    assert db.count_rows(LINKED_SESSIONS) == 3
    assert db.count_rows("outbox") == 3
    assert wait_for_outcomes(consumer, retained_event) == ["linked"]
    assert consumer.get_metric(REWINDS_METRIC) == 1


@pytest.mark.parametrize("is_stopped", [False, True], ids=["running", "stopped"])
def test_consumer_applies_lost_sign_ins_after_backup_is_restored(harness, is_stopped):
    assert_restore_is_repaired(harness, is_stopped=is_stopped)


@pytest.mark.tools
def test_consumer_applies_lost_sign_ins_after_restore_behind_pgbouncer(harness, db, world_readable_directory):
    with PgBouncer(world_readable_directory / "pgbouncer", db.url) as pgbouncer:
        assert_restore_is_repaired(harness, UA_DATABASE_URL=pgbouncer.wait_until_ready().url)


def test_consumer_detects_lost_commit_while_deferred_message_holds_offset_back(harness, db, kafka_client):
    locked_session = db.insert_session()
    deferred_event = build_sign_in_event(locked_session.anonymous_id, ANNA)
    (lost_event,) = build_guest_sign_ins(db, 1)
    consumer = harness.start_process_and_wait("consumer")
    wait_until_caught_up(db)

    with db.connect() as lock_connection:
        lock_session(lock_connection, locked_session)
        earlier_version = db.fetch_value("SELECT updated_at FROM consumer_offsets WHERE partition = 0")
        kafka_client.produce_messages(deferred_event, lost_event, partition=0)
        wait_for_outcomes(consumer, lost_event)
        assert get_stored_offsets(db)[0] == 0
        # A restore would wait for the lock, so this transaction reverts the commit.
        db.execute(f"""
            UPDATE consumer_offsets SET updated_at = '{earlier_version}' WHERE partition = 0;
            UPDATE sessions SET user_id = NULL, linked_at = NULL, last_sign_in_at = NULL, link_message_id = NULL
            WHERE user_id IS NOT NULL;
            DELETE FROM idempotency_keys;
            DELETE FROM outbox
        """)
        assert wait_for_outcomes(consumer, lost_event, 2) == ["linked", "linked"]

    assert wait_for_outcomes(consumer, deferred_event) == ["linked"]
    assert consumer.get_metric(REWINDS_METRIC) == 1


def test_consumer_trusts_group_offset_when_no_row_is_stored(harness, db, kafka_client):
    *earlier_events, new_event = build_guest_sign_ins(db, 3)
    kafka_client.produce_messages(*earlier_events, new_event, partition=0)
    kafka_client.move_group({0: len(earlier_events)})

    consumer = harness.start_process("consumer")

    wait_until_caught_up(db)
    assert get_logged_message_ids(consumer, "consumed") == [new_event["MessageId"]]
    assert consumer.get_log_entries("offsets-rewound") == []


def test_consumer_reads_records_again_when_group_is_moved_backward(harness, db, kafka_client):
    events = build_guest_sign_ins(db, 3)
    kafka_client.produce_messages(*events, partition=0)
    consumer = harness.start_process("consumer")
    kafka_client.wait_until_committed(len(events))
    consumer.stop()

    kafka_client.move_group({0: 1})
    consumer.start()

    wait_until_caught_up(db)
    kafka_client.wait_until_committed(len(events))
    assert get_logged_message_ids(consumer, "skipped-duplicate") == get_message_ids(events[1:])
    assert consumer.get_log_entries("offsets-rewound") == []


@pytest.mark.parametrize("is_row_deleted", [True, False], ids=["row deleted", "row kept"])
def test_group_moved_forward_skips_records_only_if_row_is_deleted(harness, db, kafka_client, is_row_deleted):
    consumer = harness.start_process("consumer")
    wait_until_caught_up(db)
    consumer.stop()
    events = build_guest_sign_ins(db, 3)
    kafka_client.produce_messages(*events, partition=0)

    kafka_client.move_group({0: 2})
    if is_row_deleted:
        db.execute("DELETE FROM consumer_offsets WHERE partition = 0")
    consumer.start()

    wait_until_caught_up(db)
    assert get_logged_message_ids(consumer, "consumed") == get_message_ids(events[2:] if is_row_deleted else events)
    assert consumer.get_metric(REWINDS_METRIC) == (0 if is_row_deleted else 1)


def test_suspended_consumer_reports_no_rewind_after_another_took_its_partition(harness, db, kafka_client):
    consumers = [harness.start_process("consumer", **SHORT_SESSION_TIMEOUT) for _ in range(PARTITION_COUNT)]
    suspended_consumer, other_consumer = consumers

    def apply_sign_ins_on_every_partition():
        for partition in range(PARTITION_COUNT):
            kafka_client.produce_messages(*build_guest_sign_ins(db, 2), partition=partition)
        wait_until_linked(db, db.count_rows("sessions"))

    for consumer in consumers:
        wait_until_assigned(consumer, 1)
    apply_sign_ins_on_every_partition()
    suspended_consumer.send_signal(signal.SIGSTOP)
    apply_sign_ins_on_every_partition()
    suspended_consumer.send_signal(signal.SIGCONT)
    wait_until_assigned(other_consumer, 1)
    apply_sign_ins_on_every_partition()

    wait_until_caught_up(db)
    assert db.count_rows("outbox") == db.count_rows("sessions")
    for consumer in consumers:
        assert consumer.get_log_entries("offsets-rewound", "offset-out-of-range") == []
