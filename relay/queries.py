"""The relay's statements. There is no cursor: ids are not in commit order, so every batch starts at the lowest id."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from psycopg.rows import args_row
from sqlalchemy import (
    ARRAY,
    CTE,
    BigInteger,
    Column,
    Integer,
    Text,
    and_,
    asc,
    bindparam,
    case,
    cast,
    column,
    delete,
    desc,
    exists,
    func,
    literal_column,
    select,
    true,
    update,
)

from relay.records import OutboxRecord, RowsByTopic
from sql.connection import Connection
from sql.prepared import PreparedStatement
from sql.statements import (
    ROW_ADDRESS,
    Statement,
    cast_to_text,
    equals_any,
    format_array,
    match_row_addresses,
)
from sql.tables import outbox

MAX_ROW_BYTES = 16 << 20
STREAM_CHUNK_ROWS = 200  # Rows are loaded while the server is still sending the next ones.

RELAY_LOCK_KEY = (func.hashtext("user_activity"), func.hashtext("relay"))
IS_PARKED = outbox.c.error.is_not(None)
# The predicate and the first two columns of `ix_outbox_held_key`.
IS_IN_HELD_INDEX = cast(outbox.c.held, Integer) == 1
HELD_KEY_HASH = func.sha256(outbox.c.key)
HELD_TOPIC = outbox.c.topic + ""


def select_row_per_topic(value: Column[Any], *, is_last: bool) -> CTE:
    """Select `topic` and `value` of each topic's first or last row that is not held.

    The recursion makes one index probe per topic, however many rows a topic has.
    """
    direction = desc if is_last else asc
    sort_keys = (direction(outbox.c.topic), direction(outbox.c.id))
    row = select(outbox.c.topic, value).where(~outbox.c.held).order_by(*sort_keys).limit(1)
    rows = select(row.subquery()).cte("topic_rows", recursive=True)
    is_next_topic = outbox.c.topic < rows.c.topic if is_last else outbox.c.topic > rows.c.topic
    next_row = row.where(is_next_topic).correlate(rows).lateral()
    return rows.union_all(select(next_row).select_from(rows.join(next_row, true())))


# Backward, because the index entries of published rows precede a topic's pending rows until vacuum removes them.
_last_rows = select_row_per_topic(outbox.c.id, is_last=True)
_SELECT_PENDING_TOPICS = PreparedStatement(select(_last_rows))

_range_columns = (column("topic", Text), column("min_id", BigInteger), column("max_id", BigInteger))
_ranges = (
    func.unnest(*(bindparam(f"{source.name}s", type_=ARRAY(source.type)) for source in _range_columns))
    .table_valued(*_range_columns, with_ordinality="range_index")
    .render_derived("ranges")
)
_is_in_range = and_(
    ~outbox.c.held, outbox.c.topic == _ranges.c.topic, outbox.c.id.between(_ranges.c.min_id, _ranges.c.max_id)
)

# Evaluated once per topic, and almost always false.
_topic_has_held_row = exists().where(outbox.c.held, outbox.c.topic == _ranges.c.topic).correlate(_ranges)
_oldest = (
    select(*outbox.c["id", "key", "payload"], cast_to_text(outbox.c.headers), _topic_has_held_row.label("has_held_row"))
    .where(_is_in_range)
    .order_by(outbox.c.id)
    .limit(bindparam("max_rows_per_range"))
    .lateral()
)
_size = (
    func.coalesce(func.length(_oldest.c.key), 0) + func.length(_oldest.c.payload) + func.octet_length(_oldest.c.headers)
)
_preceding_bytes = func.sum(_size).over(order_by=(_ranges.c.range_index, _oldest.c.id), rows=(None, 0)) - _size
_sized = (
    select(*_ranges.c["topic", "range_index"], _oldest, _size.label("size"), _preceding_bytes.label("preceding_bytes"))
    .select_from(_ranges.join(_oldest, true()))
    .subquery()
)
_first_held_id = (
    select(outbox.c.id)
    .where(IS_IN_HELD_INDEX, func.sha256(_sized.c.key) == HELD_KEY_HASH, _sized.c.topic == HELD_TOPIC)
    .order_by(outbox.c.id)
    .limit(1)
    .scalar_subquery()
)
_SELECT_OLDEST_ROWS = Statement(
    select(
        *_sized.c["id", "topic", "key"],
        case((_sized.c.size <= MAX_ROW_BYTES, _sized.c.payload), else_=literal_column("''")),
        *_sized.c["headers", "size"],
        and_(_sized.c.has_held_row, (_first_held_id < _sized.c.id).is_(true())),
    )
    .where(_sized.c.preceding_bytes < bindparam("max_bytes"))
    .order_by(_sized.c.range_index, _sized.c.id)
)

# One range scan per topic, between its lowest and highest id. The planner could scan the whole backlog if the list of
# ids were an index condition, which `id + 0` prevents, or if it merged the subquery, which `OFFSET 0` prevents.
_rows_in_range = (
    select(ROW_ADDRESS).where(_is_in_range, equals_any(outbox.c.id + 0, "ids")).offset(0).correlate(_ranges).lateral()
)
_is_selected = match_row_addresses(select(_rows_in_range).select_from(_ranges.join(_rows_in_range, true())))
_DELETE_ROWS = Statement(delete(outbox).where(_is_selected))
_HOLD_ROWS = Statement(update(outbox).where(_is_selected).values(held=True, error=bindparam("error")))
_TRY_LOCK = Statement(select(func.pg_try_advisory_xact_lock(*RELAY_LOCK_KEY)))


class IdRange(NamedTuple):
    """Rows of one topic. Both bounds are inclusive."""

    topic: str
    min_id: int = -(1 << 63)
    max_id: int = (1 << 63) - 1


def find_pending_topics(connection: Connection) -> dict[str, int]:
    """Return the highest id of each topic that has rows to publish."""
    return dict(_SELECT_PENDING_TOPICS.fetch_rows(connection))


def try_acquire_relay_lock(connection: Connection) -> bool:
    """Only the transaction that holds this lock publishes, which preserves order and makes other relays standbys."""
    return bool(_TRY_LOCK.fetch_value(connection))


def read_oldest_rows(
    connection: Connection, ranges: Sequence[IdRange], *, max_rows_per_range: int, max_bytes: int
) -> RowsByTopic:
    """Return the oldest rows of each range, in the order of `ranges`, until one row reaches `max_bytes` in total."""
    parameters = _build_range_parameters(ranges) | {"max_rows_per_range": max_rows_per_range, "max_bytes": max_bytes}
    cursor = connection.cursor(row_factory=args_row(OutboxRecord))
    rows = cursor.stream(_SELECT_OLDEST_ROWS.sql, parameters, binary=True, size=STREAM_CHUNK_ROWS)
    return {topic: list(topic_rows) for topic, topic_rows in groupby(rows, attrgetter("topic"))}


def delete_rows(connection: Connection, rows_by_topic: RowsByTopic) -> None:
    _execute_for_rows(connection, _DELETE_ROWS, rows_by_topic)


def park_rows(connection: Connection, rows_by_topic: RowsByTopic, error: str) -> None:
    """Exclude rows that Kafka rejected permanently from publishing."""
    _execute_for_rows(connection, _HOLD_ROWS, rows_by_topic, error=error)


def hold_rows(connection: Connection, rows_by_topic: RowsByTopic) -> None:
    """Exclude rows from publishing until the parked row with the same key is retried or discarded."""
    _execute_for_rows(connection, _HOLD_ROWS, rows_by_topic, error=None)


def _execute_for_rows(
    connection: Connection, statement: Statement, rows_by_topic: RowsByTopic, **parameters: object
) -> None:
    ranges = []
    all_ids = []
    for topic, rows in rows_by_topic.items():
        if ids := [row.id for row in rows]:
            ranges.append(IdRange(topic=topic, min_id=min(ids), max_id=max(ids)))
            all_ids += ids
    if ranges:
        id_array = format_array(map(str, all_ids))
        statement.execute(connection, **_build_range_parameters(ranges), ids=id_array, **parameters)


def _build_range_parameters(ranges: Sequence[IdRange]) -> dict[str, object]:
    return {
        "topics": [id_range.topic for id_range in ranges],
        "min_ids": format_array(str(id_range.min_id) for id_range in ranges),
        "max_ids": format_array(str(id_range.max_id) for id_range in ranges),
    }
