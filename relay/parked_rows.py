"""The operator's actions on parked rows."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import and_, bindparam, delete, func, null, or_, select, update

from relay.queries import IS_PARKED, RELAY_LOCK_KEY
from runtime.errors import CommandError
from sql.connection import Connection
from sql.statements import Statement, equals_any
from sql.tables import outbox

_parked_rows = (
    select(*outbox.c["id", "topic", "key"], func.length(outbox.c.payload).label("size"), outbox.c.error)
    .where(IS_PARKED)
    .order_by(outbox.c.id)
)
_SELECT_ALL_PARKED_ROWS = Statement(_parked_rows)
_SELECT_PARKED_ROWS = Statement(_parked_rows.where(equals_any(outbox.c.id, "ids")))

_is_blocked = and_(~IS_PARKED, equals_any(outbox.c.key, "keys"))
_RELEASE_ROWS = Statement(
    update(outbox)
    .where(outbox.c.held, outbox.c.topic == bindparam("parked_topic"), or_(equals_any(outbox.c.id, "ids"), _is_blocked))
    .values(held=False, error=null())
)
_DELETE_RELEASED_ROW = Statement(
    delete(outbox)
    .where(~outbox.c.held, outbox.c.topic == bindparam("topic"), outbox.c.id == bindparam("id"))
    .returning(*outbox.c["id", "topic", "key", "payload", "headers", "created_at"])
)
_ACQUIRE_RELAY_LOCK = Statement(select(func.pg_advisory_xact_lock(*RELAY_LOCK_KEY)))


def list_parked_rows(connection: Connection, ids: Collection[int] | None = None) -> list[dict[str, Any]]:
    """Return the rows with `ids`, or all, without payloads. Raises `CommandError` if an id is not a parked row's."""
    if ids is None:
        return _SELECT_ALL_PARKED_ROWS.fetch_dicts(connection)
    rows = _SELECT_PARKED_ROWS.fetch_dicts(connection, ids=list(ids))
    if missing_ids := set(ids) - {row["id"] for row in rows}:
        raise CommandError(f"row {min(missing_ids)} is not parked: see `user-activity outbox list`")
    return rows


def requeue_parked_rows(connection: Connection, ids: Collection[int] | None) -> list[dict[str, Any]]:
    """Queue the rows again, together with the rows that they block. Return the rows that were parked."""
    # With the relay's lock this runs between two batches, so no batch holds a row for a parked row that is released.
    _ACQUIRE_RELAY_LOCK.execute(connection)
    rows = list_parked_rows(connection, ids)
    for topic in {row["topic"] for row in rows}:
        topic_rows = [row for row in rows if row["topic"] == topic]
        _RELEASE_ROWS.execute(
            connection,
            parked_topic=topic,
            ids=[row["id"] for row in topic_rows],
            keys=[row["key"] for row in topic_rows],
        )
    return rows


def delete_parked_rows(connection: Connection, ids: Collection[int]) -> list[dict[str, Any]]:
    """Delete the rows and release the rows that they block. Return the deleted rows in full."""
    deleted_rows = []
    for row in requeue_parked_rows(connection, ids):
        (deleted_row,) = _DELETE_RELEASED_ROW.fetch_dicts(connection, topic=row["topic"], id=row["id"])
        deleted_rows.append(deleted_row | {"error": row["error"]})
    return deleted_rows
