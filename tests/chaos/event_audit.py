"""Compares the events in Kafka with the state changes in the database."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import psycopg

from scripts.stack import external_client
from tests.chaos.failover import FailoverHistory
from tests.support.constants import SESSION_ENDED_TOPIC, SESSION_LINKED_TOPIC, VIEW_ENDED_TOPIC

# Each query returns the aggregate id and the user id of every state change that requires an event on the topic.
_SELECT_STATE_CHANGES_SQL_BY_TOPIC = {
    SESSION_LINKED_TOPIC: "SELECT id::text, user_id::text FROM sessions WHERE linked_at > created_at",
    SESSION_ENDED_TOPIC: "SELECT id::text, user_id::text FROM sessions WHERE status = 'Inactive'",
    VIEW_ENDED_TOPIC: """
        SELECT views.id::text, sessions.user_id::text
        FROM property_object_views views JOIN sessions ON sessions.id = views.session_id
        WHERE views.status = 'Inactive'
    """,
}

type _StateChange = tuple[str, str | None]  # The aggregate id and the user id.


class _Event(msgspec.Struct, rename="pascal"):
    message_id: str
    aggregate_id: str
    user_id: str | None


class _Publication(NamedTuple):
    message_id: str
    payload_hash: int
    is_possibly_lost: bool  # It was published while the standby lagged, so a failover can have lost its change.


@dataclass(kw_only=True)
class EventCounts:
    missing: int = 0
    unexpected: int = 0
    conflicting: int = 0
    lost_and_redone: int = 0
    lost_and_not_redone: int = 0


def audit_events(connection: psycopg.Connection, bootstrap_servers: str, history: FailoverHistory) -> EventCounts:
    counts = EventCounts()
    for topic, statement in _SELECT_STATE_CHANGES_SQL_BY_TOPIC.items():
        stored_changes = set(connection.execute(statement).fetchall())
        publications_by_change = _read_publications(bootstrap_servers, topic, history)
        counts.missing += len(stored_changes - publications_by_change.keys())
        for change, publications in publications_by_change.items():
            if change not in stored_changes:
                if all(publication.is_possibly_lost for publication in publications):
                    counts.lost_and_not_redone += 1
                else:
                    counts.unexpected += 1
            elif len(publications) > 1:
                _count_repeated_publications(publications, counts)
    return counts


def _count_repeated_publications(publications: list[_Publication], counts: EventCounts) -> None:
    """A redelivered event has the same payload. A redone change has other times, but the same `MessageId`."""
    message_ids = {publication.message_id for publication in publications}
    payload_hashes = {publication.payload_hash for publication in publications}
    lost_hashes = {publication.payload_hash for publication in publications if publication.is_possibly_lost}
    if len(message_ids) > 1 or len(payload_hashes - lost_hashes) > 1:
        counts.conflicting += 1
    elif len(payload_hashes) > 1:
        counts.lost_and_redone += 1


def _read_publications(
    bootstrap_servers: str, topic: str, history: FailoverHistory
) -> dict[_StateChange, list[_Publication]]:
    decoder = msgspec.json.Decoder(_Event)
    publications_by_change = defaultdict(list)
    for record in external_client.read_topic(bootstrap_servers, topic):
        payload = record.value() or b""
        event = decoder.decode(payload)
        _, published_at_ms = record.timestamp()
        publication = _Publication(
            message_id=event.message_id,
            payload_hash=hash(payload),
            is_possibly_lost=history.can_report_lost_commit(published_at_ms / 1000),
        )
        publications_by_change[event.aggregate_id, event.user_id].append(publication)
    return publications_by_change
