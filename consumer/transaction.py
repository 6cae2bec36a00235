"""The statements of one batch's transaction: idempotency keys, session changes, events and dead letters."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from consumer.dlq.codec import encode_dead_letter
from consumer.idempotency import insert_new_keys
from consumer.messages import SignInMessage
from runtime.telemetry.tracing import start_spans
from sessions.events import EventContext
from sessions.linking import apply_sign_in
from sessions.locking import DeviceLocks, LockMode, lock_devices
from sessions.models import Outcome, SignIn, StaleGuard
from sessions.queries import read_sign_in_state
from sessions.unit_of_work import SessionUnitOfWork
from sql.connection import Connection
from sql.outbox import insert_messages

_MIN_TIMESTAMP = datetime.min.replace(tzinfo=UTC)


class BatchResult(NamedTuple):
    stored_messages: list[SignInMessage]
    outcomes: list[Outcome]  # One for each stored message.
    locked_messages: list[SignInMessage]  # Not stored, because another transaction has locked their session.


def get_sort_key(message: SignInMessage) -> datetime:
    """A batch is applied in order of sign-in time."""
    return message.signed_in_at or _MIN_TIMESTAMP


def apply_batch(
    connection: Connection, messages: Sequence[SignInMessage], guard: StaleGuard, *, skip_locked: bool = False
) -> BatchResult:
    """Apply the messages as if one at a time, in the given order.

    Without `skip_locked` it waits for locked sessions, and raises `ConcurrentUpdateError` if it must be retried.
    """
    anonymous_ids = {str(message.anonymous_id) for message in messages if not get_outcome_before_rule(message)}
    locks = lock_devices(connection, anonymous_ids, LockMode.SHARED, skip_locked=skip_locked)
    stored_messages = [message for message in messages if message.anonymous_id not in locks.skipped_ids]
    locked_messages = [message for message in messages if message.anonymous_id in locks.skipped_ids]
    parents = [message.traceparent for message in stored_messages]
    tracestates = [message.tracestate for message in stored_messages]
    with (
        start_spans("process", parents, tracestates=tracestates) as traceparents,
        start_spans("storage", traceparents, "CLIENT", tracestates=tracestates),
    ):
        outcomes = _store_sign_ins(connection, stored_messages, traceparents, locks, guard)
        dead_letters = [
            encode_dead_letter(message.record, message.error) for message in stored_messages if message.error
        ]
        insert_messages(connection, dead_letters)
    return BatchResult(stored_messages=stored_messages, outcomes=outcomes, locked_messages=locked_messages)


def get_outcome_before_rule(message: SignInMessage) -> Outcome | None:
    """Return None if the message reaches the linking rule.

    Any other message stores no idempotency key, so a corrected one with the same `MessageId` is applied.
    """
    if message.error:
        return Outcome.FAILED
    if not message.is_sign_in:
        return Outcome.SKIPPED_OTHER_EVENT
    return None if message.anonymous_id else Outcome.SKIPPED_NO_CORRELATION


def _store_sign_ins(
    connection: Connection,
    messages: list[SignInMessage],
    traceparents: list[str],
    locks: DeviceLocks,
    guard: StaleGuard,
) -> list[Outcome]:
    items = [get_outcome_before_rule(message) or _convert_to_sign_in(message) for message in messages]
    sign_ins = [item for item in items if isinstance(item, SignIn)]
    new_message_ids = insert_new_keys(connection, {str(sign_in.message_id) for sign_in in sign_ins})
    state = read_sign_in_state(
        connection, [sign_in for sign_in in sign_ins if sign_in.message_id in new_message_ids], locks
    )
    unit_of_work = SessionUnitOfWork()
    outcomes = []
    for message, item, traceparent in zip(messages, items, traceparents, strict=True):
        if isinstance(item, Outcome):
            outcomes.append(item)
        elif message.id not in new_message_ids:
            outcomes.append(Outcome.SKIPPED_DUPLICATE)
        else:
            new_message_ids.remove(message.id)
            device = state.devices[item.anonymous_id]
            revocations = state.revocations[item.anonymous_id, item.user_id]
            result = apply_sign_in(
                device, item, revocations=revocations, guard=guard, database_time=locks.database_time
            )
            context = EventContext(
                correlation_id=message.correlation_id, traceparent=traceparent, tracestate=message.tracestate
            )
            unit_of_work.add_result(device, result, context)
            state.devices[item.anonymous_id] = result.device
            outcomes.append(result.outcome)
    unit_of_work.flush_changes(connection)
    return outcomes


def _convert_to_sign_in(message: SignInMessage) -> SignIn:
    assert message.anonymous_id
    assert message.user_id
    return SignIn(
        anonymous_id=message.anonymous_id,
        user_id=message.user_id,
        signed_in_at=message.signed_in_at,
        message_id=message.id,
    )
