"""Reads what is stored about one device or one user, for `explain`, `export` and `erase`."""

from collections import defaultdict
from typing import Any

from sqlalchemy import bindparam, func, select, tuple_, union_all

from sessions.expressions import LAST_SIGN_IN_AT
from sql.connection import Connection
from sql.statements import Statement, cast_to_text, equals_any
from sql.tables import property_object_views as views
from sql.tables import sessions, sign_outs
from sql.tables import skipped_sign_ins as skipped

type Row = dict[str, Any]

_user_id = bindparam("user_id", type_=sessions.c.user_id.type)
# Ordering by a row value keeps the planner from scanning the index on the time column.
_skipped_sign_ins = select(*skipped.c["anonymous_id", "user_id", "signed_in_at", "outcome", "message_id"]).order_by(
    tuple_(skipped.c.signed_in_at, skipped.c.anonymous_id, skipped.c.user_id)
)

_SELECT_DEVICE_SESSIONS = Statement(
    select(
        *sessions.c["id", "status", "user_id", "created_at", "linked_at"],
        LAST_SIGN_IN_AT.label("bound"),
        sessions.c.link_message_id.label("linked_by"),
        sessions.c.ended_at,
    )
    .where(sessions.c.anonymous_id == bindparam("anonymous_id"))
    .order_by(sessions.c.created_at, sessions.c.linked_at, sessions.c.id)
)
_SELECT_DEVICE_SKIPPED_SIGN_INS = Statement(
    _skipped_sign_ins.where(skipped.c.anonymous_id == bindparam("anonymous_id"))
)
# The time columns rule out an index-only scan of a whole index that starts with `anonymous_id`.
_SELECT_USER_DEVICES = Statement(
    union_all(
        select(cast_to_text(sessions.c.anonymous_id), sessions.c.created_at).where(sessions.c.user_id == _user_id),
        select(cast_to_text(skipped.c.anonymous_id), skipped.c.signed_in_at).where(skipped.c.user_id == _user_id),
    )
)
_SELECT_USER_SESSIONS = Statement(
    select(
        *sessions.c["id", "anonymous_id", "status", "created_at", "last_activity_at", "linked_at", "last_sign_in_at"],
        *sessions.c["ended_at", "link_message_id", "device_user_agent"],
        func.host(sessions.c.device_ip_address).label("device_ip_address"),
    )
    .where(sessions.c.user_id == _user_id)
    .order_by(sessions.c.created_at, sessions.c.id)
)
_SELECT_VIEWS = Statement(
    select(*views.c["session_id", "id", "property_object_id", "status", "created_at", "last_activity_at", "ended_at"])
    .where(equals_any(views.c.session_id, "session_ids"))
    .order_by(views.c.created_at, views.c.id)
)
_SELECT_USER_SKIPPED_SIGN_INS = Statement(_skipped_sign_ins.where(skipped.c.user_id == _user_id))
_SELECT_USER_SIGN_OUTS = Statement(
    select(*sign_outs.c["anonymous_id", "signed_out_at"])
    .where(sign_outs.c.user_id == _user_id)
    .order_by(tuple_(sign_outs.c.signed_out_at, sign_outs.c.anonymous_id))
)


def list_device_sessions(connection: Connection, anonymous_id: str) -> list[Row]:
    """Return the sessions, oldest first, without user agents and IP addresses."""
    return _SELECT_DEVICE_SESSIONS.fetch_dicts(connection, anonymous_id=anonymous_id)


def list_device_skipped_sign_ins(connection: Connection, anonymous_id: str) -> list[Row]:
    return _SELECT_DEVICE_SKIPPED_SIGN_INS.fetch_dicts(connection, anonymous_id=anonymous_id)


def list_user_devices(connection: Connection, user_id: str) -> list[str]:
    """Return each `anonymous_id` on which the user has a session or a skipped sign-in."""
    return sorted(set(_SELECT_USER_DEVICES.fetch_column(connection, user_id=user_id)))


def export_user(connection: Connection, user_id: str) -> Row:
    """Return everything that is stored about the user. A session's views include those from before its link."""
    user_sessions = _SELECT_USER_SESSIONS.fetch_dicts(connection, user_id=user_id)
    views_by_session = defaultdict(list)
    for view in _SELECT_VIEWS.fetch_dicts(connection, session_ids=[session["id"] for session in user_sessions]):
        views_by_session[view.pop("session_id")].append(view)
    return {
        "user_id": user_id,
        "sessions": [session | {"views": views_by_session[session["id"]]} for session in user_sessions],
        "skipped_sign_ins": _SELECT_USER_SKIPPED_SIGN_INS.fetch_dicts(connection, user_id=user_id),
        "sign_outs": _SELECT_USER_SIGN_OUTS.fetch_dicts(connection, user_id=user_id),
    }
