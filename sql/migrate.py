"""Applying the Alembic migrations."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from psycopg.errors import DeadlockDetected, LockNotAvailable
from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_random

from sql.connection import open_connection
from sql.database import get_schema_revision

LOCK_POLL_INTERVAL_SECONDS = 0.2
TABLE_LOCK_RETRY_LIMIT_SECONDS = 300

_BEGIN_LOCK_TRANSACTION_SQL = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 0"
_TRY_LOCK_SQL = "SELECT pg_try_advisory_xact_lock(hashtext('user_activity'), hashtext('migrate'))"


def apply_migrations(
    url: str, *, on_lock_retry: Callable[[], None] = lambda: None, target_revision: str = "head"
) -> str:
    """Apply the missing migrations, and return the schema's revision. Concurrent calls run one after another."""
    head_revision = str(ScriptDirectory.from_config(_build_alembic_config(None)).get_current_head())
    retrying = Retrying(
        retry=retry_if_exception_type((LockNotAvailable, DeadlockDetected)),
        wait=wait_random(0.5, 2),
        stop=stop_after_delay(TABLE_LOCK_RETRY_LIMIT_SECONDS),
        before_sleep=lambda _: on_lock_retry(),
        reraise=True,
    )
    with closing(open_connection(url, "migrate", response_timeout_seconds=None)) as lock_connection:
        lock_connection.execute(_BEGIN_LOCK_TRANSACTION_SQL)
        # The lock is polled, because a statement that waits for it would deadlock with CREATE INDEX CONCURRENTLY.
        while lock_connection.execute(_TRY_LOCK_SQL).fetchone() != (True,):
            time.sleep(LOCK_POLL_INTERVAL_SECONDS)
        if (get_schema_revision(lock_connection) or "") < head_revision:
            retrying(_run_alembic_upgrade, url, target_revision)
        # End the transaction first: its catalog cache can still report that the `user_activity` schema does not exist.
        lock_connection.execute("COMMIT")
        return str(get_schema_revision(lock_connection))


def print_migration_sql() -> None:
    command.upgrade(_build_alembic_config(None), "head", sql=True)


def _run_alembic_upgrade(url: str, target_revision: str) -> None:
    engine = create_engine(
        "postgresql+psycopg://",
        creator=lambda: open_connection(url, "migrate", response_timeout_seconds=None, autocommit=False),
        poolclass=NullPool,
    )
    try:
        with engine.connect() as connection:
            command.upgrade(_build_alembic_config(connection), target_revision)
    except DBAPIError as error:
        raise error.orig or error from None


def _build_alembic_config(connection: Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    script_location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", script_location.replace("%", "%%"))  # ConfigParser interpolates `%`.
    return config
