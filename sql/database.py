"""A reconnecting database handle, and the settings of every transaction.

Nothing relies on state in the server's session (no SET without LOCAL, no session locks), so a transaction pooler works.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg
from psycopg.errors import LockNotAvailable

from sql.connection import Connection, open_connection
from sql.errors import SchemaOutdatedError, is_retriable

MIN_SCHEMA_REVISION = "0004"

# Every statement is designed as an index lookup. The planner settings keep it one when statistics are stale, as those
# of a queue table always are. The idle timeout releases the locks of a suspended process.
_BEGIN_TRANSACTION_SQL = """
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_hashjoin = off;
SET LOCAL enable_mergejoin = off; SET LOCAL jit = off; SET LOCAL TimeZone = 'UTC';
SET LOCAL idle_in_transaction_session_timeout = '30s';
SET LOCAL lock_timeout = {lock_timeout_ms:.0f}; SET LOCAL statement_timeout = {statement_timeout_ms:.0f}
"""


def get_schema_revision(connection: Connection) -> str | None:
    """Return the applied migration revision, or None before the first migration."""
    if connection.execute("SELECT to_regclass('user_activity.alembic_version')").fetchone() == (None,):
        return None
    row = connection.execute("SELECT version_num FROM user_activity.alembic_version").fetchone()
    return row[0] if row else None


class Database:
    """One connection for one thread. It is opened on demand, and closed after an error that concerns the server."""

    def __init__(self, url: str, application_name: str, *, response_timeout_seconds: float = 15) -> None:
        self._url = url
        self._application_name = application_name
        self._response_timeout_seconds = response_timeout_seconds
        self._connection: Connection | None = None

    @contextmanager
    def use_connection(self) -> Iterator[Connection]:
        """Yield the connection in autocommit mode. Raises `SchemaOutdatedError` if a migration is missing."""
        try:
            if self._connection is not None and self._connection.is_host_replaced:
                self.close()  # Otherwise the next statement could wait for the whole response timeout.
            if self._connection is None or not self._connection.is_usable:
                self._connection = open_connection(
                    self._url, self._application_name, response_timeout_seconds=self._response_timeout_seconds
                )
                self._check_schema(self._connection)
            yield self._connection
        except BaseException as error:
            if _requires_reconnect(error):
                self.close()
            raise

    @contextmanager
    def begin_transaction(self, *, lock_timeout_seconds: float = 1, commit: bool = True) -> Iterator[Connection]:
        """Yield the connection in a transaction, which is rolled back on an error or if `commit` is false."""
        with self.use_connection() as connection:
            begin_sql = _BEGIN_TRANSACTION_SQL.format(
                lock_timeout_ms=lock_timeout_seconds * 1000, statement_timeout_ms=connection.statement_timeout_ms
            )
            try:
                connection.execute_on_primary(begin_sql)
                yield connection
                connection.execute("COMMIT" if commit else "ROLLBACK")
            except Exception:
                with suppress(psycopg.Error):
                    connection.execute("ROLLBACK")
                raise

    def check_readiness(self) -> None:
        """Raises `psycopg.Error` if the server is unavailable or a standby, or if its schema is outdated."""
        with self.begin_transaction() as connection:
            self._check_schema(connection)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _check_schema(self, connection: Connection) -> None:
        revision = get_schema_revision(connection)
        if revision is None or revision < MIN_SCHEMA_REVISION:
            raise SchemaOutdatedError(revision, MIN_SCHEMA_REVISION)


def _requires_reconnect(error: BaseException) -> bool:
    if not isinstance(error, Exception):
        return True  # A signal or a gevent timeout interrupted the protocol at an unknown point.
    return is_retriable(error) and not isinstance(error, LockNotAvailable)
