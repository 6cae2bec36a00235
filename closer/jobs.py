"""The closer's jobs. Each handles at most `BATCH_SIZE` rows and skips locked sessions, so it never waits."""

from typing import Any, NamedTuple

from sqlalchemy import Column, bindparam, func, select, true

from runtime.telemetry.tracing import generate_traceparent
from sessions.events import EventContext
from sessions.expressions import select_sessions
from sessions.guids import generate_id
from sessions.models import Session, SessionEndReason, SessionStatus
from sessions.unit_of_work import SessionUnitOfWork
from sql.connection import Connection
from sql.statements import Statement, build_batch_delete, cast_to_text, define_guid_rows, format_array, get_time_ago
from sql.tables import property_object_views as views
from sql.tables import sessions

BATCH_SIZE = 1000


def _build_lock_statement(timestamp_column: Column[Any]) -> Statement:
    """Lock the oldest Active sessions whose `timestamp_column` is more than the parameter `minutes` ago."""
    return Statement(
        select_sessions()
        .where(sessions.c.duration.is_(None), timestamp_column < get_time_ago("minute", "minutes"))
        .order_by(sessions.c.created_at)
        .limit(BATCH_SIZE)
        .with_for_update(skip_locked=True)
    )


# `last_activity_at` has no index, so this statement can read every Active session.
_LOCK_IDLE_SESSIONS = _build_lock_statement(sessions.c.last_activity_at)
_LOCK_OLD_SESSIONS = _build_lock_statement(sessions.c.created_at)
_SELECT_DATABASE_TIME = Statement(select(func.clock_timestamp()))

_SELECT_OPEN_VIEW_SESSIONS = Statement(
    select(cast_to_text(views.c.session_id))
    .where(views.c.duration.is_(None), views.c.session_id > bindparam("after_session_id"))
    .order_by(views.c.session_id)
    .limit(BATCH_SIZE)
)

_requested = define_guid_rows("session_id")
_ended_session = (
    select_sessions()
    .where(sessions.c.id == _requested.c.session_id, sessions.c.status == SessionStatus.INACTIVE)
    .with_for_update(skip_locked=True)
    .lateral()
)
_LOCK_ENDED_SESSIONS = Statement(select(_ended_session).select_from(_requested.join(_ended_session, true())))

_DELETE_EXPIRED_SESSIONS = Statement(
    build_batch_delete(sessions.c.ended_at, get_time_ago("month", "retention_months"), BATCH_SIZE)
)


class ViewScanResult(NamedTuple):
    ended_view_count: int
    next_cursor: str | None  # None when the scan has reached the last open view.


def end_idle_sessions(connection: Connection, idle_minutes: int) -> int:
    """Return the number of sessions that ended."""
    idle_sessions = _lock_sessions_and_set_end_time(connection, _LOCK_IDLE_SESSIONS, minutes=idle_minutes)
    return _end_sessions(connection, idle_sessions, SessionEndReason.INACTIVITY)


def end_old_sessions(connection: Connection, max_session_hours: int) -> int:
    """Return the number of sessions that ended."""
    old_sessions = _lock_sessions_and_set_end_time(connection, _LOCK_OLD_SESSIONS, minutes=max_session_hours * 60)
    return _end_sessions(connection, old_sessions, SessionEndReason.MAX_DURATION)


def end_orphaned_views(connection: Connection, after_session_id: str) -> ViewScanResult:
    """Scan one page of open views in order of session id, and end those whose session has already ended."""
    session_ids = _SELECT_OPEN_VIEW_SESSIONS.fetch_column(connection, after_session_id=after_session_id)
    ended_sessions = _lock_sessions_and_set_end_time(
        connection, _LOCK_ENDED_SESSIONS, session_ids=format_array(set(session_ids))
    )
    unit_of_work = SessionUnitOfWork()
    context = _create_event_context()
    for session in ended_sessions:
        unit_of_work.end_views(session, context)
    return ViewScanResult(
        ended_view_count=unit_of_work.flush_changes(connection),
        next_cursor=session_ids[-1] if len(session_ids) == BATCH_SIZE else None,
    )


def delete_expired_sessions(connection: Connection, retention_months: int) -> int:
    """Return the number of sessions that were deleted."""
    return _DELETE_EXPIRED_SESSIONS.execute(connection, retention_months=retention_months).rowcount


def _lock_sessions_and_set_end_time(
    connection: Connection, statement: Statement, **parameters: object
) -> list[Session]:
    rows = statement.execute(connection, **parameters).fetchall()
    database_time = _SELECT_DATABASE_TIME.fetch_value(connection)
    return [Session(*row).mark_ended(database_time) for row in rows]


def _end_sessions(connection: Connection, ended_sessions: list[Session], reason: SessionEndReason) -> int:
    unit_of_work = SessionUnitOfWork()
    context = _create_event_context()
    for session in ended_sessions:
        unit_of_work.end_session(session, reason, context)
    unit_of_work.flush_changes(connection)
    return len(ended_sessions)


def _create_event_context() -> EventContext:
    return EventContext(correlation_id=generate_id(), traceparent=generate_traceparent())
