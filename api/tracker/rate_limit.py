"""Limits how many sessions one client address can start through one worker."""

import math
from http import HTTPStatus

from throttled import MemoryStore, RateLimiterType, Throttled, per_min

from api.problems import ProblemError

MAX_TRACKED_ADDRESSES = 20_000  # Above it, the least recently seen address is forgotten.


class SessionRateLimiter:
    def __init__(self, sessions_per_minute: int) -> None:
        self._sessions_per_minute = sessions_per_minute
        self._throttle = Throttled(
            using=RateLimiterType.GCRA.value,
            quota=per_min(sessions_per_minute),
            store=MemoryStore(options={"MAX_SIZE": MAX_TRACKED_ADDRESSES}),
        )

    def count_session(self, ip_address: str | None) -> None:
        """Raises `ProblemError` if the address is over its limit."""
        result = self._throttle.limit(ip_address or "unknown")
        if result.limited:
            raise ProblemError(
                status=HTTPStatus.TOO_MANY_REQUESTS,
                code="too-many-sessions",
                title="Слишком много новых сессий",
                reason=f"the client address exceeds UA_SESSIONS_PER_MINUTE ({self._sessions_per_minute})",
                headers={"Retry-After": str(math.ceil(result.state.retry_after))},
            )
