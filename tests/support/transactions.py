"""Runs application code in transactions that a test controls."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from types import SimpleNamespace

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from api.tracker.operations import TrackerOperations, TrackerRequest
from api.tracker.pool import DatabaseLease
from api.tracker.rate_limit import SessionRateLimiter
from sessions.events import EventContext
from sessions.models import SignIn, StaleGuard
from sql.database import Database
from sql.errors import ConcurrentUpdateError
from tests.support.batches import LOCK_TIMEOUT_SECONDS

MAX_ATTEMPTS = 5


def start_blocked_transaction(db, operation, *arguments, **options):
    """Call `operation(connection, ...)` on another thread and connection. Return its future once it waits for a lock.

    The transaction is retried after a `ConcurrentUpdateError`, as the application's are.
    """

    @retry(retry=retry_if_exception_type(ConcurrentUpdateError), stop=stop_after_attempt(MAX_ATTEMPTS), reraise=True)
    def run_transaction():
        with (
            closing(Database(db.url, "test")) as database,
            database.begin_transaction(lock_timeout_seconds=LOCK_TIMEOUT_SECONDS) as connection,
        ):
            return operation(connection, *arguments, **options)

    executor = ThreadPoolExecutor(1)
    future = executor.submit(run_transaction)
    executor.shutdown(wait=False)
    db.wait_until_blocked()
    return future


def call_tracker(connection, operation, anonymous_id, user_id=None, signed_in_at=None, **options):
    """Call `operation`, a method of `TrackerOperations`, in the open transaction of `connection`."""
    database = SimpleNamespace(
        begin_transaction=lambda **_: nullcontext(connection), use_connection=lambda: nullcontext(connection)
    )
    sign_in = user_id and SignIn(
        anonymous_id=anonymous_id, user_id=user_id, signed_in_at=signed_in_at, is_from_token=True
    )
    request = TrackerRequest(
        anonymous_id=anonymous_id,
        sign_in=sign_in,
        user_agent=None,
        ip_address=None,
        context=EventContext(correlation_id="", traceparent=""),
    )
    operations = TrackerOperations(StaleGuard.SIGN_IN_TIME, SessionRateLimiter(sessions_per_minute=1))
    lease = DatabaseLease(database=database, lock_timeout_seconds=LOCK_TIMEOUT_SECONDS)
    return operation(operations, lease, request, **options)
