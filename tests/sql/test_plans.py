"""Every statement reads only the rows that it needs, even if the statistics were collected on empty tables."""

from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from api.tracker.operations import TrackerOperations
from closer.jobs import BATCH_SIZE, delete_expired_sessions, end_idle_sessions, end_old_sessions, end_orphaned_views
from consumer.idempotency import find_processed_ids
from consumer.lag import LagMonitor
from consumer.offsets import OffsetTracker
from consumer.recovery import find_start_points
from consumer.retention import create_purge_jobs
from consumer.settings import ConsumerSettings
from consumer.watermarks import WatermarkHistory
from relay.held_rows import release_unblocked_rows
from relay.parked_rows import delete_parked_rows, list_parked_rows
from relay.queries import IdRange, delete_rows, find_pending_topics, hold_rows, park_rows, read_oldest_rows
from scripts.stack.identity import build_sign_in_event, generate_uuid
from sessions.erasure import erase_user, revoke_user
from sessions.guids import NIL_GUID
from sessions.history import export_user, list_device_sessions, list_device_skipped_sign_ins, list_user_devices
from sessions.queries import get_device_links
from tests.support.batches import apply_events
from tests.support.database import DATA_TABLES, get_past_time
from tests.support.transactions import call_tracker

TABLE_ROW_COUNT = 20_000
SELECTED_ROW_COUNT = 50
# Both limits apply to one table or index, and any full scan exceeds one of them. A scan with a condition on a
# non-leading index column returns few tuples, so only its buffers reveal it.
MAX_TUPLES_PER_ROW = 20
MAX_BUFFERS_PER_ROW = 40
PARTITION_COUNT = 6
TOPIC = "topic"

POPULATE_TABLES_SQL = f"""
INSERT INTO sessions (anonymous_id, user_id, linked_at)
SELECT gen_random_uuid(), gen_random_uuid(), now() - interval '1 h' FROM generate_series(1, {TABLE_ROW_COUNT});
INSERT INTO property_object_views (session_id, property_object_id) SELECT id, id FROM sessions;
INSERT INTO skipped_sign_ins (anonymous_id, user_id, signed_in_at, outcome)
SELECT anonymous_id, id, now() - interval '2 h', 'skipped-stale' FROM sessions;
INSERT INTO sign_outs SELECT user_id, anonymous_id, now() - interval '2 h' FROM sessions WHERE user_id IS NOT NULL;
INSERT INTO erased_users SELECT sha256(uuid_send(user_id)), now() - interval '2 h'
FROM sessions WHERE user_id IS NOT NULL;
INSERT INTO idempotency_keys SELECT id FROM sessions;
INSERT INTO outbox (topic, key, payload, held, error) VALUES ('{TOPIC}', 'blocked', '', true, 'rejected');
INSERT INTO outbox (topic, key, payload, held) SELECT '{TOPIC}', 'blocked', '', true FROM sessions;
INSERT INTO outbox (topic, key, payload) SELECT '{TOPIC}', uuid_send(id), '' FROM sessions
"""
SELECT_READ_COUNTS_SQL = """
SELECT relname, pg_stat_get_xact_tuples_returned(oid), pg_stat_get_xact_blocks_fetched(oid)
FROM pg_class WHERE relnamespace = 'user_activity'::regnamespace
"""


class ReadCount(NamedTuple):
    tuples: int
    buffers: int


def populate_tables(db):
    """Populate the tables without updating their statistics, and return some of the sessions."""
    # This disables foreign key checks on the connection that populates the tables, where they take quadratic time.
    db.execute("SET session_replication_role = replica")
    for table in DATA_TABLES:
        db.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = off, vacuum_truncate = off)")
    db.execute(POPULATE_TABLES_SQL)
    return db.execute("SELECT * FROM sessions LIMIT %s", SELECTED_ROW_COUNT)


def count_reads(db, operation):
    """Return what `operation(connection)` reads from each table and index. Its changes are rolled back."""
    with db.database.begin_transaction(commit=False) as connection:
        counts_before = {name: counts for name, *counts in connection.execute(SELECT_READ_COUNTS_SQL)}
        operation(connection)
        return {
            name: ReadCount(tuples=tuples - counts_before[name][0], buffers=buffers - counts_before[name][1])
            for name, tuples, buffers in connection.execute(SELECT_READ_COUNTS_SQL)
        }


def read_outbox_rows(connection):
    page = read_oldest_rows(connection, [IdRange(TOPIC)], max_rows_per_range=SELECTED_ROW_COUNT, max_bytes=1 << 20)
    return page[TOPIC]


