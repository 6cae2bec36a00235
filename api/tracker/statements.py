"""The statements that only the tracker executes."""

from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import CTE, ColumnElement, DateTime, Select, Uuid, and_, bindparam, exists, func, select, true, update
from sqlalchemy.dialects.postgresql import insert

from sessions.expressions import IS_ACTIVE, LAST_SIGN_IN_AT, select_erased_at, select_signed_out_at
from sessions.models import SessionStatus
from sql.prepared import PreparedStatement
from sql.statements import Statement
from sql.tables import property_object_views as views
from sql.tables import sessions, sign_outs, skipped_sign_ins

MAX_VIEWS_PER_SESSION = 1000
# The fast path does not count views that commit during its lock wait, so it ends well below `MAX_VIEWS_PER_SESSION`.
MAX_VIEWS_FOR_FAST_PATH = 500

_now = func.statement_timestamp()
_device_id = bindparam("device_id", type_=Uuid)
_caller_id = bindparam("caller_id", type_=Uuid)
_view_id = bindparam("view_id", type_=Uuid)
_property_object_id = bindparam("property_object_id", type_=Uuid)

INSERT_SESSION = Statement(
    insert(sessions)
    .values(
        id=bindparam("session_id"),
        anonymous_id=bindparam("anonymous_id"),
        user_id=bindparam("user_id"),
        created_at=bindparam("started_at"),
        last_activity_at=bindparam("started_at"),
        linked_at=bindparam("linked_at"),
        last_sign_in_at=bindparam("last_sign_in_at"),
        link_message_id=bindparam("link_message_id"),
        device_user_agent=bindparam("user_agent"),
        device_ip_address=bindparam("ip_address"),
    )
    .on_conflict_do_nothing(index_elements=["anonymous_id"], index_where=IS_ACTIVE)
)
INSERT_VIEW = Statement(
    insert(views)
    .values(
        id=_view_id,
        session_id=bindparam("session_id"),
        property_object_id=_property_object_id,
        created_at=_now,
        last_activity_at=_now,
    )
    .on_conflict_do_nothing()
)
COUNT_VIEWS = Statement(select(func.count()).where(views.c.session_id == bindparam("session_id")))
UPSERT_SIGN_OUT = Statement(
    insert(sign_outs)
    .values(user_id=_caller_id, anonymous_id=_device_id, signed_out_at=bindparam("database_time"))
    .on_conflict_do_update(constraint=sign_outs.primary_key, set_={"signed_out_at": bindparam("database_time")})
)


_is_active_session = and_(sessions.c.anonymous_id == _device_id, IS_ACTIVE)
_revoked_at = func.greatest(select_signed_out_at(_device_id, _caller_id), select_erased_at(_caller_id))
_has_later_sign_in = exists().where(
    skipped_sign_ins.c.anonymous_id == _device_id,
    skipped_sign_ins.c.user_id != _caller_id,
    skipped_sign_ins.c.signed_in_at > LAST_SIGN_IN_AT,
)
_is_callers_session = and_(
    sessions.c.user_id.is_not_distinct_from(_caller_id),  # Unlike `=`, this cannot use the index on `user_id`.
    (bindparam("signed_in_at", type_=DateTime(timezone=True)) > LAST_SIGN_IN_AT).is_not(true()),
    func.coalesce(_revoked_at, "-infinity")
    < func.coalesce(bindparam("dated_at", type_=DateTime(timezone=True)), "epoch"),
    ~_has_later_sign_in,
)


class FastPath(NamedTuple):
    """A whole request as one statement, which returns a row if it has served the request.

    It matches only a session for which the linking rule would accept the caller and change nothing.
    """

    for_guest: PreparedStatement
    for_user: PreparedStatement


def _prepare_fast_path(build_statement: Callable[[ColumnElement[bool]], Select[bool]]) -> FastPath:
    return FastPath(
        for_guest=PreparedStatement(build_statement(and_(_is_active_session, sessions.c.user_id.is_(None)))),
        for_user=PreparedStatement(build_statement(and_(_is_active_session, _is_callers_session))),
    )


def _build_session_lock(is_selected: ColumnElement[bool]) -> Select[bool]:
    return select(true()).select_from(sessions).where(is_selected).with_for_update()


def _build_session_update(*conditions: ColumnElement[bool]) -> CTE:
    return (
        update(sessions)
        .where(*conditions)
        .values(last_activity_at=func.greatest(sessions.c.last_activity_at, _now))
        .returning(sessions.c.id)
        .cte()
    )


def _build_activity_update(is_selected: ColumnElement[bool]) -> Select[bool]:
    """Update the selected session, and its view `view_id`."""
    updated_session = _build_session_update(is_selected)
    updated_view = (
        update(views)
        .where(
            views.c.id == _view_id,
            views.c.session_id == select(updated_session).scalar_subquery(),
            views.c.status == SessionStatus.ACTIVE,
        )
        .values(last_activity_at=func.greatest(views.c.last_activity_at, _now))
        .cte()
    )
    return select(true()).select_from(updated_session).add_cte(updated_view)


def _build_view_insert(is_selected: ColumnElement[bool]) -> Select[bool]:
    """Update the selected session, which locks it, and insert the view. A repeated `view_id` matches no session."""
    view_count = select(func.count()).where(views.c.session_id == sessions.c.id).correlate(sessions).scalar_subquery()
    is_new_view = ~exists().where(views.c.id == _view_id)
    updated_session = _build_session_update(is_selected, is_new_view, view_count < MAX_VIEWS_FOR_FAST_PATH)
    inserted_view = (
        insert(views)
        .from_select(
            ["id", "session_id", "property_object_id", "created_at", "last_activity_at"],
            select(_view_id, updated_session.c.id, _property_object_id, _now, _now.label(None)),
        )
        .on_conflict_do_nothing()
        .cte()
    )
    return select(true()).select_from(updated_session).add_cte(inserted_view)


UPDATE_LOCKED_ACTIVITY = Statement(_build_activity_update(_is_active_session))
START_FAST_PATH = _prepare_fast_path(_build_session_lock)
TRACK_FAST_PATH = _prepare_fast_path(_build_view_insert)
HEARTBEAT_FAST_PATH = _prepare_fast_path(_build_activity_update)
