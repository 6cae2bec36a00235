"""The closer process: ending idle sessions, old sessions and orphaned views, and deleting expired sessions."""

from collections import Counter

import pytest

from closer.jobs import BATCH_SIZE
from closer.main import Closer
from closer.settings import CloserSettings
from scripts.stack.child import wait_until
from sessions.events import EventType
from tests.support.batches import read_outbox_events
from tests.support.constants import ANNA, BORIS
from tests.support.database import get_past_time, lock_session
from tests.support.harness import wait_for_log_entries

MAX_GUID = "ffffffff-ffff-4fff-8fff-ffffffffffff"


def insert_view_for_every_session(db):
    db.execute("INSERT INTO property_object_views (session_id, property_object_id) SELECT id, id FROM sessions")


def test_closer_ends_idle_sessions_and_orphaned_views_and_deletes_expired_sessions(harness, db):
    idle_session = db.insert_session(user_id=ANNA, last_activity_at=get_past_time(minutes=31))
    recent_session = db.insert_session(user_id=BORIS, last_activity_at=get_past_time(minutes=29))
    ended_session = db.insert_session(ended=True, ended_at=get_past_time(days=360))
    expired_session = db.insert_session(ended=True, ended_at=get_past_time(days=370))
    idle_view = db.insert_view(idle_session)
    recent_view = db.insert_view(recent_session)
    orphaned_view = db.insert_view(ended_session)
    db.insert_view(
        expired_session, status="Inactive", ended_at=expired_session.ended_at, duration=expired_session.duration
    )
    closer = harness.start_process_and_wait("closer")
    wait_for_log_entries(closer, "sessions-deleted")

    (closed_session,) = db.get_sessions(idle_session.anonymous_id)
    assert closed_session.status == "Inactive"
    assert closed_session.duration == idle_session.last_activity_at - idle_session.created_at
    assert db.get_sessions(recent_session.anonymous_id) == [recent_session]
    assert db.get_sessions(ended_session.anonymous_id) == [ended_session]
    assert db.get_sessions(expired_session.anonymous_id) == []

    statuses_by_view_id = dict(db.execute("SELECT id, status FROM property_object_views"))
    assert statuses_by_view_id == {idle_view.id: "Inactive", recent_view.id: "Active", orphaned_view.id: "Inactive"}

    events = read_outbox_events(db)
    assert [event["EventType"] for event in events] == [
        EventType.VIEW_ENDED,
        EventType.SESSION_ENDED,
        EventType.VIEW_ENDED,
    ]
    assert [event["AggregateId"] for event in events] == [idle_view.id, idle_session.id, orphaned_view.id]
    assert [event["UserId"] for event in events] == [ANNA, ANNA, None]
    assert [event.get("Reason") for event in events] == [None, "Inactivity", None]

    assert closer.get_metric("user_activity_closer_sessions_ended_total") == 1
    assert closer.get_metric("user_activity_closer_stray_views_ended_total") == 1
    assert closer.get_metric("user_activity_closer_sessions_deleted_total") == 1


def test_concurrent_closers_emit_each_event_once_and_skip_locked_session(harness, db):
    session_count = BATCH_SIZE * 5 + 1
    db.insert_guest_sessions(session_count)
    db.execute("UPDATE sessions SET last_activity_at = now() - interval '6 min'")
    insert_view_for_every_session(db)
    locked_session = db.insert_session(last_activity_at=get_past_time(days=1))
    with db.connect() as lock_connection:
        lock_session(lock_connection, locked_session)
        for _ in range(3):
            harness.start_process("closer", UA_IDLE_MINUTES="5")
        wait_until("the unlocked sessions to end", lambda: db.count_rows("sessions WHERE status = 'Active'") == 1)
        assert db.get_sessions(locked_session.anonymous_id) == [locked_session]
        events = read_outbox_events(db)
    assert Counter(event["EventType"] for event in events) == {
        EventType.SESSION_ENDED: session_count,
        EventType.VIEW_ENDED: session_count,
    }
    assert len({event["AggregateId"] for event in events}) == len(events)


def test_closer_finds_orphaned_view_after_several_batches_of_active_views(harness, db):
    db.insert_guest_sessions(BATCH_SIZE * 2)
    insert_view_for_every_session(db)
    orphaned_view = db.insert_view(db.insert_session(ended=True, id=MAX_GUID))  # Views are scanned by session id.
    closer = harness.start_process_and_wait("closer")
    wait_for_log_entries(closer, "stray-views-ended")
    assert [event["ViewId"] for event in read_outbox_events(db)] == [orphaned_view.id]


@pytest.mark.parametrize(("settings", "max_hours"), [({}, 24), ({"UA_MAX_SESSION_HOURS": "2"}, 2)])
def test_closer_ends_session_at_maximum_duration_despite_recent_activity(harness, db, settings, max_hours):
    expired_start_time = get_past_time(hours=max_hours, minutes=1)
    old_session = db.insert_session(user_id=ANNA, created_at=expired_start_time)
    old_view = db.insert_view(old_session)
    idle_session = db.insert_session(created_at=expired_start_time, last_activity_at=get_past_time(minutes=31))
    recent_session = db.insert_session(created_at=get_past_time(hours=max_hours, minutes=-5))
    closer = harness.start_process_and_wait("closer", **settings)
    wait_for_log_entries(closer, "sessions-ended", count=2)

    (ended_session,) = db.get_sessions(old_session.anonymous_id)
    assert ended_session.duration == old_session.last_activity_at - old_session.created_at
    assert db.get_sessions(recent_session.anonymous_id) == [recent_session]
    assert [(event["AggregateId"], event.get("Reason")) for event in read_outbox_events(db)] == [
        (idle_session.id, "Inactivity"),
        (old_view.id, None),
        (old_session.id, "MaxDuration"),
    ]
    assert closer.get_metric("user_activity_closer_sessions_ended_total") == 2


def test_closer_ends_several_batches_of_old_sessions_in_one_sweep(db):
    db.insert_guest_sessions(BATCH_SIZE + 1)
    db.execute("UPDATE sessions SET created_at = now() - interval '30 days'")
    closer = Closer(CloserSettings(database_url=db.url), db.database)
    assert closer.run_once() == 0
    closer.run_once()
    assert db.count_rows("sessions WHERE status = 'Active'") == 0
