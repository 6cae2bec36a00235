"""Idempotency keys: one for each processed `MessageId`."""

from collections.abc import Iterable

from sqlalchemy import Text, bindparam, func, literal, select
from sqlalchemy.dialects.postgresql import JSON, insert

from sql.connection import Connection
from sql.statements import Statement, encode_json_rows, equals_any
from sql.tables import idempotency_keys

KEY_PREFIX = "user-activity-sign-in:"

_message_id = func.json_array_elements_text(bindparam("message_ids", type_=JSON), type_=Text).column_valued("id")
_stored_message_id = func.substr(idempotency_keys.c.key, len(KEY_PREFIX) + 1)

_INSERT_KEYS = Statement(
    insert(idempotency_keys)
    .from_select(["key"], select(literal(KEY_PREFIX) + _message_id))
    .on_conflict_do_nothing()
    .returning(_stored_message_id)
)
_SELECT_STORED_IDS = Statement(select(_stored_message_id).where(equals_any(idempotency_keys.c.key, "keys")))


def insert_new_keys(connection: Connection, message_ids: Iterable[str]) -> set[str]:
    """Store the keys, and return the message ids that had none."""
    sorted_ids = sorted(message_ids)  # Two transactions that insert the same keys in the same order cannot deadlock.
    return set(_INSERT_KEYS.fetch_column(connection, message_ids=encode_json_rows(sorted_ids)))


def find_processed_ids(connection: Connection, message_ids: Iterable[str]) -> set[str]:
    """Return the message ids that have a key."""
    keys = [KEY_PREFIX + message_id for message_id in message_ids]
    return set(_SELECT_STORED_IDS.fetch_column(connection, keys=keys))
