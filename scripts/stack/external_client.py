"""Kafka clients built on librdkafka, which the .NET services also use.

They verify the project's output independently of kafka-python. Only the tests and the benchmarks import this module,
because only their extras install confluent-kafka.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from confluent_kafka import Consumer, KafkaException, Message, Producer, TopicPartition
from kafka.errors import for_code
from tenacity import retry, retry_if_exception, stop_after_delay, wait_fixed

from runtime.errors import CommandError

METADATA_TIMEOUT_SECONDS = 30
READ_TIMEOUT_SECONDS = 60
READ_BATCH_SIZE = 10_000
RETRY_INTERVAL_SECONDS = 0.05

_PRODUCER_CONFIG = {"partitioner": "murmur2_random", "enable.idempotence": True}
_CONSUMER_CONFIG = {
    "group.id": "reader",
    "enable.auto.commit": False,
    "auto.offset.reset": "earliest",
    "fetch.queue.backoff.ms": 5,
    "check.crcs": True,
}


def _is_retriable_broker_error(error: BaseException) -> bool:
    """librdkafka does not set its own flag on these errors, so kafka-python's table of error codes decides."""
    return isinstance(error, KafkaException) and bool(for_code(error.args[0].code()).retriable)


# A broker is named as a partition's leader or a group's coordinator before it has loaded the log. Until then it returns
# retriable errors, and librdkafka's blocking calls pass them to the caller.
retry_while_broker_is_loading = retry(
    retry=retry_if_exception(_is_retriable_broker_error),
    wait=wait_fixed(RETRY_INTERVAL_SECONDS),
    stop=stop_after_delay(READ_TIMEOUT_SECONDS),
    reraise=True,
)


def build_client_config(bootstrap_servers: str) -> dict[str, Any]:
    return {"bootstrap.servers": bootstrap_servers, "log_level": 0, "reconnect.backoff.max.ms": 200}


def create_producer(bootstrap_servers: str, **options: Any) -> Producer:
    """`options` are librdkafka properties with underscores for dots, such as `linger_ms`."""
    overrides = {name.replace("_", "."): value for name, value in options.items()}
    return Producer(build_client_config(bootstrap_servers) | _PRODUCER_CONFIG | overrides)


def create_consumer(bootstrap_servers: str, *topics: str, start_offset: int = 0, fetch_wait_ms: int = 100) -> Consumer:
    """Return a consumer that is assigned every partition of `topics`. It does not join a group."""
    consumer = Consumer(
        build_client_config(bootstrap_servers) | _CONSUMER_CONFIG | {"fetch.wait.max.ms": fetch_wait_ms}
    )
    assignment: list[TopicPartition] = []
    for topic in topics:
        topic_metadata = consumer.list_topics(topic, METADATA_TIMEOUT_SECONDS).topics[topic]
        assignment.extend(TopicPartition(topic, index, start_offset) for index in topic_metadata.partitions)
    consumer.assign(assignment)
    return consumer


def create_group_client(bootstrap_servers: str, group_id: str) -> Consumer:
    """Return a client for the offsets of `group_id`. It never joins the group.

    librdkafka's admin client would crash the process while the group has no coordinator.
    """
    return Consumer(build_client_config(bootstrap_servers) | {"group.id": group_id, "enable.auto.commit": False})


@retry_while_broker_is_loading
def fetch_committed_offsets(group_client: Consumer, partitions: list[TopicPartition]) -> dict[int, int]:
    """Return the group's offsets by partition number. A partition without a committed offset is absent."""
    entries = group_client.committed(partitions, READ_TIMEOUT_SECONDS)
    return {entry.partition: entry.offset for entry in entries if entry.offset >= 0}


def read_topic(bootstrap_servers: str, topic: str) -> Iterator[Message]:
    """Yield the records that are in `topic` now. Raises `CommandError` if they do not arrive.

    The record count is computed from the watermarks, so the topic must not contain transaction markers.
    """
    # Each watermark request is queued behind a fetch request, so the fetch wait is short.
    with closing(create_consumer(bootstrap_servers, topic, fetch_wait_ms=10)) as consumer:
        remaining_count = sum(_count_retained_records(consumer, partition) for partition in consumer.assignment())
        while remaining_count > 0:
            messages = consumer.consume(min(remaining_count, READ_BATCH_SIZE), READ_TIMEOUT_SECONDS)
            if not messages:
                raise CommandError(f"no records from {topic} within {READ_TIMEOUT_SECONDS} s; {remaining_count} remain")
            records = [message for message in messages if not message.error()]
            remaining_count -= len(records)
            yield from records


@retry_while_broker_is_loading
def _count_retained_records(consumer: Consumer, partition: TopicPartition) -> int:
    low_watermark, high_watermark = consumer.get_watermark_offsets(partition, METADATA_TIMEOUT_SECONDS)
    return high_watermark - low_watermark
