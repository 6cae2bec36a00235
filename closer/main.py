"""The closer's loop: one batch of each job in turn until none has work left, then a pause."""

import time
from contextlib import closing

import psycopg
from prometheus_client import Counter

from closer import jobs
from closer.settings import CloserSettings
from runtime.telemetry.logs import log_event
from runtime.worker import Worker
from sessions.guids import NIL_GUID
from sql.database import Database

SWEEP_INTERVAL_SECONDS = 30

_COUNTERS_BY_LOG_EVENT = {
    "sessions-ended": Counter("user_activity_closer_sessions_ended", "Sessions ended"),
    "stray-views-ended": Counter("user_activity_closer_stray_views_ended", "Open views of ended sessions, now ended"),
    "sessions-deleted": Counter("user_activity_closer_sessions_deleted", "Sessions deleted at the end of retention"),
}


class Closer:
    def __init__(self, settings: CloserSettings, database: Database) -> None:
        self._settings = settings
        self._database = database
        self._view_scan_cursor: str | None = None  # None between two scans of the open views.
        self._next_view_scan_time = 0.0

    def run_once(self) -> float:
        """Run one batch of each job, and return the delay in seconds before the next call."""
        with self._database.begin_transaction() as connection:
            ended_count = jobs.end_idle_sessions(connection, self._settings.idle_minutes)
        _record_job_result("sessions-ended", ended_count)

        if ended_count < jobs.BATCH_SIZE:  # A session that is both idle and too old ends as idle.
            with self._database.begin_transaction() as connection:
                ended_count = jobs.end_old_sessions(connection, self._settings.max_session_hours)
            _record_job_result("sessions-ended", ended_count)

        self._scan_open_views()

        with self._database.begin_transaction() as connection:
            deleted_count = jobs.delete_expired_sessions(connection, self._settings.retention_months)
        _record_job_result("sessions-deleted", deleted_count)

        has_more_work = jobs.BATCH_SIZE in (ended_count, deleted_count) or self._view_scan_cursor is not None
        return 0 if has_more_work else SWEEP_INTERVAL_SECONDS

    def _scan_open_views(self) -> None:
        if self._view_scan_cursor is None:
            if time.monotonic() < self._next_view_scan_time:
                return
            self._view_scan_cursor = NIL_GUID
            self._next_view_scan_time = time.monotonic() + SWEEP_INTERVAL_SECONDS
        with self._database.begin_transaction() as connection:
            result = jobs.end_orphaned_views(connection, self._view_scan_cursor)
        self._view_scan_cursor = result.next_cursor
        _record_job_result("stray-views-ended", result.ended_view_count)


def _record_job_result(event: str, row_count: int) -> None:
    if row_count:
        _COUNTERS_BY_LOG_EVENT[event].inc(row_count)
        log_event("info", event, count=row_count)


def run_closer(settings: CloserSettings) -> None:
    probe_database = Database(settings.database_url, "closer-probe", response_timeout_seconds=3)
    worker = Worker("closer", settings, retriable_errors=(psycopg.Error,), max_backoff_seconds=SWEEP_INTERVAL_SECONDS)
    worker.add_readiness_probe("postgresql", probe_database.check_readiness)
    with closing(Database(settings.database_url, "closer")) as database:
        worker.run_process(Closer(settings, database).run_once)
