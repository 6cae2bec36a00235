"""Consumes published records and notes when they were received."""

import time
from dataclasses import dataclass

from confluent_kafka import Consumer, Message

from runtime.errors import CommandError

RECEIVE_TIMEOUT_SECONDS = 90


@dataclass(frozen=True, kw_only=True, slots=True)
class ReceivedBatch:
    received_at: float  # A value of `time.perf_counter()`.
    records: list[Message]


def consume_records(kafka_consumer: Consumer, record_count: int, *, batch_size: int) -> list[ReceivedBatch]:
    """Consume `record_count` records. Use a `batch_size` of 1 to measure the latency of each record.

    Raises `CommandError` if no record is received for `RECEIVE_TIMEOUT_SECONDS`.
    """
    batches = []
    remaining_count = record_count
    while remaining_count:
        records = kafka_consumer.consume(min(batch_size, remaining_count), RECEIVE_TIMEOUT_SECONDS)
        if not records:
            raise CommandError(f"no records received within {RECEIVE_TIMEOUT_SECONDS} s; {remaining_count} remain")
        batches.append(ReceivedBatch(received_at=time.perf_counter(), records=records))
        remaining_count -= len(records)
    return batches
