"""Workarounds for faults in kafka-python 3.0. Each has a test of the unpatched fault, which fails once it is fixed."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import kafka.record.memory_records
from kafka.consumer.fetcher import Fetcher
from kafka.coordinator.consumer import ConsumerCoordinator
from kafka.errors import Cancelled
from kafka.protocol.schemas.fields.struct import StructField

from runtime.kafka.record_batch import StreamingRecordBatch

MAX_POLL_BYTES = 4 << 20
RECORDS_PER_SIZE_CHECK = 8

_original_compile_decoder = StructField.compiled_decode_from
_original_append = Fetcher._append
_original_need_rejoin = ConsumerCoordinator.need_rejoin
_compile_lock = threading.Lock()
_thread_state = threading.local()


def apply_patches() -> None:
    """Patch kafka-python for the whole process. Further calls have no effect."""
    StructField.compiled_decode_from = _compile_decoder_with_lock
    kafka.record.memory_records.DefaultRecordBatch = StreamingRecordBatch
    Fetcher._append = _append_within_byte_limit
    Fetcher.PartitionRecords._contains_abort_marker = _contains_abort_marker
    ConsumerCoordinator.need_rejoin = _needs_rejoin
    logging.getLogger("kafka.net.manager").addFilter(_divert_bootstrap_record)
    for logger_name in ("kafka.cluster", "kafka.coordinator"):
        logging.getLogger(logger_name).addFilter(_is_not_cancellation)


@contextmanager
def capture_bootstrap_errors() -> Iterator[list[Exception]]:
    """Collect the connection errors of a bootstrap on this thread, instead of logging them.

    kafka-python raises a plain timeout for every bootstrap failure, and reports the cause only in its log.
    """
    _thread_state.bootstrap_errors = errors = list[Exception]()
    try:
        yield errors
    finally:
        del _thread_state.bootstrap_errors


def _divert_bootstrap_record(record: logging.LogRecord) -> bool:
    errors = getattr(_thread_state, "bootstrap_errors", None)
    if errors is None:
        return True
    errors.extend(argument for argument in record.args or () if isinstance(argument, Exception))
    return False


def _is_not_cancellation(record: logging.LogRecord) -> bool:
    """Closing a client cancels its in-flight requests, which kafka-python logs as errors."""
    return not any(isinstance(argument, Cancelled) for argument in record.args or ())


def _compile_decoder_with_lock(*arguments: Any, **options: Any) -> Any:
    """Without the lock, two clients that decode their first responses concurrently can cache a broken decoder."""
    with _compile_lock:
        return _original_compile_decoder(*arguments, **options)


def _needs_rejoin(coordinator: Any) -> bool:
    """The original forgets a join that a metadata change started, if the join outlasts the poll's timeout.

    The consumer then has no partitions and sends no heartbeats, and never joins again.
    """
    return bool(coordinator.rejoining or _original_need_rejoin(coordinator))


def _contains_abort_marker(_partition_records: Any, batch: Any) -> bool:
    """Compaction can leave a control batch without a record, on which the original raises `StopIteration`."""
    marker = next(batch, None) if batch.is_control_batch else None
    return bool(marker and marker.abort)


def _append_within_byte_limit(fetcher: Any, polled: Any, fetched: Any, max_records: int, update_offsets: bool) -> int:
    """End a poll after `MAX_POLL_BYTES`. kafka-python limits only the compressed size and the number of records.

    The caller repeats this call until the returned counts add up to the poll's record limit.
    """
    _keep_leader_epoch(fetcher, fetched)
    if not polled:
        fetcher.polled_bytes = 0
    bytes_before = fetched.bytes_read
    record_count: int = _original_append(
        fetcher, polled, fetched, min(max_records, RECORDS_PER_SIZE_CHECK), update_offsets
    )
    fetcher.polled_bytes += fetched.bytes_read - bytes_before
    return max_records if polled and fetcher.polled_bytes >= MAX_POLL_BYTES else record_count


def _keep_leader_epoch(fetcher: Any, fetched: Any) -> None:
    """An empty fetch would erase the position's leader epoch, without which log truncation is not detected."""
    if fetched.leader_epoch < 0:
        state = fetcher._subscriptions.assignment.get(fetched.topic_partition)
        if state and state.position:
            fetched.leader_epoch = state.position.leader_epoch
