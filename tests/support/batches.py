"""Runs the consumer's database transaction in the test process, without Kafka."""

import json

from consumer.decoding import decode_record
from consumer.messages import KafkaRecord
from consumer.transaction import apply_batch, get_sort_key
from sessions.models import StaleGuard
from sessions.queries import build_link_response, get_device_links

# Race tests hold a row lock on purpose, and the transaction must wait until they release it.
LOCK_TIMEOUT_SECONDS = 10


def build_record(value, headers=(), key=None, offset=0):
    """Return a record of partition 0. A dict `value` is serialized as JSON."""
    if isinstance(value, dict):
        value = json.dumps(value).encode()
    return KafkaRecord(topic="sign-ins", partition=0, offset=offset, key=key, value=value, headers=list(headers))


def apply_events(connection, *events, guard="sign-in-time", skip_locked=False):
    """Apply `events` as one batch in the open transaction of `connection`, and return the `BatchResult`."""
    messages = sorted((decode_record(build_record(event)) for event in events), key=get_sort_key)
    return apply_batch(connection, messages, StaleGuard(guard), skip_locked=skip_locked)


def apply_sign_ins(db, *events, guard="sign-in-time"):
    """Apply and commit `events` as one batch, and return their outcomes in the order of sign-in time."""
    with db.database.begin_transaction(lock_timeout_seconds=LOCK_TIMEOUT_SECONDS) as connection:
        return apply_events(connection, *events, guard=guard).outcomes


def get_link_response(db, anonymous_id, user_id=None):
    """Return the body with which the link endpoint would respond."""
    with db.database.use_connection() as connection:
        link = get_device_links(connection, [anonymous_id])[anonymous_id]
    return build_link_response(anonymous_id, link, user_id)


def read_outbox_events(db):
    """Return the parsed payload of each outbox row, in insertion order."""
    return [json.loads(row.payload) for row in db.execute("SELECT payload FROM outbox ORDER BY id")]