def run_relay_statements(connection):
    assert find_pending_topics(connection).keys() == {TOPIC}
    parked_row, held_row, *published_rows = read_outbox_rows(connection)
    park_rows(connection, {TOPIC: [parked_row]}, "rejected")
    hold_rows(connection, {TOPIC: [held_row]})
    delete_rows(connection, {TOPIC: published_rows})
    assert len(read_outbox_rows(connection)) == SELECTED_ROW_COUNT
    assert release_unblocked_rows(connection) == 1
    assert len(list_parked_rows(connection)) == 3


def run_offset_statements(connection):
    """`consumer_offsets` has one row per partition, so these statements may read all of it."""
    partitions = range(PARTITION_COUNT)
    topic = SimpleNamespace(id=generate_uuid(), leaders=partitions)
    start_points = find_start_points(connection, topic, partitions, committed={}, previous_tracker=None)
    stored_offsets = {partition: start_point.stored for partition, start_point in start_points.items()}
    OffsetTracker(stored_offsets, {}, WatermarkHistory()).write_offsets(connection, partitions, [])
    LagMonitor().refresh_lag(connection)


def run_closer_statements(connection):
    assert end_old_sessions(connection, max_session_hours=24) == 1
    assert delete_expired_sessions(connection, retention_months=12) == 1


def run_purge_statements(connection):
    for job in create_purge_jobs(ConsumerSettings(database_url="postgresql://")):
        assert job.delete_batch(connection) == 1


def insert_expired_rows(db):
    expiry_time = get_past_time(days=400)
    db.insert_view(db.insert_session(created_at=get_past_time(hours=25)))
    db.insert_view(db.insert_session(ended=True, ended_at=expiry_time))
    db.insert_row("idempotency_keys", key="expired", created_at=expiry_time)
    db.insert_skipped_sign_in(generate_uuid(), generate_uuid(), signed_in_at=expiry_time)
    db.insert_sign_out(generate_uuid(), generate_uuid(), expiry_time)


def build_tracker_operations(session, guest_session):
    def bind_operation(operation, **options):
        return partial(call_tracker, operation=operation, **options)

    guest = {"anonymous_id": guest_session.anonymous_id}
    user = {"anonymous_id": session.anonymous_id, "user_id": session.user_id, "signed_in_at": session.linked_at}
    other_user = user | {"user_id": generate_uuid(), "signed_in_at": get_past_time()}
    view = {"view_id": generate_uuid(), "property_object_id": generate_uuid()}
    return {
        "session start": bind_operation(TrackerOperations.start_session, anonymous_id=generate_uuid()),
        "fast guest start": bind_operation(TrackerOperations.start_session, **guest),
        "fast user start": bind_operation(TrackerOperations.start_session, **user),
        "fast guest view": bind_operation(TrackerOperations.track_view, **guest, **view),
        "fast user view": bind_operation(TrackerOperations.track_view, **user, **view),
        "view with link": bind_operation(TrackerOperations.track_view, **other_user | guest, **view),
        "fast guest heartbeat": bind_operation(TrackerOperations.record_heartbeat, **guest, view_id=generate_uuid()),
        "fast user heartbeat": bind_operation(TrackerOperations.record_heartbeat, **user, view_id=generate_uuid()),
        "user switch": bind_operation(TrackerOperations.link_session, **other_user),
        "sign-out": bind_operation(TrackerOperations.sign_out, **user),
    }


def build_operator_operations(session):
    return {
        "explain sessions": partial(list_device_sessions, anonymous_id=session.anonymous_id),
        "explain skipped sign-ins": partial(list_device_skipped_sign_ins, anonymous_id=session.anonymous_id),
        "explain user": partial(list_user_devices, user_id=session.user_id),
        "export": partial(export_user, user_id=session.user_id),
        "revoke": partial(revoke_user, user_id=session.user_id),
        "erase with session": partial(erase_user, user_id=session.user_id),
        "erase with skipped sign-in": partial(erase_user, user_id=session.id),
        "erase of unknown user": partial(erase_user, user_id=generate_uuid()),
        "export of unknown user": partial(export_user, user_id=generate_uuid()),
        "dead letter keys": partial(find_processed_ids, message_ids=[session.id]),
    }


