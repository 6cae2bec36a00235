"""Upgrading a populated database while the previous release reads and writes it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event
from sql.database import MIN_SCHEMA_REVISION
from sql.migrate import apply_migrations
from tests.support.batches import apply_sign_ins, get_link_response
from tests.support.constants import ANNA, BORIS
from tests.support.harness import run_cli

ROW_COUNT = 10_000
LOAD_INTERVAL_SECONDS = 0.01
RELEASED_TABLES = ["sessions", "property_object_views", "idempotency_keys", "outbox", "dead_letter_states"]

POPULATE_TABLES_SQL = f"""
INSERT INTO sessions (anonymous_id, user_id, linked_at, status, ended_at, duration)
SELECT gen_random_uuid(), gen_random_uuid(), now(), 'Inactive', now(), '0' FROM generate_series(1, {ROW_COUNT});
INSERT INTO sessions (anonymous_id) SELECT anonymous_id FROM sessions;
INSERT INTO property_object_views (session_id, property_object_id) SELECT id, id FROM sessions WHERE user_id IS NULL;
INSERT INTO idempotency_keys SELECT 'user-activity-sign-in:' || n FROM generate_series(1, {ROW_COUNT}) n;
-- Keys 0 to 9 each have one parked row, and held rows behind it.
INSERT INTO outbox (topic, key, payload, held, error)
SELECT 'topic', (n % 100)::text::bytea, n::text::bytea, n % 100 < 10, CASE WHEN n < 10 THEN 'rejected' END
FROM generate_series(0, {ROW_COUNT}) n;
-- A key that is too large for an index entry, and no key.
INSERT INTO outbox (topic, key, payload, held, error)
SELECT 'topic', key, '', true, 'rejected'
FROM unnest(ARRAY[(SELECT string_agg(uuid_send(id), '') FROM sessions), NULL]) key;
INSERT INTO dead_letter_states (id, state) VALUES ('0-1', 'applied'), ('0-2', 'dismissed')
"""
# Each transaction does the work of a tracker, a consumer and a relay, and adds one row to each table.
WRITE_SQL = """
WITH session AS (INSERT INTO sessions (anonymous_id) VALUES (gen_random_uuid()) RETURNING id)
INSERT INTO property_object_views (session_id, property_object_id) SELECT id, id FROM session;
INSERT INTO idempotency_keys VALUES (gen_random_uuid());
INSERT INTO outbox (topic, payload) VALUES ('published', ''), ('rejected', '');
DELETE FROM outbox WHERE NOT held AND topic = 'published';
UPDATE outbox SET held = true, error = 'rejected' WHERE NOT held AND topic = 'rejected';
INSERT INTO dead_letter_states (id, state) VALUES (gen_random_uuid(), 'applied')
"""
LOOKUP_SQL = "SELECT user_id FROM sessions WHERE anonymous_id = %s AND linked_at IS NOT NULL"


class BackgroundLoad:
    """Repeats one statement until `stop_event` is set. It fails if the statement waits long for a lock."""

    def __init__(self, db, executor, stop_event, statement, parameters=None):
        self.results = []
        self.future = executor.submit(self._repeat_statement, db, stop_event, statement, parameters)

    def wait_for_progress(self):
        expected_count = len(self.results) + 10
        wait_until("10 more statements", lambda: len(self.results) >= expected_count or self.future.done())

    def _repeat_statement(self, db, stop_event, statement, parameters):
        with db.connect(autocommit=True) as connection:
            connection.execute("SET lock_timeout = '2s'")
            while not stop_event.wait(LOAD_INTERVAL_SECONDS):
                cursor = connection.execute(statement, parameters)
                self.results.append(cursor.fetchall() if cursor.description else [])


@pytest.mark.parametrize("initial_revision", ["0001", "0002"])
def test_upgrade_under_load_keeps_every_row_and_fails_no_statement(empty_db, initial_revision):
    db = empty_db
    assert apply_migrations(db.url, target_revision=initial_revision) == initial_revision
    db.execute(POPULATE_TABLES_SQL)
    anonymous_id = db.insert_session(user_id=ANNA).anonymous_id
    for table in RELEASED_TABLES:
        db.execute(f"CREATE TEMPORARY TABLE initial_{table} AS TABLE {table}")

    stop_event = threading.Event()
    with ThreadPoolExecutor() as executor:
        reader = BackgroundLoad(db, executor, stop_event, LOOKUP_SQL, [anonymous_id])
        writer = BackgroundLoad(db, executor, stop_event, WRITE_SQL)
        try:
            # The migration waits for this open transaction. The load must continue in the meantime.
            with db.connect() as blocking_connection:
                blocking_connection.execute("INSERT INTO sessions (anonymous_id) VALUES (gen_random_uuid())")
                migration_future = executor.submit(run_cli, "migrate", UA_DATABASE_URL=db.url)
                db.wait_until_blocked()
                reader.wait_for_progress()
                writer.wait_for_progress()
                blocking_connection.rollback()
            migration = migration_future.result()
            writer.wait_for_progress()
        finally:
            stop_event.set()

    reader.future.result()
    writer.future.result()
    assert migration.returncode == 0, migration.stderr
    assert db.fetch_value("TABLE alembic_version") >= MIN_SCHEMA_REVISION
    assert db.count_rows("pg_index WHERE NOT indisvalid") == 0
    assert {tuple(rows) for rows in reader.results} == {((ANNA,),)}
    for table in RELEASED_TABLES:
        assert db.count_rows(f"(TABLE initial_{table} EXCEPT TABLE {table}) lost_rows") == 0
        assert db.count_rows(table) == db.count_rows(f"initial_{table}") + len(writer.results)

    # The new release continues from the previous one's rows.
    events = [build_sign_in_event(anonymous_id, BORIS, MessageId=message_id) for message_id in ("1", "new")]
    assert apply_sign_ins(db, *events) == ["skipped-duplicate", "user-switched"]
    assert get_link_response(db, anonymous_id)["DistinctUserCount"] == 2
