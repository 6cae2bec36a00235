"""The consumer in FastStream and asyncpg, with one transaction per sign-in.

It shares the decoder, the linking rule, the events and the log entries with user-activity.
"""

import os
from collections.abc import Sequence
from typing import Any

import uvloop
from asyncpg import Connection
from faststream import AckPolicy, FastStream
from faststream.kafka import KafkaBroker, KafkaMessage
from msgspec.structs import astuple

from benchmarks.peers.asyncpg_pool import create_pool
from consumer import telemetry
from consumer.decoding import decode_record
from consumer.idempotency import KEY_PREFIX
from consumer.messages import SignInMessage
from consumer.settings import CONSUMER_GROUP_ID, SIGN_IN_TOPIC
from consumer.transaction import get_outcome_before_rule
from runtime.telemetry.tracing import start_spans
from sessions import events
from sessions.linking import apply_sign_in
from sessions.models import (
    DeviceState,
    EndedView,
    Outcome,
    Owner,
    Revocations,
    Session,
    SessionEndReason,
    SignIn,
    StaleGuard,
)
from sql.outbox import OutboxMessage

# Offsets are stored and committed once per batch. Batches were measured to be faster than `max_workers=6`.
MAX_BATCH_RECORDS = 500

# This statement also takes the erasure lock, which saves a round trip.
_INSERT_KEY_SQL = """
INSERT INTO user_activity.idempotency_keys (key) VALUES ($1) ON CONFLICT DO NOTHING
RETURNING pg_advisory_xact_lock_shared(hashtext('user_activity'), hashtext('erasure'))
"""
_LOCK_ACTIVE_SESSION_SQL = """
SELECT id::text, anonymous_id::text, user_id::text, created_at, last_activity_at, linked_at, last_sign_in_at,
       link_message_id, ended_at
FROM user_activity.sessions WHERE anonymous_id = $1 AND status = 'Active' FOR UPDATE
"""
_LOCK_DEVICE_SQL = "SELECT pg_advisory_xact_lock_shared(hashtext('user_activity.device'), hashtext($1))"
# The outer joins return the time and the revocations even for a device that has no owner.
_SELECT_STATE_SQL = """
SELECT clock_timestamp() AS database_time,
       (SELECT signed_out_at FROM user_activity.sign_outs WHERE user_id = $2 AND anonymous_id = $1),
       (SELECT erased_at FROM user_activity.erased_users WHERE user_hash = sha256(uuid_send($2))),
       latest_link.linked_at,
       greatest(latest_link.signed_in_at, latest_skipped.signed_in_at) AS signed_in_at,
       CASE WHEN latest_link.user_id IS NULL OR latest_skipped.signed_in_at > latest_link.signed_in_at
            THEN latest_skipped.user_id ELSE latest_link.user_id END::text AS owner_id
FROM (SELECT) single_row LEFT JOIN (
    SELECT user_id, linked_at, coalesce(last_sign_in_at, linked_at) AS signed_in_at
    FROM user_activity.sessions WHERE anonymous_id = $1 AND linked_at IS NOT NULL ORDER BY linked_at DESC LIMIT 1
) latest_link ON true LEFT JOIN (
    SELECT user_id, signed_in_at FROM user_activity.skipped_sign_ins WHERE anonymous_id = $1
    ORDER BY (signed_in_at, was_latest) DESC LIMIT 1
) latest_skipped ON true
"""
_UPSERT_SKIPPED_SIGN_IN_SQL = """
INSERT INTO user_activity.skipped_sign_ins AS stored
    (anonymous_id, user_id, signed_in_at, message_id, outcome, was_latest) VALUES ($1, $2, $3, $4, $5, $6)
ON CONFLICT (anonymous_id, user_id) DO UPDATE SET signed_in_at = $3, message_id = $4, outcome = $5, was_latest = $6
WHERE stored.signed_in_at < $3
"""
_UPSERT_OFFSET_SQL = """
INSERT INTO user_activity.consumer_offsets (partition, next_offset) VALUES ($1, $2)
ON CONFLICT (partition) DO UPDATE SET next_offset = $2, updated_at = now()
"""
# In the next two statements, $1 to $5 are the values of `_get_link_parameters`.
_UPDATE_LINK_SQL = """
UPDATE user_activity.sessions SET user_id = $2, linked_at = $3, last_sign_in_at = $4, link_message_id = $5
WHERE id = $1
"""
_REPLACE_SESSION_SQL = """
WITH predecessor AS (
    UPDATE user_activity.sessions SET status = 'Inactive', ended_at = $3, duration = last_activity_at - created_at
    WHERE id = $6 RETURNING anonymous_id, device_user_agent, device_ip_address
)
INSERT INTO user_activity.sessions (
    anonymous_id, device_user_agent, device_ip_address,
    id, user_id, created_at, last_activity_at, linked_at, last_sign_in_at, link_message_id
)
SELECT *, $1, $2, $3, $3, $3, $4, $5 FROM predecessor
"""
_END_VIEWS_SQL = """
UPDATE user_activity.property_object_views
SET status = 'Inactive', ended_at = $2, duration = last_activity_at - created_at
WHERE session_id = $1 AND status = 'Active' RETURNING id::text, property_object_id::text, created_at, duration
"""
_INSERT_OUTBOX_ROW_SQL = "INSERT INTO user_activity.outbox (topic, key, payload, headers) VALUES ($1, $2, $3, $4)"


