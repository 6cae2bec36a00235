"""The offsets that the consumer stores in PostgreSQL, in the same transactions as the sign-ins.

A partition's offset is written only once every earlier record is stored. The write-ahead log preserves the order of
commits, so an offset that survives a failover or a restore implies that those records survive too.

Every transaction that stores a message also updates the row of its partition, on condition that the row is as this
consumer last wrote it. That detects a lost commit even if a pooler hides the reconnection.
"""

import time
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta

import msgspec
from sqlalchemy import Interval, column, func, select, update

from consumer.messages import SignInMessage
from consumer.watermarks import WatermarkHistory
from runtime.kafka.consumer_adapter import Position
from sql.connection import Connection
from sql.statements import Statement, cast_to_text, define_json_rows, encode_json_rows, match_by_index
from sql.tables import consumer_offsets as offsets


class StoredOffset(msgspec.Struct, frozen=True):
    """A row of `consumer_offsets`."""

    partition: int
    topic_id: str | None
    next_offset: int | None
    leader_epoch: int
    updated_at: datetime

    @property
    def position(self) -> Position | None:
        """None means the start of the partition."""
        return None if self.next_offset is None else Position(offset=self.next_offset, leader_epoch=self.leader_epoch)


class OffsetConflictError(Exception):
    """A row is not as this consumer last wrote it: the database has lost a commit, or another consumer has written."""


_STORED_OFFSET_COLUMNS = (
    offsets.c.partition,
    cast_to_text(offsets.c.topic_id),
    *offsets.c["next_offset", "leader_epoch", "updated_at"],
)
_SELECT_OFFSETS = Statement(select(*_STORED_OFFSET_COLUMNS))

_changes = define_json_rows(
    "changes",
    [
        *offsets.c["partition", "next_offset", "leader_epoch"],
        column("applied_through_age", Interval),
        column("expected_offset", offsets.c.next_offset.type),
        column("expected_updated_at", offsets.c.updated_at.type),
    ],
)
_UPDATE_OFFSETS = Statement(
    update(offsets)
    .where(
        match_by_index(offsets.c.partition, _changes.c.partition),
        offsets.c.updated_at == _changes.c.expected_updated_at,
        offsets.c.next_offset.is_not_distinct_from(_changes.c.expected_offset),
    )
    .values(
        next_offset=_changes.c.next_offset,
        leader_epoch=_changes.c.leader_epoch,
        # The transaction started before the age was computed, so the result is never too late.
        applied_through=func.coalesce(func.now() - _changes.c.applied_through_age, offsets.c.applied_through),
        updated_at=func.clock_timestamp(),
    )
    .returning(*_STORED_OFFSET_COLUMNS)
)


def read_stored_offsets(connection: Connection) -> dict[int, StoredOffset]:
    stored_offsets = (StoredOffset(*row) for row in _SELECT_OFFSETS.execute(connection).fetchall())
    return {stored.partition: stored for stored in stored_offsets}


class OffsetTracker:
    """The progress of one partition assignment."""

    def __init__(
        self,
        stored_offsets: dict[int, StoredOffset],
        start_positions: Mapping[int, Position | None],
        watermarks: WatermarkHistory,
    ) -> None:
        self.stored_offsets = stored_offsets  # As of the last transaction that is known to have committed.
        self.read_positions = {partition: position for partition, position in start_positions.items() if position}
        self._watermarks = watermarks

    def write_offsets(
        self, connection: Connection, partitions: Collection[int], unstored_messages: Iterable[SignInMessage]
    ) -> dict[int, StoredOffset]:
        """Advance `partitions` up to the first of `unstored_messages`. Raises `OffsetConflictError`.

        Pass the result to `confirm_commit` once the transaction has committed.
        """
        positions = dict(self.read_positions)
        for message in unstored_messages:
            record = message.record
            if record.offset < positions[record.partition].offset:
                positions[record.partition] = Position(offset=record.offset, leader_epoch=record.leader_epoch)
        changes = [self._build_change(partition, positions.get(partition)) for partition in sorted(partitions)]
        rows = _UPDATE_OFFSETS.execute(connection, changes=encode_json_rows(changes)).fetchall()
        if len(rows) != len(changes):
            raise OffsetConflictError
        return {stored.partition: stored for stored in (StoredOffset(*row) for row in rows)}

    def confirm_commit(self, written_offsets: dict[int, StoredOffset]) -> None:
        self.stored_offsets |= written_offsets

    def _build_change(self, partition: int, position: Position | None) -> dict[str, object]:
        stored = self.stored_offsets[partition]
        sampled_at = position and self._watermarks.find_latest_reached(stored.topic_id, partition, position.offset)
        return {
            "partition": partition,
            "next_offset": position and position.offset,
            "leader_epoch": position.leader_epoch if position else -1,
            "applied_through_age": sampled_at and timedelta(seconds=time.monotonic() - sampled_at),
            "expected_offset": stored.next_offset,
            "expected_updated_at": stored.updated_at,
        }
