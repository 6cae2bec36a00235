"""Invariants 5 to 7 of docs/linking.md, with a second connection that holds real row locks."""

from consumer.transaction import apply_batch
from scripts.stack.identity import build_sign_in_event, generate_uuid
from sessions.models import StaleGuard
from tests.support.batches import apply_events, read_outbox_events
from tests.support.constants import ANNA, BORIS, VERA
from tests.support.database import get_past_time, lock_session
from tests.support.transactions import start_blocked_transaction


def start_blocked_sign_in(db, anonymous_id, user_id):
    return start_blocked_transaction(db, apply_events, build_sign_in_event(anonymous_id, user_id))


def switch_user(connection, anonymous_id, user_id):
    connection.execute(
        "UPDATE sessions SET status = 'Inactive', ended_at = now(), duration = '0' WHERE ended_at IS NULL"
    )
    connection.execute(
        "INSERT INTO sessions (anonymous_id, user_id, linked_at, last_sign_in_at) VALUES (%s, %s, now(), %s)",
        [anonymous_id, user_id, get_past_time(minutes=1)],
    )


def test_user_switch_ends_concurrently_inserted_view(db):
    session = db.insert_session(user_id=ANNA)
    with db.connect() as other_connection:
        view = other_connection.execute(
            "INSERT INTO property_object_views (session_id, property_object_id) VALUES (%s, %s) RETURNING id",
            [session.id, generate_uuid()],
        ).fetchone()
        future = start_blocked_sign_in(db, session.anonymous_id, BORIS)
    future.result()
    assert db.fetch_value("SELECT status FROM property_object_views") == "Inactive"
    assert read_outbox_events(db)[0]["ViewId"] == view.id


def test_lock_wait_across_two_switches_finds_active_session(db):
    anonymous_id = db.insert_session(user_id=ANNA).anonymous_id
    with db.connect() as other_connection:
        switch_user(other_connection, anonymous_id, BORIS)
        future = start_blocked_sign_in(db, anonymous_id, VERA)
        # The commit and the next lock share a round trip, so the sign-in's retry almost always blocks again.
        other_connection.execute("COMMIT AND CHAIN; SELECT FROM sessions WHERE status = 'Active' FOR UPDATE")
        active_session = other_connection.execute("SELECT user_id FROM sessions WHERE status = 'Active'").fetchone()
        if active_session is not None and active_session.user_id == BORIS:
            db.wait_until_blocked()
            switch_user(other_connection, anonymous_id, ANNA)
    future.result()
    assert db.fetch_value("SELECT user_id FROM sessions WHERE status = 'Active'") == VERA


def test_owner_and_database_time_are_read_after_lock_is_acquired(db):
    session = db.insert_session()
    with db.connect() as other_connection:
        lock_session(other_connection, session)
        future = start_blocked_sign_in(db, session.anonymous_id, BORIS)
        other_connection.execute("UPDATE sessions SET user_id = %s, linked_at = %s", [ANNA, get_past_time(minutes=1)])
        time_before_release = db.fetch_value("SELECT now()")
    future.result()
    ended_session, successor = db.get_sessions(session.anonymous_id)
    assert ended_session.user_id == ANNA
    assert successor.user_id == BORIS
    assert successor.linked_at > time_before_release


def test_locked_session_does_not_block_rest_of_batch(db):
    unlocked_ids = db.insert_guest_sessions(40)
    locked_session = db.insert_session()
    anonymous_ids = [*unlocked_ids[:20], locked_session.anonymous_id, *unlocked_ids[20:]]
    events = [build_sign_in_event(anonymous_id, ANNA) for anonymous_id in anonymous_ids]
    with db.connect() as other_connection:
        lock_session(other_connection, locked_session)
        with db.database.begin_transaction() as connection:
            result = apply_events(connection, *events, skip_locked=True)
        linked_sessions = db.execute("SELECT id FROM sessions WHERE user_id = %s FOR UPDATE NOWAIT", ANNA)
        assert len(linked_sessions) == len(unlocked_ids)
        assert [message.anonymous_id for message in result.locked_messages] == [locked_session.anonymous_id]
        assert db.count_rows("skipped_sign_ins") == 0

    with db.database.begin_transaction() as connection:
        result = apply_batch(connection, result.locked_messages, StaleGuard.SIGN_IN_TIME, skip_locked=True)
    assert result.outcomes == ["linked"]
    assert len(read_outbox_events(db)) == len(anonymous_ids)


def test_sign_in_is_stored_as_skipped_when_session_ends_during_lock_wait(db):
    session = db.insert_session(user_id=ANNA)
    with db.connect() as other_connection:
        other_connection.execute("UPDATE sessions SET status = 'Inactive', ended_at = now(), duration = '0'")
        future = start_blocked_sign_in(db, session.anonymous_id, BORIS)
    assert future.result().outcomes == ["skipped-no-active-session"]
    assert db.fetch_value("SELECT user_id FROM skipped_sign_ins") == BORIS
