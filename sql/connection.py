"""Connections to the primary server, with a client-side response timeout."""

import threading
import time
from contextlib import suppress
from typing import Any, override

import psycopg
from psycopg import ClientCursor, Cursor
from psycopg.abc import Params, PQGen
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict
from psycopg.errors import _WaitTimeout
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow

from sql.errors import NotPrimaryError, ResponseTimeoutError

CONNECT_TIMEOUT_SECONDS = 5
CANCEL_TIMEOUT_SECONDS = 2
STATEMENT_TIMEOUT_FRACTION = 0.8

# The server is queried, because PgBouncer caches the parameters on which libpq's `target_session_attrs` relies.
_SELECT_SERVER_ROLE_SQL = "SELECT pg_is_in_recovery(), current_setting('transaction_read_only')::boolean"

type _Address = tuple[Any, ...]


class _HostHistory:
    """The results of this process's connection attempts, from which its other connections benefit."""

    def __init__(self) -> None:
        self._failure_times: dict[_Address, float] = {}  # Only of addresses whose last attempt failed.
        self._last_connected_address: _Address = ()

    def record_failure(self, address: _Address) -> None:
        self._failure_times[address] = time.monotonic()

    def record_success(self, address: _Address) -> None:
        self._failure_times.pop(address, None)
        self._last_connected_address = address

    def get_failure_time(self, address: _Address) -> float:
        return self._failure_times.get(address, 0)

    def is_replaced(self, address: _Address) -> bool:
        return address in self._failure_times and address != self._last_connected_address


_host_history = _HostHistory()


class Connection(psycopg.Connection[TupleRow]):
    """Adds `response_timeout_seconds`, because `statement_timeout` cannot end a wait on an unresponsive server."""

    response_timeout_seconds: float | None = None
    address: _Address = ()
    prepared_names: frozenset[str] = frozenset()  # Of the `PreparedStatement`s that this connection has used.
    _is_closing = False

    @property
    def is_usable(self) -> bool:
        return not self.closed and not self._is_closing

    @property
    def statement_timeout_ms(self) -> float:
        """Below the response timeout, so that the server cancels a slow statement first. 0 disables it."""
        return (self.response_timeout_seconds or 0) * STATEMENT_TIMEOUT_FRACTION * 1000

    @property
    def is_host_replaced(self) -> bool:
        """Whether this connection's host has since failed, and the process has connected to another."""
        return _host_history.is_replaced(self.address)

    def execute_on_primary(self, sql: str, parameters: Params | None = None) -> Cursor[TupleRow]:
        """Execute one or more statements in one round trip, and return a cursor on the last result.

        Raises `NotPrimaryError` on a standby. A pooler can switch servers between any two transactions.
        """
        cursor = ClientCursor(self).execute(f"{sql}; SELECT pg_is_in_recovery()", parameters)
        if cursor.set_result(-1).fetchone() != (False,):
            raise NotPrimaryError(self)
        return cursor.set_result(-2)

    @override
    def wait[T](self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        if self._is_closing:
            raise psycopg.OperationalError("the connection is closed")
        if timeout is not None:
            return super().wait(gen, interval, timeout)  # The caller inside psycopg handles its own timeout.
        try:
            return super().wait(gen, interval, self.response_timeout_seconds)
        except _WaitTimeout:
            self.close()
            raise ResponseTimeoutError(self.response_timeout_seconds) from None

    @override
    def close(self) -> None:
        """Cancel a running statement first, in the background.

        A backend that waits for a synchronous standby does not notice a closed socket, so each reconnection would
        otherwise leave one more backend behind.
        """
        if not self.is_usable:
            return
        self._is_closing = True
        if self.pgconn.transaction_status == TransactionStatus.ACTIVE:
            threading.Thread(target=self._cancel_and_close, daemon=True).start()
        else:
            super().close()

    def _cancel_and_close(self) -> None:
        with suppress(psycopg.Error):
            self.cancel_safe(timeout=CANCEL_TIMEOUT_SECONDS)
        super().close()


def open_connection(
    url: str, application_name: str, *, response_timeout_seconds: float | None, autocommit: bool = True
) -> Connection:
    """Connect to the first primary among the URL's hosts, trying those that failed most recently last.

    A standby is never accepted, because it can return a device's previous owner. Raises `psycopg.OperationalError`.
    """
    defaults = {"application_name": f"user-activity-{application_name}", "connect_timeout": CONNECT_TIMEOUT_SECONDS}
    parameters: dict[str, Any] = defaults | conninfo_to_dict(url)
    requires_writes = parameters.get("target_session_attrs") == "read-write"
    attempts = conninfo_attempts(parameters | {"client_encoding": "utf8", "target_session_attrs": "any"})
    attempts.sort(key=lambda attempt: _host_history.get_failure_time(_get_address(attempt)))
    errors = []
    for attempt in attempts:
        address = _get_address(attempt)
        try:
            connection = _connect_to_primary(attempt, requires_writes=requires_writes)
        except BaseException as error:
            # A web request's timeout is shorter than `connect_timeout`, so an interrupted attempt is a failure too.
            _host_history.record_failure(address)
            if not isinstance(error, psycopg.OperationalError):
                raise
            errors.append(error)
        else:
            _host_history.record_success(address)
            connection.address = address
            connection.response_timeout_seconds = response_timeout_seconds
            connection.autocommit = autocommit
            return connection
    raise errors[0] if len(errors) == 1 else psycopg.OperationalError("; ".join(map(str, errors)))


def _connect_to_primary(parameters: dict[str, Any], *, requires_writes: bool) -> Connection:
    # A transaction pooler does not support psycopg's prepared statements.
    connection = Connection.connect(autocommit=True, prepare_threshold=None, **parameters)
    connection.response_timeout_seconds = CONNECT_TIMEOUT_SECONDS
    try:
        is_standby, is_read_only = connection.execute(_SELECT_SERVER_ROLE_SQL).fetchall()[0]
        if is_standby or (requires_writes and is_read_only):
            raise NotPrimaryError(connection)
    except BaseException:
        connection.close()
        raise
    return connection


def _get_address(parameters: dict[str, Any]) -> _Address:
    return parameters.get("host"), parameters.get("hostaddr"), parameters.get("port")
