"""Typed access to what `KafkaConsumer` knows or can request, but does not expose."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from kafka import OffsetAndMetadata, TopicPartition, errors
from kafka.protocol.consumer import IsolationLevel, ListOffsetsRequest, OffsetSpec

from runtime.kafka.clients import CONNECT_TIMEOUT_MS, REQUEST_TIMEOUT_MS
from runtime.kafka.metadata import (
    TopicMetadata,
    build_metadata_request,
    parse_metadata_response,
    sort_brokers_by_readiness,
)

_RequestedPartition = ListOffsetsRequest.ListOffsetsTopic.ListOffsetsPartition


class Position(NamedTuple):
    """The next offset to read. With the leader epoch of the previous record, the broker can detect log truncation."""

    offset: int
    leader_epoch: int = -1


def get_positions(consumer: Any) -> dict[int, Position]:
    """Return the position of each assigned partition that has one. The consumer must have only one topic."""
    return _convert_offsets(consumer._subscription.all_consumed_offsets())


def seek_to_position(consumer: Any, partition: TopicPartition, position: Position | None) -> None:
    """None means the start of the partition."""
    if position is None:
        consumer.seek_to_beginning(partition)
    else:
        consumer._subscription.seek(partition, OffsetAndMetadata(position.offset, "", position.leader_epoch))


def fetch_committed_positions(consumer: Any, topic: TopicMetadata) -> dict[int, Position]:
    """Return the group's offsets in one request. A partition without a committed offset is absent."""
    partitions = [TopicPartition(topic.name, index) for index in range(len(topic.leaders))]
    with _describe_coordinator_timeout():
        offsets = consumer._coordinator.fetch_committed_offsets(partitions, timeout_ms=REQUEST_TIMEOUT_MS)
    return _convert_offsets(offsets)


def commit_positions(consumer: Any, topic: str, positions: Mapping[int, Position]) -> None:
    offsets = {
        TopicPartition(topic, index): OffsetAndMetadata(position.offset, "", position.leader_epoch)
        for index, position in positions.items()
    }
    with _describe_coordinator_timeout():
        consumer.commit(offsets, timeout_ms=REQUEST_TIMEOUT_MS)


def fetch_topic_metadata(consumer: Any, topic: str) -> TopicMetadata:
    """Query a broker, bypassing the client's cache. Any thread can call this. Raises `KafkaError`."""
    node_ids = sort_brokers_by_readiness(consumer._client)
    for node_id in node_ids:
        try:
            (response,) = _send_requests(consumer, {node_id: build_metadata_request([topic])})
        except errors.KafkaError:
            if node_id == node_ids[-1]:
                raise
            continue
        (metadata,) = parse_metadata_response(response)
        if metadata.error_class:
            raise metadata.error_class(f"topic {topic} does not exist, or the principal lacks the Describe ACL")
        return metadata
    raise errors.KafkaConnectionError("no broker is known")


def fetch_high_watermarks(consumer: Any, topic: TopicMetadata) -> dict[int, int]:
    """Return the end offsets including open transactions, which `end_offsets` omits. Any thread can call this."""
    partitions_by_leader = defaultdict(list)
    for index, leader in enumerate(topic.leaders):
        if leader < 0:
            raise errors.LeaderNotAvailableError(f"partition {index} of {topic.name} has no leader")
        partitions_by_leader[leader].append(
            _RequestedPartition(partition_index=index, current_leader_epoch=-1, timestamp=OffsetSpec.LATEST)
        )
    requests = {
        leader: ListOffsetsRequest(
            replica_id=-1,
            isolation_level=IsolationLevel.READ_UNCOMMITTED,
            topics=[(topic.name, partitions)],
            min_version=2,
        )
        for leader, partitions in partitions_by_leader.items()
    }
    high_watermarks = {}
    for response in _send_requests(consumer, requests):
        for partition in response.topics[0].partitions:
            if partition.error_code:
                raise errors.for_code(partition.error_code)(f"partition {partition.partition_index} of {topic.name}")
            high_watermarks[partition.partition_index] = partition.offset
    return high_watermarks


@contextmanager
def _describe_coordinator_timeout() -> Iterator[None]:
    """kafka-python's error has no message."""
    try:
        yield
    except errors.KafkaTimeoutError:
        raise errors.KafkaTimeoutError(f"the group coordinator was unavailable for {REQUEST_TIMEOUT_MS} ms") from None


def _send_requests(consumer: Any, requests_by_node: dict[int, Any]) -> list[Any]:
    """Send concurrently over the consumer's own connections, from its I/O thread."""
    manager = consumer._manager

    async def send_and_wait() -> list[Any]:
        futures = [manager.send(request, node_id=node_id) for node_id, request in requests_by_node.items()]
        return [await manager.wait_for(future, CONNECT_TIMEOUT_MS) for future in futures]

    responses: list[Any] = manager.run(send_and_wait)
    return responses


def _convert_offsets(offsets: dict[TopicPartition, OffsetAndMetadata]) -> dict[int, Position]:
    return {
        partition.partition: Position(offset=offset.offset, leader_epoch=offset.leader_epoch)
        for partition, offset in offsets.items()
    }
