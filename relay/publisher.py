"""Publishes rows with produce requests, one in flight per broker.

`KafkaProducer` is not used: one rejected record fails its sends to every topic, later records overtake one that has
timed out, and its sender thread outlives `close()`. This module has no background thread and does not retry.
"""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

from kafka import errors
from kafka.future import Future
from kafka.protocol.producer import ProduceRequest

from relay import telemetry
from relay.brokers import BrokerConnections
from relay.delivery import TopicDelivery, estimate_batch_bytes
from relay.records import Compression, OutboxRecord, RowsByTopic, build_record_batch
from runtime.kafka.clients import REQUEST_TIMEOUT_MS

METADATA_MAX_AGE_SECONDS = 30
REPLICATION_TIMEOUT_MS = REQUEST_TIMEOUT_MS - 2000
# Some Kafka services close the connection on a larger request, and a default topic rejects a larger batch.
MAX_REQUEST_BYTES = 1_000_000
PARTITION_OVERHEAD_BYTES = 512  # Covers the headers of the request, the topic and the record batch.
MAX_DISCONNECTS_PER_OVERSIZED_ROW = 3
ALL_IN_SYNC_REPLICAS = -1

_TOPIC_NAME_PATTERN = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")
_INVALID_TOPIC_MESSAGE = "illegal topic name: use 1 to 249 of a-z, A-Z, 0-9, '.', '_' and '-'"
_SIZE_ERRORS = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)
_NON_RETRIABLE_ERRORS = (*_SIZE_ERRORS, errors.InvalidRecordError, errors.InvalidTopicError)
_TopicData = ProduceRequest.TopicProduceData


class PartitionQueue(NamedTuple):
    delivery: TopicDelivery
    partition: int


class PartitionBatch(NamedTuple):
    delivery: TopicDelivery
    partition: int
    rows: list[OutboxRecord]


class InFlightRequest(NamedTuple):
    future: Future
    batches: list[PartitionBatch]
    spans: ExitStack


