"""The depth and age of the outbox, at a cost that does not grow with its size."""

import time

from sqlalchemy import ColumnElement, Float, ScalarSelect, case, cast, extract, func, literal, select
from sqlalchemy.dialects.postgresql import REGCLASS

from relay.duty_cycle import DutyCycleLimiter
from relay.queries import IS_PARKED, select_row_per_topic
from sql.database import Database
from sql.statements import Statement
from sql.tables import outbox

MAX_EXACT_COUNT = 100_000
MAX_BUSY_FRACTION = 0.03


def _count_up_to_limit(*conditions: ColumnElement[bool]) -> ScalarSelect[int]:
    rows = select(literal(1)).select_from(outbox).where(*conditions).limit(MAX_EXACT_COUNT).subquery()
    return select(func.count()).select_from(rows).scalar_subquery()


_counted = select(_count_up_to_limit().label("row_count")).cte("counted").prefix_with("MATERIALIZED")
_estimated_count = func.greatest(
    MAX_EXACT_COUNT, func.pg_stat_get_live_tuples(cast(literal(outbox.fullname), REGCLASS))
)
_first_rows = select_row_per_topic(outbox.c.created_at, is_last=False)
_oldest_age_seconds = cast(extract("epoch", func.now() - func.min(_first_rows.c.created_at)), Float)
_SELECT_OUTBOX_STATS = Statement(
    select(
        case((_counted.c.row_count < MAX_EXACT_COUNT, _counted.c.row_count), else_=_estimated_count),
        _count_up_to_limit(IS_PARKED),
        select(_oldest_age_seconds).scalar_subquery(),
    )
)


class OutboxMonitor:
    """Above `MAX_EXACT_COUNT`, `row_count` is PostgreSQL's estimate."""

    def __init__(self, database: Database) -> None:
        self.row_count = 0
        self.parked_count = 0
        self._oldest_row_time: float | None = None
        self._database = database
        self._duty_cycle = DutyCycleLimiter(MAX_BUSY_FRACTION)

    def get_oldest_age_seconds(self) -> float:
        """Return the age of the oldest row that is not held. It keeps rising if `refresh_stats` fails."""
        if self._oldest_row_time is None:
            return 0
        return max(0, time.monotonic() - self._oldest_row_time)

    def refresh_stats(self) -> float:
        """Return the minimum delay in seconds before the next refresh."""
        with self._database.begin_transaction() as connection, self._duty_cycle.measure_query():
            self.row_count, self.parked_count, age_seconds = _SELECT_OUTBOX_STATS.execute(connection).fetchall()[0]
        self._oldest_row_time = None if age_seconds is None else time.monotonic() - age_seconds
        return self._duty_cycle.get_delay_seconds()
