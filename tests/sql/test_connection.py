"""Timeouts of a connection, the choice of its host, and the errors after which `Database` keeps it."""

from contextlib import closing

import psycopg
import pytest

from scripts.stack.child import wait_until
from sql.connection import open_connection
from sql.database import Database
from sql.errors import ConcurrentUpdateError, NotPrimaryError, ResponseTimeoutError, is_retriable
from tests.support.proxy import ProxyMode, build_multi_host_url

SHORT_TIMEOUT_SECONDS = 0.2


def get_backend_pid(database):
    with database.use_connection() as connection:
        return connection.execute("SELECT pg_backend_pid()").fetchone()[0]


def insert_session_and_raise(database, error):
    with database.begin_transaction() as connection:
        connection.execute("INSERT INTO user_activity.sessions (anonymous_id) VALUES (gen_random_uuid())")
        raise error


def test_concurrent_update_error_rolls_back_and_keeps_connection(db):
    backend_pid = get_backend_pid(db.database)
    with pytest.raises(ConcurrentUpdateError):
        insert_session_and_raise(db.database, ConcurrentUpdateError())
    assert get_backend_pid(db.database) == backend_pid
    with db.database.use_connection() as connection:
        assert connection.execute("SELECT FROM user_activity.sessions").rowcount == 0


def test_operational_error_replaces_connection(db):
    backend_pid = get_backend_pid(db.database)
    with pytest.raises(psycopg.OperationalError):
        insert_session_and_raise(db.database, psycopg.OperationalError())
    assert get_backend_pid(db.database) != backend_pid


def test_wait_honors_timeout_argument_and_keeps_connection(empty_db):
    # If `wait` ignored its argument, the response timeout would expire instead and close the connection.
    with closing(open_connection(empty_db.url, "test", response_timeout_seconds=5)) as connection:
        assert list(connection.notifies(timeout=SHORT_TIMEOUT_SECONDS)) == []
        assert connection.execute("SELECT 1").fetchone() == (1,)


def test_wait_cancels_statement_and_closes_connection_after_response_timeout(empty_db):
    with closing(open_connection(empty_db.url, "test", response_timeout_seconds=SHORT_TIMEOUT_SECONDS)) as connection:
        with pytest.raises(ResponseTimeoutError, match=f"timed out after {SHORT_TIMEOUT_SECONDS} s"):
            connection.execute("SELECT pg_sleep(600)")
        assert not connection.is_usable
        wait_until("the connection to close", lambda: connection.closed)
    sleeping_backends = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
    wait_until("the statement to be cancelled", lambda: not empty_db.count_rows(sleeping_backends), timeout_seconds=10)


def test_database_replaces_idle_connection_after_another_connection_switches_hosts(db, proxy):
    url = build_multi_host_url(proxy.url, db.url)
    with closing(Database(url, "test")) as database:
        backend_pid = get_backend_pid(database)
        proxy.mode = ProxyMode.DISCONNECT
        open_connection(url, "test", response_timeout_seconds=None).close()

        assert get_backend_pid(database) != backend_pid


def test_database_keeps_connection_after_another_connection_to_only_host_fails(db):
    backend_pid = get_backend_pid(db.database)
    with pytest.raises(psycopg.OperationalError):
        open_connection(db.url.replace(db.name, "missing"), "test", response_timeout_seconds=None)

    assert get_backend_pid(db.database) == backend_pid


def test_open_connection_rejects_read_only_server_when_url_requires_writes(empty_db):
    empty_db.execute(f"ALTER DATABASE {empty_db.name} SET default_transaction_read_only = on")
    open_connection(empty_db.url, "test", response_timeout_seconds=None).close()

    with pytest.raises(NotPrimaryError):
        open_connection(f"{empty_db.url}?target_session_attrs=read-write", "test", response_timeout_seconds=None)


def test_transaction_id_wraparound_error_is_retriable():
    assert is_retriable(psycopg.errors.lookup("54000")())
