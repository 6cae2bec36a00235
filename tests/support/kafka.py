"""Access to Kafka through librdkafka, on which the .NET client of the other services is built."""

import json
import secrets
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)

from consumer.settings import CONSUMER_GROUP_ID, SIGN_IN_TOPIC
from scripts.stack import external_client
from scripts.stack.child import wait_until
from scripts.stack.external_client import retry_while_broker_is_loading
from scripts.topics import ALL_TOPICS

METADATA_TIMEOUT_SECONDS = 10
FLUSH_TIMEOUT_SECONDS = 60
PROGRESS_TIMEOUT_SECONDS = 90


class ConsumedRecord(NamedTuple):
    partition: int
    offset: int
    key: bytes | None
    value: bytes
    headers: dict

    @property
    def json(self):
        return json.loads(self.value)


class KafkaHelper:
    """Adds a random `prefix` to every topic name and to the group id, which isolates a test on a shared broker."""

    def __init__(self, bootstrap_servers):
        self.bootstrap_servers = bootstrap_servers
        self.prefix = f"t{secrets.token_hex(4)}-"
        self.admin = AdminClient(external_client.build_client_config(bootstrap_servers))

    def close(self):
        """Delete the topics that have the prefix."""
        if "_group_client" in vars(self):
            self._group_client.close()
        with suppress(KafkaException):  # The test may have stopped the broker.
            if topics := self.list_topics():
                self.delete_topics(*topics)

    def delete_topics(self, *topics):
        for future in self.admin.delete_topics([self.prefix + topic for topic in topics]).values():
            future.result()

    def add_partitions(self, topic, total_count):
        (future,) = self.admin.create_partitions([NewPartitions(self.prefix + topic, total_count)]).values()
        future.result()
        wait_until(f"{total_count} partitions of {topic}", lambda: len(self.get_end_offsets(topic)) == total_count)

    def list_topics(self):
        """Return the set of topics that have the prefix, with the prefix removed."""
        names = self.admin.list_topics(timeout=METADATA_TIMEOUT_SECONDS).topics
        return {name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix)}

    def create_topics(self, *topics, partitions=6, **config):
        """Create `topics` with their production config plus `config`, in whose keys `_` replaces `.`."""
        overrides = {name.replace("_", "."): str(value) for name, value in config.items()}
        new_topics = [
            NewTopic(self.prefix + topic, partitions, config=ALL_TOPICS.get(topic, {}) | overrides) for topic in topics
        ]
        self._create_and_wait_for_leaders(new_topics)

    def create_topic_on_brokers(self, topic, node_ids):
        """Create `topic` with one unreplicated partition on each of `node_ids`."""
        replicas = [[node_id] for node_id in node_ids]
        self._create_and_wait_for_leaders([NewTopic(self.prefix + topic, len(replicas), replica_assignment=replicas)])

    def _create_and_wait_for_leaders(self, new_topics):
        """The controller responds before the brokers have the metadata, and before they have created the logs."""
        for future in self.admin.create_topics(new_topics).values():
            future.result()
        topics = {new_topic.topic.removeprefix(self.prefix) for new_topic in new_topics}
        wait_until(f"the leaders of topics {topics}", lambda: all(map(self._has_ready_leaders, topics)))

    def _has_ready_leaders(self, topic):
        return bool(self.get_end_offsets(topic))

    def get_topic_config(self, topic, name):
        resource = ConfigResource("topic", self.prefix + topic)
        return self.admin.describe_configs([resource])[resource].result()[name].value

    def set_topic_config(self, topic, name, value):
        entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", self.prefix + topic, incremental_configs=[entry])
        self.admin.incremental_alter_configs([resource])[resource].result()
        wait_until(f"{name} of {topic} to be {value}", lambda: self.get_topic_config(topic, name) == str(value))

    def create_producer(self, **config):
        return external_client.create_producer(self.bootstrap_servers, **config)

    def produce_messages(self, *values, topic=SIGN_IN_TOPIC, config=None, **produce_options):
        """Produce `values`, and assert that the broker acknowledges each.

        A dict is sent as the identity service sends it: as JSON, with `UserId` as the key.
        """
        producer = self.create_producer(**config or {})
        # Without a broker connection, an idempotent producer waits 0.5 s or more before it requests its producer id.
        producer.list_topics(self.prefix + topic, FLUSH_TIMEOUT_SECONDS)
        delivery_errors = []

        def record_delivery(error, _message):
            delivery_errors.append(error)

        for value in values:
            if isinstance(value, dict):
                record = {"key": value.get("UserId"), "value": json.dumps(value)}
            else:
                record = {"value": value}
            producer.produce(self.prefix + topic, **record | produce_options, on_delivery=record_delivery)
        producer.flush(FLUSH_TIMEOUT_SECONDS)
        assert delivery_errors == [None] * len(values)

    def list_partitions(self, topic):
        name = self.prefix + topic
        metadata = self.admin.list_topics(name, METADATA_TIMEOUT_SECONDS).topics[name]
        return [TopicPartition(name, partition) for partition in metadata.partitions]

    @retry_while_broker_is_loading
    def get_end_offsets(self, topic):
        """Return the end offsets of `topic` by partition number."""
        futures = self.admin.list_offsets(dict.fromkeys(self.list_partitions(topic), OffsetSpec.latest()))
        return {entry.partition: future.result().offset for entry, future in futures.items()}

    def count_records(self, topic):
        """Return the number of records ever produced to `topic`, including deleted ones."""
        return sum(self.get_end_offsets(topic).values())

    def read_topic(self, topic, min_record_count=0):
        """Wait until `topic` has at least `min_record_count` records, and return all of them."""
        if min_record_count:
            wait_until(
                f"{min_record_count} records in {topic}",
                lambda: self.count_records(topic) >= min_record_count,
                PROGRESS_TIMEOUT_SECONDS,
            )
        return [
            ConsumedRecord(
                partition=message.partition(),
                offset=message.offset(),
                key=message.key(),
                value=message.value(),
                headers=dict(message.headers() or ()),
            )
            for message in external_client.read_topic(self.bootstrap_servers, self.prefix + topic)
        ]

    @cached_property
    def _group_client(self):
        return external_client.create_group_client(self.bootstrap_servers, self.prefix + CONSUMER_GROUP_ID)

    def get_committed_offsets(self):
        """Return the consumer group's committed offsets by partition number."""
        return external_client.fetch_committed_offsets(self._group_client, self.list_partitions(SIGN_IN_TOPIC))

    @retry_while_broker_is_loading
    def move_group(self, offsets_by_partition):
        """Set the consumer group's offsets, as `kafka-consumer-groups --reset-offsets` does. It must be empty."""
        offsets = [TopicPartition(self.prefix + SIGN_IN_TOPIC, *item) for item in offsets_by_partition.items()]
        self._group_client.commit(offsets=offsets, asynchronous=False)

    def wait_until_committed(self, record_count):
        """Wait until the sum of the consumer group's committed offsets is `record_count`."""
        wait_until(
            f"the offsets of {record_count} records to be committed",
            lambda: sum(self.get_committed_offsets().values()) == record_count,
            PROGRESS_TIMEOUT_SECONDS,
        )
