"""Tracks the delivery state of one topic's outbox rows: published, parked, held or pending a retry.

A partition has one record batch in flight, and Kafka appends a batch atomically. The next batch is sent only after
that one is acknowledged, so the rows of a key first arrive in order even if a timed-out request is appended late.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from murmurhash2 import murmurhash2

from relay.queries import MAX_ROW_BYTES
from relay.records import RECORD_OVERHEAD_BYTES, OutboxRecord

# The Java client's partitioner uses this seed and clears the sign bit.
_MURMUR2_SEED = 0x9747B28C
_SIGN_BIT_MASK = 0x7FFFFFFF


class TopicDelivery:
    def __init__(self, topic: str, rows: Sequence[OutboxRecord], partition_count: int) -> None:
        self.topic = topic
        self.published: list[OutboxRecord] = []
        self.parked: defaultdict[str, list[OutboxRecord]] = defaultdict(list)  # By error message.
        self.held: list[OutboxRecord] = []
        self.retriable_error: str | None = None
        self._parked_keys: set[bytes] = set()
        rows_by_partition = defaultdict(list)
        for row in rows:
            if row.is_blocked:
                self.held.append(row)
            else:
                key_hash = row.id if row.key is None else murmurhash2(row.key, _MURMUR2_SEED) & _SIGN_BIT_MASK
                rows_by_partition[key_hash % partition_count].append(row)
        self._queues = {partition: deque([batch]) for partition, batch in rows_by_partition.items()}

    def list_pending_partitions(self) -> list[int]:
        return [partition for partition in self._queues if self.has_rows(partition)]

    def has_rows(self, partition: int) -> bool:
        return bool(self._queues[partition])

    def pop_batch(self, partition: int, max_bytes: int, *, allow_oversized_row: bool) -> list[OutboxRecord]:
        """Return the partition's next rows within `max_bytes`. Report their result with a `mark_*` method.

        If the next row alone exceeds `max_bytes`, it is returned only with `allow_oversized_row`.
        """
        queue = self._queues[partition]
        while queue:
            rows = self._exclude_blocked_rows(queue.popleft())
            if not rows:
                continue
            if rows[0].size > MAX_ROW_BYTES:
                self._park_row(rows[0], f"row size {rows[0].size} exceeds the maximum of {MAX_ROW_BYTES} bytes")
                queue.appendleft(rows[1:])
                continue
            row_count = _count_rows_within(rows, max_bytes) or int(allow_oversized_row)
            if row_count < len(rows):
                queue.appendleft(rows[row_count:])
            return rows[:row_count]
        return []

    def reject_all_rows(self, error: str) -> None:
        """Park the first row of each key, and hold the others."""
        for queue in self._queues.values():
            while queue:
                for row in queue.popleft():
                    if self._exclude_blocked_rows([row]):
                        self._park_row(row, error)

    def mark_acknowledged(self, rows: list[OutboxRecord]) -> None:
        self.published += rows

    def mark_rejected(self, partition: int, rows: list[OutboxRecord], error: str) -> None:
        """Handle a permanent error: bisect the batch, or park it if it is a single row."""
        if len(rows) > 1:
            middle = len(rows) // 2
            self._queues[partition].extendleft([rows[middle:], rows[:middle]])
            return
        self._park_row(rows[0], error)

    def mark_retriable_failure(self, partition: int, error: str) -> None:
        """Leave the partition's unacknowledged rows in the outbox for a later batch."""
        self._queues[partition].clear()
        self.retriable_error = error

    def _park_row(self, row: OutboxRecord, error: str) -> None:
        self.parked[error].append(row)
        if row.key is not None:
            self._parked_keys.add(row.key)

    def _exclude_blocked_rows(self, rows: list[OutboxRecord]) -> list[OutboxRecord]:
        if not self._parked_keys:
            return rows
        self.held += [row for row in rows if row.key in self._parked_keys]
        return [row for row in rows if row.key not in self._parked_keys]


def estimate_batch_bytes(rows: Sequence[OutboxRecord]) -> int:
    """Return an upper bound on the encoded size of the rows."""
    return sum([row.size for row in rows]) + len(rows) * RECORD_OVERHEAD_BYTES


def _count_rows_within(rows: Sequence[OutboxRecord], max_bytes: int) -> int:
    for row_count, row in enumerate(rows):
        max_bytes -= row.size + RECORD_OVERHEAD_BYTES
        if max_bytes < 0:
            return row_count
    return len(rows)
