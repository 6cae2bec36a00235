"""Collects changes to locked sessions, and stores them with their events in a fixed number of statements."""

from typing import NamedTuple

from sqlalchemy import Uuid, case, column, func, select, update
from sqlalchemy.dialects.postgresql import insert

from sessions import events
from sessions.events import EventContext
from sessions.expressions import SESSION_COLUMNS
from sessions.models import (
    DeviceState,
    EndedView,
    LinkResult,
    Outcome,
    Session,
    SessionEndReason,
    SessionStatus,
    SkippedSignIn,
)
from sql.connection import Connection
from sql.outbox import OutboxMessage, insert_messages
from sql.statements import Statement, cast_to_text, define_json_rows, encode_json_rows, match_by_index
from sql.tables import property_object_views as views
from sql.tables import sessions, skipped_sign_ins

_changed = define_json_rows("changed", [*SESSION_COLUMNS, column("predecessor_id", Uuid)])
_status = case((_changed.c.ended_at.is_(None), SessionStatus.ACTIVE.value), else_=SessionStatus.INACTIVE.value)
_MUTABLE_COLUMN_NAMES = ("user_id", "linked_at", "last_sign_in_at", "link_message_id", "ended_at", "duration")

_UPDATE_SESSIONS = Statement(
    update(sessions)
    .where(match_by_index(sessions.c.id, _changed.c.id))
    .values({"status": _status} | {name: _changed.c[name] for name in _MUTABLE_COLUMN_NAMES})
)

_successors = select(
    *(_changed.c[session_column.name] for session_column in SESSION_COLUMNS),
    _status.label("status"),
    sessions.c.device_user_agent,
    sessions.c.device_ip_address,
).join_from(_changed, sessions, match_by_index(sessions.c.id, _changed.c.predecessor_id))
_INSERT_SUCCESSORS = Statement(insert(sessions).from_select(_successors.selected_columns.keys(), _successors))

_skipped = define_json_rows("skipped", skipped_sign_ins.c)
_insert_skipped = insert(skipped_sign_ins).from_select(_skipped.c.keys(), select(_skipped))
_UPSERT_SKIPPED_SIGN_INS = Statement(
    _insert_skipped.on_conflict_do_update(
        constraint=skipped_sign_ins.primary_key,
        set_={name: _insert_skipped.excluded[name] for name in ("signed_in_at", "message_id", "outcome", "was_latest")},
        where=_insert_skipped.excluded.signed_in_at > skipped_sign_ins.c.signed_in_at,
    )
)

_ended = define_json_rows("ended", [sessions.c.id, sessions.c.ended_at])
_END_VIEWS = Statement(
    update(views)
    .where(match_by_index(views.c.session_id, _ended.c.id), views.c.ended_at.is_(None))
    .values(
        status=SessionStatus.INACTIVE,
        ended_at=_ended.c.ended_at,
        duration=func.greatest(views.c.last_activity_at - views.c.created_at, "0"),
    )
    .returning(
        cast_to_text(views.c.session_id),
        cast_to_text(views.c.id),
        cast_to_text(views.c.property_object_id),
        views.c.created_at,
        views.c.duration,
    )
)


class _EndedSession(NamedTuple):
    session: Session
    context: EventContext


class SessionUnitOfWork:
    def __init__(self) -> None:
        self._changed_sessions: dict[str, Session] = {}
        self._sessions_with_views_to_end: dict[str, _EndedSession] = {}
        self._skipped_sign_ins: dict[tuple[str, str], SkippedSignIn] = {}
        self._session_events: list[OutboxMessage] = []

    def add_result(self, previous_state: DeviceState, result: LinkResult, context: EventContext) -> None:
        """Record the changes that the linking rule made to a device in `previous_state`."""
        if result.ended_session:
            self.end_session(result.ended_session, SessionEndReason.USER_SWITCHED, context)
        session = result.device.active_session
        if session and session is not previous_state.active_session:
            self._changed_sessions[session.id] = session
            if result.outcome is Outcome.LINKED:
                self._session_events.append(events.build_session_linked_event(session, context))
        if skipped := result.skipped_sign_in:
            key = (skipped.anonymous_id, skipped.user_id)
            if key not in self._skipped_sign_ins or skipped.signed_in_at > self._skipped_sign_ins[key].signed_in_at:
                self._skipped_sign_ins[key] = skipped

    def end_session(self, session: Session, reason: SessionEndReason, context: EventContext) -> None:
        """Record a session from `Session.mark_ended`, and end its open views."""
        self._changed_sessions[session.id] = session
        self.end_views(session, context)
        self._session_events.append(events.build_session_ended_event(session, reason, context))

    def end_views(self, session: Session, context: EventContext) -> None:
        """End the session's open views at `session.ended_at`."""
        self._sessions_with_views_to_end[session.id] = _EndedSession(session=session, context=context)

    def flush_changes(self, connection: Connection) -> int:
        """Execute the statements, and return the number of views that ended."""
        existing_sessions = [session for session in self._changed_sessions.values() if not session.predecessor_id]
        new_sessions = [session for session in self._changed_sessions.values() if session.predecessor_id]
        # The update is first, because a unique index allows only one Active session per device.
        if existing_sessions:
            _UPDATE_SESSIONS.execute(connection, changed=encode_json_rows(existing_sessions))
        if new_sessions:
            _INSERT_SUCCESSORS.execute(connection, changed=encode_json_rows(new_sessions))
        if self._skipped_sign_ins:
            # Two transactions that write the same rows in the same order cannot deadlock.
            rows = [self._skipped_sign_ins[key] for key in sorted(self._skipped_sign_ins)]
            _UPSERT_SKIPPED_SIGN_INS.execute(connection, skipped=encode_json_rows(rows))
        view_events = self._flush_view_endings(connection)
        insert_messages(connection, view_events + self._session_events)
        return len(view_events)

    def _flush_view_endings(self, connection: Connection) -> list[OutboxMessage]:
        if not self._sessions_with_views_to_end:
            return []
        endings = [
            {"id": session.id, "ended_at": session.ended_at} for session, _ in self._sessions_with_views_to_end.values()
        ]
        rows = _END_VIEWS.execute(connection, ended=encode_json_rows(endings)).fetchall()
        view_events = []
        for session_id, view_id, property_object_id, created_at, duration in rows:
            session, context = self._sessions_with_views_to_end[session_id]
            view = EndedView(
                id=view_id, property_object_id=property_object_id, created_at=created_at, duration=duration
            )
            view_events.append(events.build_view_ended_event(session, view, context))
        return view_events
