"""Holds the messages of one assignment that are read but not yet stored, and isolates those that fail."""

import time
from contextlib import ExitStack
from itertools import chain

from psycopg.errors import LockNotAvailable

from consumer import telemetry
from consumer.deferred import DeferredMessages
from consumer.messages import ErrorCode, ProcessingError, SignInMessage
from consumer.offsets import OffsetConflictError, OffsetTracker
from consumer.transaction import apply_batch, get_sort_key
from runtime.bisection import BatchBisector
from runtime.errors import format_error
from runtime.escaping import escape_unprintable
from runtime.telemetry.logs import format_stack_frames, log_event
from sessions.models import StaleGuard
from sql.database import Database
from sql.errors import is_retriable

MAX_ATTEMPTS = 3
# Maximum duration of one `process_pending()` call, so that the main loop can poll Kafka and check for shutdown.
PROCESSING_TIME_LIMIT_SECONDS = 5
# Locked sessions are skipped without waiting. These timeouts apply to other locks, such as those on views.
LOCK_TIMEOUT_SECONDS = 1.0
RETRY_LOCK_TIMEOUT_SECONDS = 0.05


class BatchProcessor:
    """Its methods raise `psycopg.Error` if the database is unavailable, and `OffsetConflictError`."""

    def __init__(self, database: Database, guard: StaleGuard, offsets: OffsetTracker) -> None:
        self.offsets = offsets
        self.pending: list[SignInMessage] = []
        self.deferred = DeferredMessages()
        self._database = database
        self._guard = guard
        self._consume_spans = ExitStack()

    def add_messages(self, messages: list[SignInMessage]) -> None:
        """The caller must also update `offsets.read_positions`."""
        if not messages:
            return
        telemetry.start_consume_spans(messages, self._consume_spans)
        telemetry.log_consumed(messages)
        self.pending += messages

    def process_pending(self) -> None:
        """Store as many messages as possible within the time limit."""
        deadline = time.monotonic() + PROCESSING_TIME_LIMIT_SECONDS
        if not self.deferred.get_seconds_until_retry():
            self._process_messages(self.deferred.pop_messages(), deadline, RETRY_LOCK_TIMEOUT_SECONDS)
        messages, self.pending = self.pending, []
        self._process_messages(messages, deadline, LOCK_TIMEOUT_SECONDS)
        if not self.pending:
            self._consume_spans.close()

    def write_checkpoint(self) -> None:
        """Store the offset and `applied_through` of every assigned partition, even without new messages."""
        with self._database.begin_transaction() as connection:
            unstored_messages = chain(self.pending, self.deferred.messages)
            written_offsets = self.offsets.write_offsets(connection, self.offsets.stored_offsets, unstored_messages)
        self.offsets.confirm_commit(written_offsets)

    def close(self) -> None:
        """Abandon the unstored messages. They are read again, because no stored offset is past them."""
        self._consume_spans.close()

    def _defer_blocked_devices(self, messages: list[SignInMessage]) -> list[SignInMessage]:
        """Keep a device's messages in order. Return the messages of the other devices."""
        remaining_messages = []
        for message in messages:
            if self.deferred.has_device(message.anonymous_id):
                self.deferred.add_message(message)
            else:
                remaining_messages.append(message)
        return remaining_messages

    def _process_messages(self, messages: list[SignInMessage], deadline: float, lock_timeout_seconds: float) -> None:
        """Each message ends up stored, deferred or pending."""
        batches = BatchBisector(sorted(messages, key=get_sort_key))
        lock_error = None
        try:
            while batches and time.monotonic() < deadline:
                try:
                    self._commit_current_batch(
                        batches, RETRY_LOCK_TIMEOUT_SECONDS if lock_error else lock_timeout_seconds
                    )
                except LockNotAvailable as error:
                    lock_error = error
                    if not batches.split_batch():
                        self.deferred.add_message(batches.pop_batch()[0])
                except Exception as error:
                    if is_retriable(error) or isinstance(error, OffsetConflictError):
                        raise
                    if not batches.split_batch():
                        _record_failure(batches.current_batch[0], error)
        finally:
            self.pending = batches.list_remaining_items() + self.pending
        if batches and lock_error:
            raise lock_error  # So many messages are affected that a whole table is probably locked.

    def _commit_current_batch(self, batches: BatchBisector[SignInMessage], lock_timeout_seconds: float) -> None:
        batch = batches.current_batch
        if self.deferred.messages:
            batch[:] = self._defer_blocked_devices(batch)
        if not batch:
            batches.pop_batch()
            return
        later_messages = batches.list_remaining_items()[len(batch) :]
        with self._database.begin_transaction(lock_timeout_seconds=lock_timeout_seconds) as connection:
            result = apply_batch(connection, batch, self._guard, skip_locked=True)
            partitions = {message.record.partition for message in result.stored_messages}
            unstored_messages = chain(result.locked_messages, later_messages, self.pending, self.deferred.messages)
            written_offsets = self.offsets.write_offsets(connection, partitions, unstored_messages)
        self.offsets.confirm_commit(written_offsets)
        batches.pop_batch()
        for message in result.locked_messages:
            self.deferred.add_message(message)
        telemetry.record_outcomes(result.stored_messages, result.outcomes)


def _record_failure(message: SignInMessage, error: Exception) -> None:
    """Count a failed attempt. After `MAX_ATTEMPTS`, the next attempt stores the message as a dead letter."""
    if message.error:
        # Inserting the dead letter also failed. Re-raise, so that the offset is not committed.
        raise error
    message.attempt_count += 1
    if message.attempt_count < MAX_ATTEMPTS:
        telemetry.RETRIES.inc()
        return
    message.error = ProcessingError(code=ErrorCode.UNEXPECTED_ERROR, reason=escape_unprintable(format_error(error)))
    log_event("error", "unexpected-error", MessageId=message.id, frames=format_stack_frames(error))