async def main() -> None:
    kafka_prefix = os.environ["UA_KAFKA_PREFIX"]
    broker = KafkaBroker(os.environ["UA_KAFKA_BOOTSTRAP_SERVERS"], logger=None)
    pool = await create_pool(connection_count=1)

    @broker.subscriber(
        kafka_prefix + SIGN_IN_TOPIC,
        group_id=kafka_prefix + CONSUMER_GROUP_ID,
        auto_offset_reset="earliest",
        ack_policy=AckPolicy.NACK_ON_ERROR,
        decoder=_skip_decoding,
        batch=True,
        max_records=MAX_BATCH_RECORDS,
    )
    async def handle_batch(batch: KafkaMessage) -> None:
        async with pool.acquire() as connection:
            for record in batch.raw_message:
                await _process_message(connection, decode_record(record))
            next_offsets = {record.partition: record.offset + 1 for record in batch.raw_message}
            await connection.executemany(_UPSERT_OFFSET_SQL, next_offsets.items())

    await FastStream(broker, logger=None).run()


async def _skip_decoding(message: Any) -> None:
    """Replaces FastStream's decoder, because `decode_record` reads the raw records."""


async def _process_message(connection: Connection, message: SignInMessage) -> None:
    with start_spans("consume", [message.traceparent]) as (traceparent,):
        message.traceparent = traceparent
        telemetry.log_consumed([message])
        outcome = get_outcome_before_rule(message)
        if outcome is None:
            async with connection.transaction():
                outcome = await _apply_message(connection, message, traceparent)
        telemetry.record_outcomes([message], [outcome])


async def _apply_message(connection: Connection, message: SignInMessage, traceparent: str) -> Outcome:
    assert message.anonymous_id
    assert message.user_id
    is_new_key = await connection.fetchrow(_INSERT_KEY_SQL, KEY_PREFIX + message.id)
    if not is_new_key:
        return Outcome.SKIPPED_DUPLICATE
    session_row = await connection.fetchrow(_LOCK_ACTIVE_SESSION_SQL, message.anonymous_id)
    if session_row is None:
        await connection.execute(_LOCK_DEVICE_SQL, message.anonymous_id)

    state = await connection.fetchrow(_SELECT_STATE_SQL, message.anonymous_id, message.user_id)
    device = DeviceState(
        active_session=Session(**session_row) if session_row else None,
        owner=Owner(user_id=state["owner_id"], signed_in_at=state["signed_in_at"]) if state["owner_id"] else None,
        last_linked_at=state["linked_at"],
    )
    sign_in = SignIn(
        anonymous_id=message.anonymous_id,
        user_id=message.user_id,
        signed_in_at=message.signed_in_at,
        message_id=message.id,
    )
    revocations = Revocations(signed_out_at=state["signed_out_at"], erased_at=state["erased_at"])
    result = apply_sign_in(
        device, sign_in, revocations=revocations, guard=StaleGuard.SIGN_IN_TIME, database_time=state["database_time"]
    )
    if result.skipped_sign_in:
        await connection.execute(_UPSERT_SKIPPED_SIGN_IN_SQL, *astuple(result.skipped_sign_in))
    session = result.device.active_session
    if session is None or session is device.active_session:
        return result.outcome

    context = events.EventContext(
        correlation_id=message.correlation_id, traceparent=traceparent, tracestate=message.tracestate
    )
    if result.ended_session:
        await _switch_user(connection, result.ended_session, session, context)
    else:
        await connection.execute(_UPDATE_LINK_SQL, *_get_link_parameters(session))
        if result.outcome is Outcome.LINKED:
            await _insert_outbox_rows(connection, [events.build_session_linked_event(session, context)])
    return result.outcome


async def _switch_user(
    connection: Connection, ended_session: Session, successor: Session, context: events.EventContext
) -> None:
    view_rows = await connection.fetch(_END_VIEWS_SQL, ended_session.id, ended_session.ended_at)
    await connection.execute(_REPLACE_SESSION_SQL, *_get_link_parameters(successor), ended_session.id)
    messages = [events.build_view_ended_event(ended_session, EndedView(**row), context) for row in view_rows]
    messages.append(events.build_session_ended_event(ended_session, SessionEndReason.USER_SWITCHED, context))
    await _insert_outbox_rows(connection, messages)


def _get_link_parameters(session: Session) -> tuple[object, ...]:
    return session.id, session.user_id, session.linked_at, session.last_sign_in_at, session.link_message_id


async def _insert_outbox_rows(connection: Connection, messages: Sequence[OutboxMessage]) -> None:
    rows = [(message.topic, message.key, message.payload, message.headers_json.decode()) for message in messages]
    await connection.executemany(_INSERT_OUTBOX_ROW_SQL, rows)


if __name__ == "__main__":
    uvloop.run(main())
