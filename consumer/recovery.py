"""Decides where to start reading each partition, after an assignment and after an offset conflict."""

from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from sqlalchemy import bindparam, delete, func, null, select, update
from sqlalchemy.dialects.postgresql import insert

from consumer.offsets import OffsetTracker, StoredOffset, read_stored_offsets
from runtime.kafka.consumer_adapter import Position
from runtime.kafka.metadata import TopicMetadata
from sql.connection import Connection
from sql.statements import Statement, define_json_rows, encode_json_rows, equals_any
from sql.tables import consumer_offsets as offsets

_new_rows = define_json_rows("new_rows", offsets.c["partition", "topic_id", "next_offset", "leader_epoch"])
_INSERT_MISSING_ROWS = Statement(
    insert(offsets).from_select(_new_rows.c.keys(), select(_new_rows)).on_conflict_do_nothing()
)

_current_topic_id = bindparam("current_topic_id", type_=offsets.c.topic_id.type)
_is_of_previous_topic = offsets.c.topic_id.is_distinct_from(_current_topic_id)
_DELETE_REMOVED_PARTITIONS = Statement(
    delete(offsets).where(
        _is_of_previous_topic | offsets.c.topic_id.is_(None), offsets.c.partition >= bindparam("partition_count")
    )
)
_RESET_RECREATED_PARTITIONS = Statement(
    update(offsets)
    .where(_is_of_previous_topic, equals_any(offsets.c.partition, "partitions"))
    .values(topic_id=_current_topic_id, next_offset=null(), leader_epoch=-1, updated_at=func.clock_timestamp())
    .returning(offsets.c.partition)
)


class RecoveryReason(Enum):
    TOPIC_RECREATED = auto()
    COMMITS_LOST = auto()


class StartPoint(NamedTuple):
    stored: StoredOffset
    position: Position | None  # None means the start of the partition.
    recovery_reason: RecoveryReason | None = None


def find_start_points(
    connection: Connection,
    topic: TopicMetadata,
    partitions: Collection[int],
    committed: Mapping[int, Position],
    previous_tracker: OffsetTracker | None,
) -> dict[int, StartPoint]:
    """Create or reset the stored rows, and return where each of `partitions` starts.

    `committed` must be read before this call. A consumer stores an offset before it commits it to Kafka, so a stored
    offset below the committed one then proves a loss. `previous_tracker` is given if the assignment is unchanged.
    """
    # With no stored row, the group's offset is trusted.
    new_rows = [_build_new_row(topic, partition, committed.get(partition)) for partition in range(len(topic.leaders))]
    _INSERT_MISSING_ROWS.execute(connection, new_rows=encode_json_rows(new_rows))
    _DELETE_REMOVED_PARTITIONS.execute(connection, current_topic_id=topic.id, partition_count=len(topic.leaders))
    recreated = _RESET_RECREATED_PARTITIONS.fetch_column(
        connection, current_topic_id=topic.id, partitions=list(partitions)
    )
    stored_offsets = read_stored_offsets(connection)

    start_points = {}
    for partition in partitions:
        stored = stored_offsets[partition]
        if partition in recreated:
            start_points[partition] = StartPoint(
                stored=stored, position=None, recovery_reason=RecoveryReason.TOPIC_RECREATED
            )
        elif previous_tracker:
            start_points[partition] = choose_start_after_conflict(
                stored, previous_tracker.stored_offsets[partition], previous_tracker.read_positions.get(partition)
            )
        else:
            start_points[partition] = choose_start_after_assignment(stored, committed.get(partition))
    return start_points


def choose_start_after_assignment(stored: StoredOffset, committed: Position | None) -> StartPoint:
    """Start at the lower of the two offsets, so that an operator can move the group backward or delete it."""
    if _is_before(stored.position, committed):
        return StartPoint(stored=stored, position=stored.position, recovery_reason=RecoveryReason.COMMITS_LOST)
    return StartPoint(stored=stored, position=committed if _is_before(committed, stored.position) else stored.position)


def choose_start_after_conflict(
    stored: StoredOffset, last_written: StoredOffset, read_position: Position | None
) -> StartPoint:
    """Start at the stored offset. A row that is newer than expected is not a loss, but another write."""
    is_older_version = stored != last_written and stored.updated_at <= last_written.updated_at
    has_lost_commits = is_older_version and _is_before(stored.position, read_position)
    reason = RecoveryReason.COMMITS_LOST if has_lost_commits else None
    return StartPoint(stored=stored, position=stored.position, recovery_reason=reason)


def _is_before(position: Position | None, other: Position | None) -> bool:
    return other is not None and (position is None or position.offset < other.offset)


def _build_new_row(topic: TopicMetadata, partition: int, position: Position | None) -> dict[str, object]:
    return {
        "partition": partition,
        "topic_id": topic.id,
        "next_offset": position and position.offset,
        "leader_epoch": position.leader_epoch if position else -1,
    }
