"""Releases the held rows whose parked row no longer exists, because someone deleted it with SQL."""

from sqlalchemy import bindparam, select, true, tuple_, update

from relay.queries import HELD_KEY_HASH, HELD_TOPIC, IS_IN_HELD_INDEX, IS_PARKED
from sql.connection import Connection
from sql.statements import ROW_ADDRESS, Statement, match_row_addresses
from sql.tables import outbox

MAX_KEYS_PER_CALL = 20
MAX_ROWS_PER_KEY = 5000

# The first held row of each key. The recursion makes one index probe per key, however many rows the key has.
_first_row = (
    select(HELD_KEY_HASH.label("key_hash"), HELD_TOPIC.label("topic_name"), IS_PARKED.label("is_parked"))
    .where(IS_IN_HELD_INDEX)
    .order_by(HELD_KEY_HASH, HELD_TOPIC, outbox.c.id)
    .limit(1)
)
_heads = select(_first_row.subquery()).cte("key_heads", recursive=True)
_is_next_key = tuple_(HELD_KEY_HASH, HELD_TOPIC) > tuple_(_heads.c.key_hash, _heads.c.topic_name)
_next_head = _first_row.where(_is_next_key).correlate(_heads).lateral()
_key_heads = _heads.union_all(select(_next_head).select_from(_heads.join(_next_head, true())))
_SELECT_UNBLOCKED_KEYS = Statement(
    select(_key_heads.c.key_hash, _key_heads.c.topic_name).where(~_key_heads.c.is_parked).limit(MAX_KEYS_PER_CALL)
)

_oldest_held_rows = (
    select(ROW_ADDRESS)
    .where(IS_IN_HELD_INDEX, bindparam("key_hash") == HELD_KEY_HASH, bindparam("topic_name") == HELD_TOPIC)
    .order_by(outbox.c.id)
    .limit(MAX_ROWS_PER_KEY)
)
_RELEASE_ROWS = Statement(update(outbox).where(match_row_addresses(_oldest_held_rows), ~IS_PARKED).values(held=False))


def release_unblocked_rows(connection: Connection) -> int:
    """Release the oldest such rows, and return their number. The caller must hold the relay lock.

    Order is preserved, because a newer row is held too while any earlier row of its key is.
    """
    released_count = 0
    for key_hash, topic_name in _SELECT_UNBLOCKED_KEYS.execute(connection).fetchall():
        released_count += _RELEASE_ROWS.execute(connection, key_hash=key_hash, topic_name=topic_name).rowcount
    return released_count
