"""Builds metadata requests, and converts their responses."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from kafka import errors
from kafka.protocol.metadata import MetadataRequest


class TopicMetadata(NamedTuple):
    name: str
    id: str | None  # None before Kafka 2.8.
    leaders: list[int]  # The leader's node id for each partition, or -1 if it has none.
    error_class: type[Exception] | None


def build_metadata_request(topics: Iterable[str]) -> Any:
    requested_topics = [MetadataRequest.MetadataRequestTopic(name=topic) for topic in topics]
    return MetadataRequest(topics=requested_topics, allow_auto_topic_creation=False, min_version=4)


def parse_metadata_response(response: Any) -> list[TopicMetadata]:
    topics = []
    for topic in response.topics:
        partitions = sorted(topic.partitions, key=lambda partition: partition.partition_index)
        error_class = errors.for_code(topic.error_code) if topic.error_code else None
        topics.append(
            TopicMetadata(
                name=topic.name,
                id=str(topic.topic_id) if topic.topic_id else None,
                leaders=[partition.leader_id for partition in partitions],
                error_class=error_class or (None if partitions else errors.LeaderNotAvailableError),
            )
        )
    return topics


def sort_brokers_by_readiness(network_client: Any) -> list[int]:
    """Return the node ids, those with an open connection first. `least_loaded_node` can prefer an unreachable one."""
    node_ids = [broker.node_id for broker in network_client.cluster.brokers()]
    return sorted(node_ids, key=lambda node_id: not network_client.is_ready(node_id))
