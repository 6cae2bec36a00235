"""Reads dead letters from the outbox and from Kafka, and stores their states."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from enum import StrEnum
from itertools import chain
from typing import Any

import msgspec
from kafka import TopicPartition
from sqlalchemy import ARRAY, Text, bindparam, func, select
from sqlalchemy.dialects.postgresql import insert

from consumer.decoding import decode_record
from consumer.dlq.codec import FailedRecord, decode_dead_letter
from consumer.idempotency import find_processed_ids
from consumer.messages import Header, ProcessingError, SignInMessage
from consumer.settings import DEAD_LETTER_TOPIC
from runtime.errors import CommandError
from runtime.kafka.clients import REQUEST_TIMEOUT_MS, create_consumer
from runtime.kafka.settings import KafkaSettings
from sql.connection import Connection
from sql.database import Database
from sql.statements import Statement, equals_any
from sql.tables import dead_letter_states, outbox

TOPIC_PAGE_SIZE = 2000
OUTBOX_PAGE_SIZE = 100
POLL_TIMEOUT_MS = 100

# Receives the number of records read so far, and the total.
type ProgressCallback = Callable[[int, int], object]

_state = bindparam("state", type_=Text)
_UPSERT_STATES = Statement(
    insert(dead_letter_states)
    .from_select(["id", "state"], select(func.unnest(bindparam("ids", type_=ARRAY(Text))), _state))
    .on_conflict_do_update(index_elements=["id"], set_={"state": _state})
)
_SELECT_STATES = Statement(
    select(*dead_letter_states.c["id", "state"]).where(equals_any(dead_letter_states.c.id, "ids"))
)
_SELECT_OUTBOX_PAGE = Statement(
    select(outbox)
    .where(outbox.c.held == bindparam("held"), outbox.c.topic == DEAD_LETTER_TOPIC, outbox.c.id > bindparam("last_id"))
    .order_by(outbox.c.id)
    .limit(OUTBOX_PAGE_SIZE)
)


class DeadLetterState(StrEnum):
    OPEN = "open"
    APPLIED = "applied"
    DISMISSED = "dismissed"


class DeadLetter(msgspec.Struct, kw_only=True, gc=False):
    id: str
    message: SignInMessage  # The original record, decoded again.
    error: ProcessingError  # The error at the time of the failure.
    failed_at: datetime
    state: DeadLetterState = DeadLetterState.OPEN

    @property
    def position(self) -> str:
        return f"{self.message.record.partition}:{self.message.record.offset}"


def iterate_dead_letter_pages(
    database: Database, kafka_settings: KafkaSettings, on_progress: ProgressCallback = lambda *_: None
) -> Iterator[list[DeadLetter]]:
    """Yield every dead letter once. The outbox is read first, so a row that is published meanwhile is not missed."""
    seen_ids: set[str] = set()
    for page in chain(_read_from_outbox(database), _read_from_topic(kafka_settings, on_progress)):
        dead_letters = {dead_letter.id: dead_letter for dead_letter in page if dead_letter.id not in seen_ids}
        seen_ids.update(dead_letters)
        if dead_letters:
            with database.begin_transaction() as connection:
                _load_states(connection, dead_letters)
            yield list(dead_letters.values())


def set_dead_letter_state(connection: Connection, dead_letters: Sequence[DeadLetter], state: DeadLetterState) -> None:
    _UPSERT_STATES.execute(connection, ids=[dead_letter.id for dead_letter in dead_letters], state=state.value)


def _load_states(connection: Connection, dead_letters: dict[str, DeadLetter]) -> None:
    stored_states: dict[str, str] = dict(_SELECT_STATES.execute(connection, ids=list(dead_letters)).fetchall())
    processed_ids = find_processed_ids(connection, (dead_letter.message.id for dead_letter in dead_letters.values()))
    for dead_letter in dead_letters.values():
        if dead_letter.id in stored_states:
            dead_letter.state = DeadLetterState(stored_states[dead_letter.id])
        elif dead_letter.message.id in processed_ids:  # The identity service has sent the same MessageId again.
            dead_letter.state = DeadLetterState.APPLIED


def _read_from_outbox(database: Database) -> Iterator[list[DeadLetter]]:
    for held in (False, True):
        last_id = 0
        while True:
            with database.begin_transaction() as connection:
                rows = _SELECT_OUTBOX_PAGE.fetch_dicts(connection, held=held, last_id=last_id)
            if not rows:
                break
            last_id = rows[-1]["id"]
            yield [_convert_outbox_row(row) for row in rows]


def _read_from_topic(settings: KafkaSettings, on_progress: ProgressCallback) -> Iterator[list[DeadLetter]]:
    topic = settings.kafka_prefix + DEAD_LETTER_TOPIC
    timeout_seconds = REQUEST_TIMEOUT_MS / 1000
    with closing(create_consumer(settings, max_poll_records=TOPIC_PAGE_SIZE, fetch_max_wait_ms=50)) as consumer:
        end_offsets = _assign_from_beginning(consumer, topic)
        total_count = _count_remaining_records(consumer, end_offsets)
        deadline = time.monotonic() + timeout_seconds
        while remaining_count := _count_remaining_records(consumer, end_offsets):
            on_progress(total_count - remaining_count, total_count)
            records = list(chain.from_iterable(consumer.poll(POLL_TIMEOUT_MS).values()))
            if records:
                yield [_convert_kafka_record(record) for record in records]
                deadline = time.monotonic() + timeout_seconds
            elif time.monotonic() > deadline:
                raise CommandError(f"no records from {topic} within {timeout_seconds:.0f} s; {remaining_count} remain")


def _assign_from_beginning(consumer: Any, topic: str) -> dict[TopicPartition, int]:
    """Return the end offset of each partition."""
    partitions = [TopicPartition(topic, index) for index in consumer.partitions_for_topic(topic)]
    if not partitions:
        raise CommandError(
            f"topic {topic} does not exist, or the principal lacks the Describe ACL: run `user-activity topics create`"
        )
    consumer.assign(partitions)
    for partition, offset in consumer.beginning_offsets(partitions).items():
        consumer.seek(partition, offset)
    return dict(consumer.end_offsets(partitions))


def _count_remaining_records(consumer: Any, end_offsets: dict[TopicPartition, int]) -> int:
    return sum(
        max(0, end_offset - consumer.position(partition, REQUEST_TIMEOUT_MS))
        for partition, end_offset in end_offsets.items()
    )


def _convert_outbox_row(row: dict[str, Any]) -> DeadLetter:
    headers: list[Header] = [(name, text.encode()) for name, text in row["headers"].items()]
    return _build_dead_letter(decode_dead_letter(row["key"], row["payload"], headers), row["created_at"])


def _convert_kafka_record(record: Any) -> DeadLetter:
    failed_at = datetime.fromtimestamp(record.timestamp / 1000, UTC)
    return _build_dead_letter(decode_dead_letter(record.key, record.value, record.headers), failed_at)


def _build_dead_letter(failed_record: FailedRecord, failed_at: datetime) -> DeadLetter:
    record = failed_record.record
    # The id includes a digest, because offsets restart at 0 if the sign-in topic is recreated.
    digest = hashlib.sha256(record.value or b"").hexdigest()[:16]
    return DeadLetter(
        id=f"{record.partition}:{record.offset}:{digest}",
        message=decode_record(record),
        error=failed_record.error,
        failed_at=failed_at,
    )
