"""The consumer's loop: read a batch, store it with its offsets, and only then commit the offsets to Kafka."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

import psycopg
from kafka.errors import KafkaError

from consumer import telemetry
from consumer.batch_processor import BatchProcessor
from consumer.decoding import decode_record
from consumer.lag import LagMonitor, count_lag_records
from consumer.messages import SignInMessage
from consumer.offsets import OffsetConflictError, OffsetTracker
from consumer.recovery import RecoveryReason, StartPoint, find_start_points
from consumer.retention import run_purge_loop
from consumer.settings import ConsumerSettings
from consumer.subscription import MAX_POLL_RECORDS, POLL_TIMEOUT_MS, Assignment, PollResult, SignInSubscription
from consumer.watermarks import WatermarkHistory
from runtime.kafka.settings import KafkaSettings
from runtime.worker import Worker
from sql.database import Database

MAX_BACKOFF_SECONDS = 60
CHECKPOINT_INTERVAL_SECONDS = 0.5
WATERMARK_INTERVAL_SECONDS = 0.5
MEMBERSHIP_PROBE_INTERVAL_SECONDS = 0.2
UNASSIGNED_TIMEOUT_SECONDS = 15
# Maximum time between offset commits and shutdown checks while the consumer works off a backlog.
PREFETCH_TIME_LIMIT_SECONDS = 2
PREFETCH_TIMEOUT_MS = 50


class DecodedPoll(NamedTuple):
    result: PollResult
    messages: list[SignInMessage]


class SignInConsumer:
    def __init__(self, settings: ConsumerSettings, subscription: SignInSubscription, database: Database) -> None:
        self.lag_monitor = LagMonitor()
        self.watermarks = WatermarkHistory()
        self._guard = settings.stale_guard
        self._subscription = subscription
        self._database = database
        # The processor belongs to `_assignment`. Both are replaced after each rebalance.
        self._assignment: Assignment | None = None
        self._processor: BatchProcessor | None = None
        self._has_offset_conflict = False
        self._is_waiting_for_assignment = True
        self._prefetch_executor = ThreadPoolExecutor(1)
        self._next_checkpoint_time = 0.0

    def run_once(self) -> None:
        if self._subscription.assignment is None:
            self._add_poll(self._poll_messages(paused=True, timeout_ms=0))
        assignment = self._subscription.assignment
        if assignment is None:
            self._is_waiting_for_assignment = True
            return
        if self._processor is None or assignment is not self._assignment or self._has_offset_conflict:
            if self._subscription.has_topic_changed(assignment):
                self._subscription.close()  # Outdated metadata would reset the rows of the current topic.
                return
            self._processor = self._start_processor(assignment)
        self._is_waiting_for_assignment = False
        try:
            self._read_and_store(self._processor)
        except OffsetConflictError:
            self._has_offset_conflict = True
            return
        if self._subscription.assignment is assignment:
            stored_offsets = self._processor.offsets.stored_offsets.values()
            self._subscription.commit_offsets(
                {stored.partition: stored.position for stored in stored_offsets if stored.position}
            )
            self._rejoin_if_partitions_are_unassigned(assignment)

    def poll_paused(self) -> None:
        """Poll with all partitions paused, which keeps the consumer in its group during a backoff."""
        try:
            self._add_poll(self._poll_messages(paused=True))
        except KafkaError:
            time.sleep(1)  # The next `run_once` reports the error.

    def check_membership(self) -> None:
        """A slow join is not an error to retry, but the consumer is unready until it has finished."""
        if self._is_waiting_for_assignment:
            raise KafkaError("the consumer has not yet joined its group and read its stored offsets")

    def reset_connection(self) -> None:
        telemetry.RETRIES.inc()
        self._database.close()

    def _start_processor(self, assignment: Assignment) -> BatchProcessor:
        """Drop the unstored messages, and seek to the offsets from which nothing can be missed."""
        committed = self._subscription.fetch_committed_positions(assignment)
        previous_tracker = self._processor.offsets if self._processor and assignment is self._assignment else None
        with self._database.begin_transaction() as connection:
            start_points = find_start_points(
                connection, assignment.topic, assignment.partitions, committed, previous_tracker
            )
        positions = {partition: start_point.position for partition, start_point in start_points.items()}
        self._subscription.seek_partitions(positions)
        for start_point in start_points.values():
            _report_recovery(start_point)
        if self._processor:
            self._processor.close()
        self._assignment = assignment
        self._has_offset_conflict = False
        self._next_checkpoint_time = 0  # A stored offset can be past `positions`, so it must not be committed as it is.
        stored_offsets = {partition: start_point.stored for partition, start_point in start_points.items()}
        return BatchProcessor(self._database, self._guard, OffsetTracker(stored_offsets, positions, self.watermarks))

    def _read_and_store(self, processor: BatchProcessor) -> None:
        timeout_ms = (
            0 if processor.pending else min(POLL_TIMEOUT_MS, processor.deferred.get_seconds_until_retry() * 1000)
        )
        is_full = bool(processor.pending) or processor.deferred.is_full
        self._add_poll(self._poll_messages(paused=is_full, timeout_ms=round(timeout_ms)))
        if self._subscription.assignment is not self._assignment:
            return
        self._process_with_prefetch(processor)
        processor.process_pending()
        if time.monotonic() >= self._next_checkpoint_time:
            self._next_checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
            processor.write_checkpoint()
            with self._database.use_connection() as connection:
                self.lag_monitor.refresh_lag(connection)

    def _process_with_prefetch(self, processor: BatchProcessor) -> None:
        """While batches are full, read and decode the next batch during each transaction."""
        deadline = time.monotonic() + PREFETCH_TIME_LIMIT_SECONDS
        while (
            len(processor.pending) == MAX_POLL_RECORDS
            and not processor.deferred.is_full
            and time.monotonic() < deadline
        ):
            prefetch_future = self._prefetch_executor.submit(self._poll_messages, timeout_ms=PREFETCH_TIMEOUT_MS)
            try:
                processor.process_pending()
            finally:
                # The client's position is past the prefetched messages, so they are kept even after an error.
                self._add_poll(prefetch_future.result())

    def _poll_messages(self, *, timeout_ms: int = POLL_TIMEOUT_MS, paused: bool = False) -> DecodedPoll:
        result = self._subscription.poll_records(timeout_ms=timeout_ms, paused=paused)
        return DecodedPoll(result=result, messages=[decode_record(record) for record in result.records])

    def _add_poll(self, poll: DecodedPoll) -> None:
        """A poll under another assignment is dropped, because `_start_processor` seeks before anything is stored."""
        if self._processor and poll.result.assignment is self._assignment:
            self._processor.add_messages(poll.messages)
            self._processor.offsets.read_positions |= poll.result.positions

    def _rejoin_if_partitions_are_unassigned(self, assignment: Assignment) -> None:
        """A group leader with outdated metadata can leave partitions without a consumer, and never notice."""
        unassigned_seconds = min(time.monotonic() - assignment.assigned_at, self.lag_monitor.max_seconds_since_update)
        if not assignment.partitions and unassigned_seconds > UNASSIGNED_TIMEOUT_SECONDS:
            self._subscription.request_rejoin()


def _report_recovery(start_point: StartPoint) -> None:
    partition = start_point.stored.partition
    if start_point.recovery_reason is RecoveryReason.COMMITS_LOST:
        telemetry.record_rewind(partition, start_point.position)
    elif start_point.recovery_reason is RecoveryReason.TOPIC_RECREATED:
        telemetry.record_offset_reset(partition, previous=None, position=None, cause="the topic was recreated")


def run_consumer(settings: ConsumerSettings, kafka_settings: KafkaSettings) -> None:
    subscription = SignInSubscription(kafka_settings, settings)
    database = Database(settings.database_url, "consumer")
    probe_database = Database(settings.database_url, "consumer-probe", response_timeout_seconds=3)
    consumer = SignInConsumer(settings, subscription, database)
    lag_monitor, watermarks = consumer.lag_monitor, consumer.watermarks
    telemetry.LAG_SECONDS.set_function(lag_monitor.get_lag_seconds)
    telemetry.LAG_RECORDS.set_function(
        lambda: count_lag_records(watermarks.get_latest_watermarks(), lag_monitor.stored_offsets)
    )

    def probe_postgresql() -> None:
        with probe_database.begin_transaction() as connection:
            lag_monitor.refresh_lag(connection)

    def probe_kafka() -> None:
        watermarks.add_sample(subscription.sample_watermarks())

    worker = Worker(
        "consumer",
        settings,
        retriable_errors=(psycopg.Error, KafkaError),
        max_backoff_seconds=MAX_BACKOFF_SECONDS,
        on_idle=consumer.poll_paused,
        on_retry=consumer.reset_connection,
    )
    worker.add_readiness_probe("postgresql", probe_postgresql)
    worker.add_readiness_probe("kafka", probe_kafka, interval_seconds=WATERMARK_INTERVAL_SECONDS)
    worker.add_readiness_probe("group", consumer.check_membership, interval_seconds=MEMBERSHIP_PROBE_INTERVAL_SECONDS)
    worker.add_background_task(partial(run_purge_loop, settings))
    with closing(subscription), closing(database):
        worker.run_process(consumer.run_once)
