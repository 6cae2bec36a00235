"""Runs a worker's lookups over one connection. Lookups that arrive during a query share the next query.

Nothing is cached: a lookup's query always starts after the lookup was requested.
"""

import gevent
from gevent.event import AsyncResult, Event

from api.problems import UnavailableError
from api.settings import REQUEST_TIMEOUT_SECONDS
from runtime.errors import format_error
from sessions.models import DeviceLink
from sessions.queries import get_device_links
from sql.database import Database
from sql.errors import ResponseTimeoutError

BATCH_WINDOW_SECONDS = 0.01
QUERY_TIMEOUT_SECONDS = 2
MAX_ATTEMPTS = 2  # The first attempt can fail only because the connection was closed while it was idle.


class LinkLookupBatcher:
    def __init__(self, database_url: str) -> None:
        self._database = Database(database_url, "api", response_timeout_seconds=QUERY_TIMEOUT_SECONDS)
        self._pending_ids: set[str] = set()
        self._has_pending = Event()
        self._next_result: AsyncResult[dict[str, DeviceLink] | Exception] = AsyncResult()
        gevent.spawn(self._run_query_loop)

    def get_link(self, anonymous_id: str) -> DeviceLink:
        """Raises `UnavailableError` if the query fails or `REQUEST_TIMEOUT_SECONDS` elapses."""
        last_error: Exception | None = None
        with gevent.Timeout(REQUEST_TIMEOUT_SECONDS, False):
            for _ in range(MAX_ATTEMPTS):
                self._pending_ids.add(anonymous_id)
                self._has_pending.set()
                result = self._next_result.get()
                if isinstance(result, dict):
                    return result[anonymous_id]
                last_error = result
        raise UnavailableError(format_error(last_error or ResponseTimeoutError(REQUEST_TIMEOUT_SECONDS)))

    def _run_query_loop(self) -> None:
        while self._has_pending.wait():
            with gevent.Timeout(BATCH_WINDOW_SECONDS, False):
                gevent.idle()  # Requests that have already arrived join this query.
            self._has_pending.clear()
            anonymous_ids, self._pending_ids = self._pending_ids, set()
            result, self._next_result = self._next_result, AsyncResult()
            try:
                result.set(self._query_links(anonymous_ids))
            except Exception as error:
                result.set(error)

    def _query_links(self, anonymous_ids: set[str]) -> dict[str, DeviceLink]:
        # The timeout also covers connecting.
        with (
            gevent.Timeout(QUERY_TIMEOUT_SECONDS, ResponseTimeoutError(QUERY_TIMEOUT_SECONDS)),
            self._database.use_connection() as connection,
        ):
            return get_device_links(connection, anonymous_ids)
