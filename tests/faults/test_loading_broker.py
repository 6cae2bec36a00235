"""A broker that is named as a leader or a coordinator before it has loaded the logs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from confluent_kafka.admin import NewTopic

from consumer.settings import DEAD_LETTER_TOPIC, SIGN_IN_TOPIC
from runtime.kafka.settings import KafkaSettings
from scripts.cli.status_checks import run_status_checks
from scripts.stack.child import wait_until
from scripts.stack.external_client import create_group_client, fetch_committed_offsets
from scripts.stack.kafka import KafkaBroker
from tests.support.kafka import KafkaHelper

# The broker takes long enough to create this many logs that the first requests arrive before it has finished.
PARTITION_COUNT = 150


@pytest.fixture
def kafka_client(world_readable_directory):
    with KafkaBroker(world_readable_directory / "kafka", {"offsets.topic.num.partitions": PARTITION_COUNT}) as broker:
        yield KafkaHelper(broker.wait_until_ready().bootstrap_servers)


def create_sign_in_topic_without_waiting_for_leaders(kafka_client):
    name = kafka_client.prefix + SIGN_IN_TOPIC
    kafka_client.admin.create_topics([NewTopic(name, PARTITION_COUNT)])[name].result()
    wait_until("the topic's metadata", lambda: kafka_client.list_partitions(SIGN_IN_TOPIC))


def test_status_waits_for_partition_leaders(db, kafka_client):
    settings = KafkaSettings(kafka_bootstrap_servers=kafka_client.bootstrap_servers, kafka_prefix=kafka_client.prefix)
    kafka_client.create_topics(DEAD_LETTER_TOPIC)
    with closing(create_group_client(kafka_client.bootstrap_servers, "other-group")) as group_client:
        # `status` would otherwise wait for the coordinator, and the leaders would be ready by then.
        fetch_committed_offsets(group_client, kafka_client.list_partitions(DEAD_LETTER_TOPIC))
    create_sign_in_topic_without_waiting_for_leaders(kafka_client)

    result = run_status_checks(db.url, settings)["consumer_lag"]

    assert result.remediation is None
    assert result.details["records"] == 0


def test_external_client_waits_for_partition_leaders_and_coordinator(kafka_client):
    create_sign_in_topic_without_waiting_for_leaders(kafka_client)

    with ThreadPoolExecutor() as executor:
        records = executor.submit(kafka_client.read_topic, SIGN_IN_TOPIC)
        assert kafka_client.count_records(SIGN_IN_TOPIC) == 0
        assert records.result() == []
    assert kafka_client.get_committed_offsets() == {}