class Publisher:
    def __init__(self, brokers: BrokerConnections, topic_prefix: str, compression: Compression) -> None:
        self._brokers = brokers
        self._prefix = topic_prefix
        self._compression = compression
        self._leaders_by_topic: dict[str, list[int]] = {}
        self._metadata_expires_at = 0.0
        # Lowered when a topic rejects a batch as too large. Under a quota, each rejected batch would cost time again.
        self._max_batch_bytes_by_topic: dict[str, int] = {}
        self._disconnect_counts_by_row_id = Counter[int]()

    def refresh_leaders(self, topics: Collection[str]) -> dict[str, str]:
        """Return an error message for each topic that cannot be published now. Raises `KafkaError`."""
        self._brokers.poll_connections()
        valid_topics = [topic for topic in topics if self._is_valid_topic_name(topic)]
        unknown_topics = [topic for topic in valid_topics if topic not in self._leaders_by_topic]
        is_expired = time.monotonic() > self._metadata_expires_at
        if not valid_topics or not (unknown_topics or is_expired):
            return {}
        metadata = self._brokers.fetch_metadata([self._prefix + topic for topic in valid_topics])
        if metadata is None:
            return dict.fromkeys(unknown_topics, "the brokers are throttling this client")
        if is_expired:
            self._leaders_by_topic = {}
            self._metadata_expires_at = time.monotonic() + METADATA_MAX_AGE_SECONDS
        errors_by_topic = {}
        for topic_metadata in metadata:
            topic = topic_metadata.name.removeprefix(self._prefix)
            if topic_metadata.error_class:
                errors_by_topic[topic] = topic_metadata.error_class.__name__
            else:
                self._leaders_by_topic[topic] = topic_metadata.leaders
        return errors_by_topic

    def publish_rows(self, rows_by_topic: RowsByTopic, deadline: float) -> list[TopicDelivery]:
        """Send with `acks=all`. Rows that are not sent before `deadline`, a monotonic time, stay pending."""
        deliveries = []
        queues_by_leader = defaultdict(list)
        for topic, rows in rows_by_topic.items():
            if not self._is_valid_topic_name(topic):
                deliveries.append(TopicDelivery(topic, rows, partition_count=1))
                deliveries[-1].reject_all_rows(_INVALID_TOPIC_MESSAGE)
                continue
            leaders = self._leaders_by_topic[topic]
            delivery = TopicDelivery(topic, rows, len(leaders))
            deliveries.append(delivery)
            for partition in delivery.list_pending_partitions():
                queues_by_leader[leaders[partition]].append(PartitionQueue(delivery=delivery, partition=partition))
        self._drain_queues(queues_by_leader, deadline)
        for delivery in deliveries:
            if delivery.retriable_error:
                del self._leaders_by_topic[delivery.topic]
        return deliveries

    def _is_valid_topic_name(self, topic: str) -> bool:
        return all(_TOPIC_NAME_PATTERN.fullmatch(name) for name in (topic, self._prefix + topic))

    def _drain_queues(self, queues_by_leader: dict[int, list[PartitionQueue]], deadline: float) -> None:
        in_flight: dict[int, InFlightRequest] = {}
        while in_flight or (queues_by_leader and time.monotonic() < deadline):
            for leader in list(queues_by_leader):
                if leader in in_flight or time.monotonic() >= deadline:
                    continue
                queues = [queue for queue in queues_by_leader[leader] if queue.delivery.has_rows(queue.partition)]
                if not queues:
                    del queues_by_leader[leader]
                elif not self._brokers.is_throttled(leader) and (request := self._send_next_request(leader, queues)):
                    in_flight[leader] = request
            if in_flight or any(map(self._brokers.is_throttled, queues_by_leader)):
                self._brokers.wait_for_event([request.future for request in in_flight.values()])
            for leader in [leader for leader, request in in_flight.items() if request.future.is_done]:
                self._handle_result(leader, in_flight.pop(leader))

    def _send_next_request(self, leader: int, queues: list[PartitionQueue]) -> InFlightRequest | None:
        if leader < 0 or not self._brokers.is_reachable(leader):
            problem = "has no leader" if leader < 0 else f"has the unreachable leader {leader}"
            for delivery, partition in queues:
                delivery.mark_retriable_failure(partition, f"partition {partition} {problem}")
            return None
        batches = self._collect_batches(queues)
        if not batches:
            return None
        spans = telemetry.start_publish_spans(row for batch in batches for row in batch.rows)
        future = self._brokers.send_request(leader, self._build_produce_request(batches))
        return InFlightRequest(future=future, batches=batches, spans=spans)

    def _collect_batches(self, queues: list[PartitionQueue]) -> list[PartitionBatch]:
        """Fill one request. A row that exceeds `MAX_REQUEST_BYTES` gets a request of its own."""
        batches: list[PartitionBatch] = []
        remaining_bytes = MAX_REQUEST_BYTES
        for delivery, partition in queues:
            remaining_bytes -= PARTITION_OVERHEAD_BYTES
            max_bytes = min(remaining_bytes, self._max_batch_bytes_by_topic.get(delivery.topic, MAX_REQUEST_BYTES))
            if rows := delivery.pop_batch(partition, max_bytes, allow_oversized_row=not batches):
                batches.append(PartitionBatch(delivery=delivery, partition=partition, rows=rows))
                remaining_bytes -= estimate_batch_bytes(rows)
        return batches

    def _build_produce_request(self, batches: list[PartitionBatch]) -> Any:
        partitions_by_topic = defaultdict(list)
        for batch in batches:
            records = build_record_batch(batch.rows, self._compression)
            partition_data = _TopicData.PartitionProduceData(index=batch.partition, records=records)
            partitions_by_topic[self._prefix + batch.delivery.topic].append(partition_data)
        return ProduceRequest(
            transactional_id=None,
            acks=ALL_IN_SYNC_REPLICAS,
            timeout_ms=REPLICATION_TIMEOUT_MS,
            topic_data=[_TopicData(name=name, partition_data=data) for name, data in partitions_by_topic.items()],
            min_version=3,
            max_version=9,
        )

    def _handle_result(self, leader: int, request: InFlightRequest) -> None:
        request.spans.close()
        if request.future.failed():
            self._handle_failed_request(leader, request)
            return
        responses = {
            (topic.name, response.index): response
            for topic in request.future.value.responses
            for response in topic.partition_responses
        }
        for batch in request.batches:
            self._handle_partition_response(batch, responses[self._prefix + batch.delivery.topic, batch.partition])

    def _handle_failed_request(self, leader: int, request: InFlightRequest) -> None:
        self._brokers.mark_unreachable(leader, request.future)
        is_disconnect = isinstance(request.future.exception, errors.KafkaConnectionError)
        for batch in request.batches:
            if not (is_disconnect and self._park_row_above_request_limit(leader, batch)):
                error = f"request to broker {leader} failed: {request.future.exception}"
                batch.delivery.mark_retriable_failure(batch.partition, error)

    def _park_row_above_request_limit(self, leader: int, batch: PartitionBatch) -> bool:
        """Count a disconnect, and return whether the row was parked.

        A broker rejects a request above its `socket.request.max.bytes` only by closing the connection. An outage is
        counted once, because the row is not sent again until the broker has responded to another request.
        """
        row = batch.rows[0]
        if estimate_batch_bytes([row]) + PARTITION_OVERHEAD_BYTES <= MAX_REQUEST_BYTES:
            return False
        self._disconnect_counts_by_row_id[row.id] += 1
        if self._disconnect_counts_by_row_id[row.id] < MAX_DISCONNECTS_PER_OVERSIZED_ROW:
            return False
        del self._disconnect_counts_by_row_id[row.id]
        error = f"broker {leader} repeatedly closed the connection on a row of {row.size} bytes"
        batch.delivery.mark_rejected(batch.partition, batch.rows, f"{error}: see its socket.request.max.bytes")
        return True

    def _handle_partition_response(self, batch: PartitionBatch, response: Any) -> None:
        self._disconnect_counts_by_row_id.pop(batch.rows[0].id, None)
        error_class = errors.for_code(response.error_code)
        if error_class is errors.NoError:
            batch.delivery.mark_acknowledged(batch.rows)
            return
        error = f"{error_class.__name__}: {response.error_message or error_class.description}"
        if error_class in _SIZE_ERRORS and len(batch.rows) > 1:
            self._max_batch_bytes_by_topic[batch.delivery.topic] = estimate_batch_bytes(batch.rows) // 2
        if error_class in _NON_RETRIABLE_ERRORS:
            batch.delivery.mark_rejected(batch.partition, batch.rows, error)
        else:
            batch.delivery.mark_retriable_failure(batch.partition, error)
