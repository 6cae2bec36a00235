"""Deletes expired rows. It has its own thread and connection, so that a failure delays no sign-in."""

import time
from typing import Any

from sqlalchemy import Column

from consumer import telemetry
from consumer.settings import ConsumerSettings
from runtime.errors import format_error
from runtime.telemetry.logs import log_event
from sql.connection import Connection
from sql.database import Database
from sql.statements import Statement, build_batch_delete, get_time_ago
from sql.tables import idempotency_keys, sign_outs, skipped_sign_ins

PURGE_INTERVAL_SECONDS = 60
PURGE_BATCH_SIZE = 5000


class PurgeJob:
    """Deletes the rows whose `timestamp_column` is older than `retention`, counted in `unit`."""

    def __init__(self, timestamp_column: Column[Any], retention: int, unit: str) -> None:
        self.table_name = str(timestamp_column.table.name)  # The log's encoder rejects subclasses of `str`.
        self._retention = retention
        self._statement = Statement(
            build_batch_delete(timestamp_column, get_time_ago(unit, "retention"), PURGE_BATCH_SIZE)
        )

    def delete_batch(self, connection: Connection) -> int:
        """Return the number of deleted rows."""
        return self._statement.execute(connection, retention=self._retention).rowcount


def create_purge_jobs(settings: ConsumerSettings) -> list[PurgeJob]:
    return [
        PurgeJob(idempotency_keys.c.created_at, settings.key_retention_days, "day"),
        PurgeJob(skipped_sign_ins.c.signed_in_at, settings.retention_months, "month"),
        PurgeJob(sign_outs.c.signed_out_at, settings.retention_months, "month"),
    ]


def run_purge_loop(settings: ConsumerSettings) -> None:
    database = Database(settings.database_url, "consumer-purge")
    jobs = create_purge_jobs(settings)
    while True:
        deleted_counts = [_run_batch(database, job) for job in jobs]
        if PURGE_BATCH_SIZE not in deleted_counts:
            database.close()
            time.sleep(PURGE_INTERVAL_SECONDS)


def _run_batch(database: Database, job: PurgeJob) -> int:
    try:
        with database.begin_transaction() as connection:
            return job.delete_batch(connection)
    except Exception as error:
        telemetry.PURGE_FAILURES.inc()
        log_event("warning", "purge-failed", table=job.table_name, error=format_error(error))
        return 0
