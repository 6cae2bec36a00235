"""Locks that serialize the transactions which decide about one device.

They are taken in this order, which prevents deadlocks:

1. The row of each Active session, in order of `anonymous_id`.
2. The erasure lock, in shared mode. `erase` takes it exclusively to wait for the sign-ins that are in progress.
3. An advisory lock for each device without an Active session, which has no row to lock. Devices share
   `DEVICE_LOCK_COUNT` such locks, so that large batches cannot exhaust PostgreSQL's lock table.
"""

import zlib
from collections.abc import Collection
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from sqlalchemy import ARRAY, Integer, bindparam, func, select, true

from sessions.expressions import IS_ACTIVE, select_sessions
from sessions.models import Session
from sql.connection import Connection
from sql.errors import ConcurrentUpdateError
from sql.statements import Statement, cast_to_text, define_guid_rows, format_array
from sql.tables import sessions

DEVICE_LOCK_COUNT = 4096


class LockMode(Enum):
    """The mode of the advisory lock on a device without an Active session."""

    SHARED = auto()  # For sign-in events. Skipped sign-ins commute, so they do not exclude each other.
    EXCLUSIVE = auto()  # For starting a session, signing out and erasing.


class DeviceLocks(NamedTuple):
    active_sessions: dict[str, Session]  # By `anonymous_id`.
    skipped_ids: set[str]  # The devices whose Active session another transaction has locked.
    database_time: datetime  # Read after the last lock was acquired.


_devices = define_guid_rows("anonymous_id")
_active_session_id = (
    select(sessions.c.id)
    .where(sessions.c.anonymous_id == _devices.c.anonymous_id, IS_ACTIVE)
    .correlate(_devices)
    .scalar_subquery()
)


def _build_lock_statement(*, skip_locked: bool) -> Statement:
    # The row is locked by id, because `status = 'Active' FOR UPDATE` returns no row after waiting for a user switch.
    # FOR UPDATE also conflicts with transactions that are inserting a view of the session.
    session = (
        select_sessions().where(sessions.c.id == _active_session_id).with_for_update(skip_locked=skip_locked).lateral()
    )
    return Statement(select(session).select_from(_devices.join(session, true())))


_LOCK_ACTIVE_SESSIONS = _build_lock_statement(skip_locked=False)
_TRY_LOCK_ACTIVE_SESSIONS = _build_lock_statement(skip_locked=True)
_SELECT_ACTIVE_DEVICES = Statement(select(cast_to_text(_devices.c.anonymous_id)).where(_active_session_id.is_not(None)))

_ERASURE_LOCK_KEY = (func.hashtext("user_activity"), func.hashtext("erasure"))
_device_lock_key = (
    func.hashtext("user_activity.device"),
    func.unnest(bindparam("lock_numbers", type_=ARRAY(Integer))).column_valued("lock_number"),
)
_ACQUIRE_ADVISORY_LOCKS = {
    mode: Statement(
        select(
            func.pg_advisory_xact_lock_shared(*_ERASURE_LOCK_KEY),
            select(func.count(lock_function(*_device_lock_key))).scalar_subquery(),
            func.clock_timestamp().label("database_time"),
        )
    )
    for mode, lock_function in [
        (LockMode.SHARED, func.pg_advisory_xact_lock_shared),
        (LockMode.EXCLUSIVE, func.pg_advisory_xact_lock),
    ]
}
_ACQUIRE_ERASURE_LOCK = Statement(select(func.pg_advisory_xact_lock(*_ERASURE_LOCK_KEY)))


def lock_devices(
    connection: Connection, anonymous_ids: Collection[str], mode: LockMode, *, skip_locked: bool = False
) -> DeviceLocks:
    """Lock the devices until the transaction ends. With `skip_locked`, do not wait for the lock on any session.

    Otherwise raises `ConcurrentUpdateError` if another transaction started a session during the wait. The
    caller must retry the whole transaction, because locking the new session now would violate the lock order.
    """
    statement = _TRY_LOCK_ACTIVE_SESSIONS if skip_locked else _LOCK_ACTIVE_SESSIONS
    rows = statement.execute(connection, anonymous_ids=format_array(sorted(anonymous_ids))).fetchall()
    locked_sessions = (Session(*row) for row in rows)
    active_sessions = {session.anonymous_id: session for session in locked_sessions if not session.ended_at}

    remaining_ids = [anonymous_id for anonymous_id in anonymous_ids if anonymous_id not in active_sessions]
    lock_numbers = sorted({zlib.crc32(anonymous_id.encode()) % DEVICE_LOCK_COUNT for anonymous_id in remaining_ids})
    (result,) = _ACQUIRE_ADVISORY_LOCKS[mode].fetch_dicts(connection, lock_numbers=format_array(map(str, lock_numbers)))
    skipped_ids = set()
    if remaining_ids:
        skipped_ids.update(_SELECT_ACTIVE_DEVICES.fetch_column(connection, anonymous_ids=format_array(remaining_ids)))
    if skipped_ids and not skip_locked:
        raise ConcurrentUpdateError("a session started while this transaction waited for a lock")
    return DeviceLocks(active_sessions=active_sessions, skipped_ids=skipped_ids, database_time=result["database_time"])


def exclude_sign_ins(connection: Connection) -> None:
    """Wait for every transaction that has called `lock_devices`, and block new ones until this transaction ends."""
    _ACQUIRE_ERASURE_LOCK.execute(connection)
