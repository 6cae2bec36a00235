"""Limits the share of time that a repeated query keeps the database busy."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

MAX_DELAY_SECONDS = 120


class DutyCycleLimiter:
    def __init__(self, max_busy_fraction: float) -> None:
        self._max_busy_fraction = max_busy_fraction
        self._recent_durations = deque([0.0], maxlen=2)

    @contextmanager
    def measure_query(self) -> Iterator[None]:
        started_at = time.monotonic()
        yield
        self._recent_durations.append(time.monotonic() - started_at)

    def get_delay_seconds(self) -> float:
        """Return the pause before the next query. One slow query, as after a lock wait, does not lengthen it."""
        return min(MAX_DELAY_SECONDS, min(self._recent_durations) / self._max_busy_fraction)
