"""The lag of the whole consumer group, derived from `consumer_offsets`."""

import time
from collections.abc import Mapping

from sqlalchemy import Float, cast, extract, func, select

from sql.connection import Connection
from sql.statements import Statement
from sql.tables import consumer_offsets as offsets

_SELECT_PROGRESS = Statement(
    select(
        offsets.c.partition,
        func.coalesce(offsets.c.next_offset, 0).label("next_offset"),
        cast(
            extract("epoch", func.now() - func.coalesce(offsets.c.applied_through, offsets.c.created_at)), Float
        ).label("lag_seconds"),
        cast(extract("epoch", func.now() - offsets.c.updated_at), Float).label("seconds_since_update"),
    )
)


class LagMonitor:
    """The lag keeps rising between refreshes, so a failure to measure it cannot make it read low."""

    def __init__(self) -> None:
        self.stored_offsets: dict[int, int] = {}  # By partition.
        self.max_seconds_since_update = 0.0  # An assigned partition is updated about every second.
        self._applied_through = time.monotonic()

    def refresh_lag(self, connection: Connection) -> None:
        requested_at = time.monotonic()
        rows = _SELECT_PROGRESS.fetch_dicts(connection)
        self.stored_offsets = {row["partition"]: row["next_offset"] for row in rows}
        if rows:
            self._applied_through = requested_at - max(row["lag_seconds"] for row in rows)
            self.max_seconds_since_update = max(row["seconds_since_update"] for row in rows)

    def get_lag_seconds(self) -> float:
        """Return the age of the oldest `applied_through`. Without stored rows, it is the age of this monitor."""
        return max(0, time.monotonic() - self._applied_through)


def count_lag_records(end_offsets: Mapping[int, int], next_offsets: Mapping[int, int]) -> int:
    return sum(max(0, end_offset - next_offsets.get(partition, 0)) for partition, end_offset in end_offsets.items())
