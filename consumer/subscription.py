"""Membership in the consumer group: polling, pausing, seeking and committing offsets."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

from kafka import ConsumerRebalanceListener, TopicPartition
from kafka.errors import (
    CommitFailedError,
    KafkaConnectionError,
    KafkaError,
    KafkaTimeoutError,
    LogTruncationError,
    NoOffsetForPartitionError,
    OffsetOutOfRangeError,
    RebalanceInProgressError,
)

from consumer import telemetry
from consumer.messages import KafkaRecord
from consumer.settings import CONSUMER_GROUP_ID, SIGN_IN_TOPIC, ConsumerSettings
from consumer.watermarks import WatermarkSample
from runtime.kafka import consumer_adapter
from runtime.kafka.clients import close_consumer, create_consumer
from runtime.kafka.consumer_adapter import Position
from runtime.kafka.metadata import TopicMetadata
from runtime.kafka.settings import KafkaSettings
from runtime.telemetry.logs import log_event

MAX_POLL_RECORDS = 2000
POLL_TIMEOUT_MS = 500
JOIN_POLL_SECONDS = 10
# A join waits up to the session timeout for a member that has crashed. It fails if it takes this much longer.
JOIN_TIMEOUT_MARGIN_SECONDS = 30
HEARTBEATS_PER_SESSION_TIMEOUT = 10


class Assignment:
    """The result of one rebalance. Instances are compared by identity, so each rebalance gives a different one."""

    def __init__(self, topic: TopicMetadata, partitions: list[int]) -> None:
        self.topic = topic
        self.partitions = partitions
        self.assigned_at = time.monotonic()


class PollResult(NamedTuple):
    records: list[KafkaRecord]
    positions: dict[int, Position]  # After `records`, and after transaction markers and aborted records.
    assignment: Assignment | None  # None during a rebalance.


class SignInSubscription(ConsumerRebalanceListener):  # type: ignore[misc]
    """Its methods raise `KafkaError`, after which the next poll joins the group with a new client."""

    def __init__(self, kafka_settings: KafkaSettings, settings: ConsumerSettings) -> None:
        self.assignment: Assignment | None = None
        self._kafka_settings = kafka_settings
        self._settings = settings
        self._topic_name = kafka_settings.kafka_prefix + SIGN_IN_TOPIC
        self._consumer: Any = None
        self._topic: TopicMetadata | None = None
        self._is_rejoin_requested = False
        self._join_started_at = 0.0
        self._has_start_positions = False  # Whether `seek_partitions` was called for this assignment.
        self._last_error: KafkaError = KafkaConnectionError("not connected yet")
        self._committed_positions: dict[int, Position] = {}

    def poll_records(self, *, timeout_ms: int, paused: bool) -> PollResult:
        """Even a paused poll can return records, because a newly assigned partition is not paused."""
        if self._is_rejoin_requested:
            self.close()
        with self._close_on_error():
            if self._consumer is None:
                self._create_and_subscribe()
            if paused:
                self._consumer.pause(*self._consumer.assignment())
            else:
                self._consumer.resume(*self._consumer.paused())
            records = self._poll_once(timeout_ms)
            # kafka-python discards a join that completes between two polls, so poll continuously until it has.
            deadline = time.monotonic() + JOIN_POLL_SECONDS
            while self.assignment is None and not records and time.monotonic() < deadline:
                self._check_join_timeout()
                records = self._poll_once(POLL_TIMEOUT_MS)
            positions = consumer_adapter.get_positions(self._consumer)
        return PollResult(records=records, positions=positions, assignment=self.assignment)

    def has_topic_changed(self, assignment: Assignment) -> bool:
        """Return whether the topic was recreated, or got new partitions, after `assignment.topic` was read."""
        with self._close_on_error():
            topic = consumer_adapter.fetch_topic_metadata(self._consumer, self._topic_name)
        return not _is_same_topic(topic, assignment.topic)

    def fetch_committed_positions(self, assignment: Assignment) -> dict[int, Position]:
        with self._close_on_error():
            self._committed_positions = consumer_adapter.fetch_committed_positions(self._consumer, assignment.topic)
        return dict(self._committed_positions)

    def seek_partitions(self, positions: Mapping[int, Position | None]) -> None:
        """None means the start of the partition."""
        with self._close_on_error():
            for index, position in positions.items():
                consumer_adapter.seek_to_position(self._consumer, TopicPartition(self._topic_name, index), position)
        self._has_start_positions = True

    def commit_offsets(self, positions: Mapping[int, Position]) -> None:
        """Commit those of `positions` that have changed. Every earlier record must be stored."""
        changed = {
            index: position for index, position in positions.items() if position != self._committed_positions.get(index)
        }
        if not changed or self.assignment is None:
            return
        with self._close_on_error():
            try:
                consumer_adapter.commit_positions(self._consumer, self._topic_name, changed)
                self._committed_positions |= changed
            except CommitFailedError, RebalanceInProgressError:
                log_event(
                    "info", "offset-commit-rejected", detail="the group is rebalancing; expect skipped duplicates"
                )

    def sample_watermarks(self) -> WatermarkSample:
        """Another thread calls this. It also requests a rejoin if the topic was recreated or has new partitions."""
        consumer, joined_topic = self._consumer, self._topic
        if consumer is None or joined_topic is None:
            raise self._last_error.with_traceback(None)
        requested_at = time.monotonic()
        topic = consumer_adapter.fetch_topic_metadata(consumer, self._topic_name)
        if not _is_same_topic(topic, joined_topic) and consumer is self._consumer:
            self.request_rejoin()
        high_watermarks = consumer_adapter.fetch_high_watermarks(consumer, topic)
        return WatermarkSample(requested_at=requested_at, topic_id=topic.id, high_watermarks=high_watermarks)

    def request_rejoin(self) -> None:
        self._is_rejoin_requested = True

    def close(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            close_consumer(consumer)
        self.assignment = None
        self._topic = None
        self._is_rejoin_requested = False

    # The two listener methods run on the client's I/O thread, where nothing may block.
    def on_partitions_revoked(self, revoked: Any) -> None:
        self._join_started_at = time.monotonic()
        self.assignment = None

    def on_partitions_assigned(self, assigned: Any) -> None:
        assert self._topic
        partitions = sorted(partition.partition for partition in assigned)
        if any(index >= len(self._topic.leaders) for index in partitions):
            self.request_rejoin()  # The group's leader has newer metadata.
            partitions = []
        self._has_start_positions = False
        self.assignment = Assignment(self._topic, partitions)
        log_event("info", "assigned", partitions=partitions)

    def _check_join_timeout(self) -> None:
        timeout_seconds = self._settings.kafka_session_timeout_ms / 1000 + JOIN_TIMEOUT_MARGIN_SECONDS
        if time.monotonic() - self._join_started_at > timeout_seconds:
            raise KafkaTimeoutError(f"the consumer could not join its group within {timeout_seconds:.0f} s")

    def _poll_once(self, timeout_ms: int) -> list[KafkaRecord]:
        try:
            return list(chain.from_iterable(self._consumer.poll(timeout_ms).values()))
        except NoOffsetForPartitionError as error:
            self._consumer.seek_to_beginning(*error.args[0])
        except LogTruncationError as error:
            for partition, divergence in error.divergent_offsets.items():
                position = (
                    Position(offset=divergence.offset, leader_epoch=divergence.leader_epoch) if divergence else None
                )
                self._reset_position(partition, position, "the partition's log was truncated")
        except OffsetOutOfRangeError as error:
            for partition in error.args[0]:
                self._reset_position(partition, None, "Kafka no longer has this offset")
        return []

    def _reset_position(self, partition: TopicPartition, position: Position | None, cause: str) -> None:
        previous = consumer_adapter.get_positions(self._consumer).get(partition.partition)
        if position and (previous is None or previous.offset <= position.offset):
            return  # The error concerns the position before a seek. Following it would skip records.
        if self._has_start_positions:  # Otherwise the position is the group's, and `seek_partitions` replaces it.
            telemetry.record_offset_reset(partition.partition, previous=previous, position=position, cause=cause)
        consumer_adapter.seek_to_position(self._consumer, partition, position)

    @contextmanager
    def _close_on_error(self) -> Iterator[None]:
        """After any error, the client's positions are unreliable."""
        try:
            yield
        except Exception as error:
            self._last_error = error if isinstance(error, KafkaError) else KafkaError(repr(error))
            self.close()
            raise self._last_error from None

    def _create_and_subscribe(self) -> None:
        self._consumer = create_consumer(
            self._kafka_settings,
            group_id=self._kafka_settings.kafka_prefix + CONSUMER_GROUP_ID,
            auto_offset_reset="none",  # `_poll_once` resets, to distinguish a new group from lost records.
            max_poll_records=MAX_POLL_RECORDS,
            session_timeout_ms=self._settings.kafka_session_timeout_ms,
            heartbeat_interval_ms=self._settings.kafka_session_timeout_ms // HEARTBEATS_PER_SESSION_TIMEOUT,
            max_poll_interval_ms=self._settings.kafka_max_poll_interval_ms,
        )
        self._topic = consumer_adapter.fetch_topic_metadata(self._consumer, self._topic_name)
        self._join_started_at = time.monotonic()
        self._consumer.subscribe([self._topic_name], listener=self)
        self._consumer.partitions_for_topic(self._topic_name)  # A leader without this metadata assigns no partitions.


def _is_same_topic(topic: TopicMetadata, other: TopicMetadata) -> bool:
    return topic.id == other.id and len(topic.leaders) == len(other.leaders)
