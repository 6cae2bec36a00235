"""Erasing one user."""

import uuid
from typing import NamedTuple

from sqlalchemy import Uuid, bindparam, delete, func, null, select, update
from sqlalchemy.dialects.postgresql import insert

from sessions.expressions import hash_user_id, select_sessions
from sessions.history import list_user_devices
from sessions.locking import LockMode, exclude_sign_ins, lock_devices
from sessions.models import Session, SessionStatus
from sql.connection import Connection
from sql.statements import Statement, cast_to_text, define_guid_rows, equals_any, format_array, match_by_index
from sql.tables import erased_users, sessions, sign_outs
from sql.tables import property_object_views as views
from sql.tables import skipped_sign_ins as skipped

_user_id = bindparam("erased_user_id", type_=Uuid)

_UPSERT_ERASED_USER = Statement(
    insert(erased_users)
    .values(user_hash=hash_user_id(_user_id), erased_at=func.clock_timestamp())
    .on_conflict_do_update(index_elements=["user_hash"], set_={"erased_at": func.clock_timestamp()})
    .inline()
)
_LOCK_DEVICE_SESSIONS = Statement(
    select_sessions()
    .where(equals_any(sessions.c.anonymous_id, "anonymous_ids"))
    .order_by(sessions.c.anonymous_id, sessions.c.linked_at, sessions.c.id)
    .with_for_update()
)
_SELECT_DEVICES_WITH_OTHER_SIGN_INS = Statement(
    select(cast_to_text(skipped.c.anonymous_id)).where(
        equals_any(skipped.c.anonymous_id, "anonymous_ids"), skipped.c.user_id != _user_id
    )
)
# `equals_any` with an empty array implies the predicate of every partial index, so the planner could scan any of them.
_session_id = define_guid_rows("id").c.id
_DELETE_VIEWS = Statement(delete(views).where(match_by_index(views.c.session_id, _session_id)))
_DELETE_SESSIONS = Statement(delete(sessions).where(match_by_index(sessions.c.id, _session_id)))
_DELETE_SKIPPED_SIGN_INS = Statement(delete(skipped).where(skipped.c.user_id == _user_id))
_DELETE_SIGN_OUTS = Statement(delete(sign_outs).where(sign_outs.c.user_id == _user_id))
_ANONYMIZE_SESSION = Statement(
    update(sessions)
    .where(sessions.c.id == bindparam("session_id"))
    .values(
        user_id=bindparam("replacement_id"),
        status=SessionStatus.INACTIVE,
        created_at=sessions.c.linked_at,
        last_activity_at=sessions.c.linked_at,
        ended_at=func.coalesce(sessions.c.ended_at, func.now()),
        duration=func.make_interval(),
        device_user_agent=null(),
        device_ip_address=null(),
        link_message_id=null(),
    )
)
_ANONYMIZE_SKIPPED_SIGN_IN = Statement(
    update(skipped)
    .where(skipped.c.anonymous_id == bindparam("device_id"), skipped.c.user_id == _user_id)
    .values(user_id=bindparam("replacement_id"), message_id=null())
)


class ErasureCounts(NamedTuple):
    """The field names are keys of the output of `erase --json`."""

    sessions_deleted: int
    guest_sessions_deleted: int
    views_deleted: int
    sessions_anonymised: int
    skipped_sign_ins_deleted: int
    skipped_sign_ins_anonymised: int


def revoke_user(connection: Connection, user_id: str) -> None:
    """Invalidate the user's sign-ins and tokens up to now. Commit at once, because this blocks every sign-in."""
    exclude_sign_ins(connection)
    _UPSERT_ERASED_USER.execute(connection, erased_user_id=user_id)


def erase_user(connection: Connection, user_id: str) -> ErasureCounts:
    """Delete the user's data, without writing outbox rows. Raises `ConcurrentUpdateError`.

    On a shared device, the user's latest session and skipped sign-in are anonymized instead. Without them the previous
    user would become the only owner, and would receive the device's favorites.
    """
    anonymous_ids = list_user_devices(connection, user_id)
    device_sessions = _lock_all_sessions(connection, anonymous_ids)
    shared_devices = {session.anonymous_id for session in device_sessions if session.user_id not in (None, user_id)}
    shared_devices.update(
        _SELECT_DEVICES_WITH_OTHER_SIGN_INS.fetch_column(
            connection, anonymous_ids=format_array(anonymous_ids), erased_user_id=user_id
        )
    )
    user_sessions = [session for session in device_sessions if session.user_id == user_id]
    guest_session_ids = {
        session.id for session in device_sessions if not session.user_id and session.anonymous_id not in shared_devices
    }
    # The sessions are in link order, so the latest one of each device remains in the dictionary.
    retained_ids = {
        session.anonymous_id: session.id for session in user_sessions if session.anonymous_id in shared_devices
    }
    affected_ids = guest_session_ids | {session.id for session in user_sessions}

    view_count = _DELETE_VIEWS.execute(connection, ids=format_array(affected_ids)).rowcount
    _DELETE_SESSIONS.execute(connection, ids=format_array(affected_ids - set(retained_ids.values())))
    anonymized_sign_in_count = 0
    for anonymous_id in shared_devices:
        replacement_id = uuid.uuid4()  # One per device, which preserves its number of users and connects no devices.
        _ANONYMIZE_SESSION.execute(connection, session_id=retained_ids.get(anonymous_id), replacement_id=replacement_id)
        anonymized_sign_in_count += _ANONYMIZE_SKIPPED_SIGN_IN.execute(
            connection, device_id=anonymous_id, erased_user_id=user_id, replacement_id=replacement_id
        ).rowcount
    deleted_sign_in_count = _DELETE_SKIPPED_SIGN_INS.execute(connection, erased_user_id=user_id).rowcount
    _DELETE_SIGN_OUTS.execute(connection, erased_user_id=user_id)
    return ErasureCounts(
        sessions_deleted=len(user_sessions) - len(retained_ids),
        guest_sessions_deleted=len(guest_session_ids),
        views_deleted=view_count,
        sessions_anonymised=len(retained_ids),
        skipped_sign_ins_deleted=deleted_sign_in_count,
        skipped_sign_ins_anonymised=anonymized_sign_in_count,
    )


def _lock_all_sessions(connection: Connection, anonymous_ids: list[str]) -> list[Session]:
    """Lock the devices, and return all of their sessions in link order."""
    if not anonymous_ids:
        return []
    lock_devices(connection, anonymous_ids, LockMode.EXCLUSIVE)
    rows = _LOCK_DEVICE_SESSIONS.execute(connection, anonymous_ids=format_array(anonymous_ids)).fetchall()
    return [Session(*row) for row in rows]