def build_operations(db, selected_sessions):
    """Return named operations, grouped by the number of rows that each one handles."""
    insert_expired_rows(db)
    # Discarding a row reads every held row of its topic.
    parked_row = db.insert_row("outbox", topic="other", payload=b"", held=True, error="rejected")
    anonymous_ids = [session.anonymous_id for session in selected_sessions]
    events = [build_sign_in_event(anonymous_id, generate_uuid()) for anonymous_id in anonymous_ids]
    skipped_events = [build_sign_in_event(generate_uuid(), session.user_id) for session in selected_sessions]
    return {
        1: {
            "purge": run_purge_statements,
            "held rows": release_unblocked_rows,
            "discard": partial(delete_parked_rows, ids=[parked_row.id]),
            **build_tracker_operations(selected_sessions[0], db.insert_session()),
            **build_operator_operations(selected_sessions[1]),
        },
        2: {"closer": run_closer_statements},
        PARTITION_COUNT: {"offsets": run_offset_statements},
        SELECTED_ROW_COUNT: {
            "consumer": lambda connection: apply_events(connection, *events, skip_locked=True),
            "consumer with lock waits": lambda connection: apply_events(connection, *events),
            "consumer without sessions": lambda connection: apply_events(connection, *skipped_events),
            "api": partial(get_device_links, anonymous_ids=anonymous_ids),
            "relay": run_relay_statements,
        },
        # It reads a whole page of views and their sessions, once each.
        BATCH_SIZE // 5: {"orphaned views": partial(end_orphaned_views, after_session_id=NIL_GUID)},
    }


def find_excessive_reads(db, operations_by_row_count):
    """Return the counts that exceed a limit, by operation name and relation name."""
    excessive_reads = {}
    for row_count, operations in operations_by_row_count.items():
        for name, operation in operations.items():
            counts = count_reads(db, operation)
            assert any(count.buffers for count in counts.values()), f"the server counted no reads for {name}"
            for relation_name, count in counts.items():
                if count.tuples > MAX_TUPLES_PER_ROW * row_count or count.buffers > MAX_BUFFERS_PER_ROW * row_count:
                    excessive_reads[name, relation_name] = count
    return excessive_reads


@pytest.mark.parametrize("is_analyzed_when_new", [False, True])
def test_statements_avoid_full_scans_without_statistics(db, is_analyzed_when_new):
    if is_analyzed_when_new:
        db.execute("VACUUM ANALYZE")
    operations = build_operations(db, populate_tables(db))
    assert find_excessive_reads(db, operations) == {}


def test_prepared_statements_avoid_full_scans_when_planned_on_empty_tables(db):
    db.execute("VACUUM ANALYZE")
    for table in DATA_TABLES:
        db.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
    session = db.insert_session(user_id=generate_uuid())
    operations = build_tracker_operations(session, db.insert_session())
    operations = {name: operation for name, operation in operations.items() if name.startswith("fast")}
    operations["api"] = partial(get_device_links, anonymous_ids=[session.anonymous_id])
    operations["relay"] = find_pending_topics
    assert find_excessive_reads(db, {1: operations}) == {}

    db.execute("SET session_replication_role = replica")
    db.execute(POPULATE_TABLES_SQL)

    assert find_excessive_reads(db, {1: operations}) == {}


def test_statements_avoid_full_scans_with_statistics_of_emptied_and_refilled_tables(db):
    populate_tables(db)
    db.delete_all_rows()
    db.execute("VACUUM ANALYZE")
    operations = build_operations(db, populate_tables(db))

    # All indexes now have the same estimated cost, so a lookup of a session by id can scan `ix_sessions_link`, whose
    # last column is `id`. No statement can prevent that in a foreign key check. It ends with the next ANALYZE.
    for (name, relation_name), count in find_excessive_reads(db, operations).items():
        assert relation_name == "ix_sessions_link", name
        assert count.tuples < TABLE_ROW_COUNT, name

    db.execute(f"ANALYZE {', '.join(DATA_TABLES)}")
    assert find_excessive_reads(db, operations) == {}


def test_poll_of_backlog_skips_index_entries_of_published_rows(db):
    populate_tables(db)
    db.execute("DELETE FROM outbox WHERE NOT held AND id < (SELECT max(id) FROM outbox)")

    assert find_excessive_reads(db, {1: {"relay": find_pending_topics}}) == {}


def test_search_for_idle_sessions_reads_no_ended_session(db):
    populate_tables(db)
    db.execute("UPDATE sessions SET status = 'Inactive', ended_at = now(), duration = '0'")
    db.execute("VACUUM sessions")
    db.insert_view(db.insert_session(last_activity_at=get_past_time(hours=1)))

    assert find_excessive_reads(db, {1: {"closer": partial(end_idle_sessions, idle_minutes=30)}}) == {}


def test_heartbeat_is_hot_update_of_session_and_view(db):
    session = db.insert_session()
    view = db.insert_view(session)

    with db.database.begin_transaction() as connection:
        call_tracker(connection, TrackerOperations.record_heartbeat, session.anonymous_id, view_id=view.id)
        rows = connection.execute("SELECT relname, n_tup_hot_upd FROM pg_stat_xact_user_tables WHERE n_tup_upd > 0")
        assert dict(rows.fetchall()) == {"sessions": 1, "property_object_views": 1}
