"""`UA_KAFKA_COMPRESSION`, checked through librdkafka and in the batches that the broker stored."""

from contextlib import closing

import pytest
from kafka.protocol.consumer import FetchRequest
from kafka.record import MemoryRecords

from runtime.kafka.clients import create_network_client
from runtime.kafka.settings import KafkaSettings
from tests.support.harness import run_cli
from tests.support.outbox import assert_topic_has_rows_in_order, insert_numbered_rows

TOPIC = "orders"
CODEC_IDS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}  # From Kafka's record batch format.
DEFAULT_CODEC = "none"
MAX_FETCH_BYTES = 1 << 19


def fetch_first_stored_batch(kafka_client):
    partition = FetchRequest.FetchTopic.FetchPartition(partition=0, fetch_offset=0, partition_max_bytes=MAX_FETCH_BYTES)
    topic = FetchRequest.FetchTopic(topic=kafka_client.prefix + TOPIC, partitions=[partition])
    request = FetchRequest(replica_id=-1, max_bytes=MAX_FETCH_BYTES, topics=[topic], min_version=11, max_version=11)
    settings = KafkaSettings(kafka_bootstrap_servers=kafka_client.bootstrap_servers)
    with closing(create_network_client(settings)) as client:
        (broker,) = client.cluster.brokers()
        future = client.send(broker.node_id, request)
        client.poll(future=future)
    return MemoryRecords(future.value.responses[0].partitions[0].records).next_batch()


@pytest.mark.parametrize("codec", CODEC_IDS)
def test_relay_publishes_with_configured_codec(harness, db, kafka_client, codec):
    kafka_client.create_topics(TOPIC, partitions=1)
    row_count = insert_numbered_rows(db, TOPIC, 100, payload_bytes=1000)

    harness.start_process("relay", **{"UA_KAFKA_COMPRESSION": codec} if codec != DEFAULT_CODEC else {})

    harness.wait_until_outbox_empty()
    assert_topic_has_rows_in_order(kafka_client, TOPIC, row_count)
    assert fetch_first_stored_batch(kafka_client).compression_type == CODEC_IDS[codec]


def test_relay_exits_with_error_when_codec_is_unknown(harness):
    result = run_cli("relay", **harness.get_role_settings("relay"), UA_KAFKA_COMPRESSION="brotli")
    assert result.returncode != 0
    assert "UA_KAFKA_COMPRESSION" in result.stdout + result.stderr
