"""The database connections that one worker's requests share. Requests that wait for locks cannot exhaust them."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

import gevent
import psycopg
from gevent.lock import Semaphore
from gevent.queue import LifoQueue
from psycopg.errors import LockNotAvailable

from api.problems import UnavailableError
from api.settings import REQUEST_TIMEOUT_SECONDS
from runtime.errors import format_error
from sql.connection import Connection
from sql.database import Database
from sql.errors import ConcurrentUpdateError, ResponseTimeoutError, is_retriable

POOL_SIZE = 8
MAX_LONG_LOCK_WAITS = POOL_SIZE // 2
SHORT_LOCK_TIMEOUT_SECONDS = 0.05
# A request's waits for locks, in this process and in PostgreSQL, end this long after it started. That is before
# `REQUEST_TIMEOUT_SECONDS`, because interrupting a statement closes its connection.
MAX_LOCK_WAIT_SECONDS = 2


class DatabaseLease(NamedTuple):
    """A connection of the pool, and how long its statements may wait for a lock."""

    database: Database
    lock_timeout_seconds: float

    def begin_transaction(self) -> AbstractContextManager[Connection]:
        return self.database.begin_transaction(lock_timeout_seconds=self.lock_timeout_seconds)


class DatabasePool:
    def __init__(self, database_url: str) -> None:
        self._idle_databases: LifoQueue[Database] = LifoQueue()
        for _ in range(POOL_SIZE):
            self._idle_databases.put(
                Database(database_url, "tracker", response_timeout_seconds=REQUEST_TIMEOUT_SECONDS)
            )
        self._device_mutexes: WeakValueDictionary[str, Semaphore] = WeakValueDictionary()
        self._long_lock_waits = Semaphore(MAX_LONG_LOCK_WAITS)

    def run_operation[T](self, anonymous_id: str, operation: Callable[[DatabaseLease], T]) -> T:
        """Call `operation`, possibly more than once. Raises `UnavailableError` on a database failure or a timeout.

        One device uses one connection at a time, and at most `MAX_LONG_LOCK_WAITS` connections wait long for a lock.
        """
        device_mutex = self._device_mutexes.setdefault(anonymous_id, Semaphore())
        lock_deadline = time.monotonic() + MAX_LOCK_WAIT_SECONDS
        # `gevent.Timeout` is not an `Exception`, so `Database` closes the connection that it interrupts.
        with gevent.Timeout(REQUEST_TIMEOUT_SECONDS, False), _acquire_before(device_mutex, lock_deadline):
            try:
                try:
                    return self._run_with_lease(operation, SHORT_LOCK_TIMEOUT_SECONDS)
                except LockNotAvailable:
                    with _acquire_before(self._long_lock_waits, lock_deadline):
                        remaining_seconds = lock_deadline - time.monotonic()
                        if remaining_seconds <= SHORT_LOCK_TIMEOUT_SECONDS:
                            raise
                        return self._run_with_lease(operation, remaining_seconds)
            except psycopg.Error as error:
                if is_retriable(error):
                    raise UnavailableError(format_error(error)) from None
                raise
        raise UnavailableError(format_error(ResponseTimeoutError(REQUEST_TIMEOUT_SECONDS)))

    def _run_with_lease[T](self, operation: Callable[[DatabaseLease], T], lock_timeout_seconds: float) -> T:
        database = self._idle_databases.get()
        try:
            return _run_with_retry(
                DatabaseLease(database=database, lock_timeout_seconds=lock_timeout_seconds), operation
            )
        except gevent.Timeout, ResponseTimeoutError:
            if lock_timeout_seconds == SHORT_LOCK_TIMEOUT_SECONDS:
                self._close_idle_connections()  # They lead to the same unresponsive server.
            raise
        finally:
            self._idle_databases.put(database)

    def _close_idle_connections(self) -> None:
        for database in self._idle_databases.queue:
            database.close()


@contextmanager
def _acquire_before(semaphore: Semaphore, deadline: float) -> Iterator[None]:
    if not semaphore.acquire(timeout=max(deadline - time.monotonic(), 0)):
        raise UnavailableError(f"the request waited {MAX_LOCK_WAIT_SECONDS} s behind requests that are blocked")
    try:
        yield
    finally:
        semaphore.release()


def _run_with_retry[T](lease: DatabaseLease, operation: Callable[[DatabaseLease], T]) -> T:
    has_reconnected = False  # The first failure can be a connection that was closed while it was idle.
    while True:
        try:
            return operation(lease)
        except ConcurrentUpdateError:
            continue
        except psycopg.Error as error:
            if has_reconnected or isinstance(error, LockNotAvailable) or not is_retriable(error):
                raise
            has_reconnected = True
