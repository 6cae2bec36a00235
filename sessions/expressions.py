"""SQL expressions that define the domain's terms, for use in every statement that needs them."""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, FromClause, ScalarSelect, Select, Uuid, case, func, or_, select, true, tuple_

from sessions.models import Session, SessionStatus
from sql.statements import cast_to_text
from sql.tables import erased_users, sessions, sign_outs
from sql.tables import skipped_sign_ins as skipped

type Expression = ColumnElement[Any]

SESSION_COLUMNS = [sessions.c[name] for name in Session.__struct_fields__ if name in sessions.c]
IS_ACTIVE = sessions.c.status == SessionStatus.ACTIVE
IS_LINKED = sessions.c.linked_at.is_not(None)
# Other components write sessions without `last_sign_in_at`.
LAST_SIGN_IN_AT = func.coalesce(sessions.c.last_sign_in_at, sessions.c.linked_at)


class DeviceHistory(NamedTuple):
    """Columns about each device of `from_clause`. They are null if it has no such sign-in."""

    from_clause: FromClause
    linked_user_id: Expression
    linked_at: Expression
    owner_id: Expression
    owner_signed_in_at: Expression


def select_sessions() -> Select[Any]:
    """Select the fields of `Session` in their order, so that `Session(*row)` loads a row."""
    return select(*(cast_to_text(column) if isinstance(column.type, Uuid) else column for column in SESSION_COLUMNS))


def join_device_history(devices: FromClause) -> DeviceHistory:
    """Join each `devices.c.anonymous_id` to its latest linked session, Active or not, and to its latest sign-in."""
    latest_link = (
        select(sessions.c.user_id, sessions.c.linked_at, LAST_SIGN_IN_AT.label("signed_in_at"))
        .where(sessions.c.anonymous_id == devices.c.anonymous_id, IS_LINKED)
        .order_by(sessions.c.linked_at.desc(), sessions.c.id.desc())
        .limit(1)
        .lateral()
    )
    latest_skipped = (
        select(skipped.c.user_id, skipped.c.signed_in_at)
        .where(skipped.c.anonymous_id == devices.c.anonymous_id)
        # Ordering by a row value keeps the planner from scanning the index on `signed_in_at`.
        .order_by(tuple_(skipped.c.signed_in_at, skipped.c.was_latest, skipped.c.user_id).desc())
        .limit(1)
        .lateral()
    )
    # On equal times the session wins: had the skipped sign-in been applied first, the other would have been stale.
    is_skipped_latest = or_(latest_link.c.user_id.is_(None), latest_skipped.c.signed_in_at > latest_link.c.signed_in_at)
    return DeviceHistory(
        from_clause=devices.outerjoin(latest_link, true()).outerjoin(latest_skipped, true()),
        linked_user_id=latest_link.c.user_id,
        linked_at=latest_link.c.linked_at,
        owner_id=case((is_skipped_latest, latest_skipped.c.user_id), else_=latest_link.c.user_id),
        owner_signed_in_at=func.greatest(latest_link.c.signed_in_at, latest_skipped.c.signed_in_at),
    )


def hash_user_id(user_id: Expression) -> Expression:
    return func.sha256(func.uuid_send(user_id))


def select_erased_at(user_id: Expression) -> ScalarSelect[Any]:
    return select(erased_users.c.erased_at).where(erased_users.c.user_hash == hash_user_id(user_id)).scalar_subquery()


def select_signed_out_at(anonymous_id: Expression, user_id: Expression) -> ScalarSelect[Any]:
    return (
        select(sign_outs.c.signed_out_at)
        .where(sign_outs.c.user_id == user_id, sign_outs.c.anonymous_id == anonymous_id)
        .scalar_subquery()
    )
