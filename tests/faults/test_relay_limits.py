"""The relay on a broker that closes the connection on a request over 1 MB, and that has a produce quota."""

import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

import kafka.net.manager
import pytest
from kafka.protocol.admin import AlterClientQuotasRequest

from relay import batch
from runtime.kafka.clients import create_network_client
from runtime.kafka.settings import KafkaSettings
from scripts.stack.kafka import KafkaBroker
from tests.support.harness import wait_for_log_entries
from tests.support.in_process_relay import open_relay
from tests.support.kafka import KafkaHelper
from tests.support.outbox import assert_topic_has_rows_in_order, insert_numbered_rows

TOPIC = "orders"
OTHER_TOPIC = "payments"
MAX_REQUEST_BYTES = 1_000_000
QUOTA_BYTES_PER_SECOND = 1_000_000
PAYLOAD_BYTES = 1000
BROKER_CONFIG = {
    "socket.request.max.bytes": MAX_REQUEST_BYTES,
    "quota.window.num": 2,  # With the default of 11 windows, the first 10 MB are not throttled.
}


@pytest.fixture(scope="module")
def limited_broker():
    with (
        tempfile.TemporaryDirectory(prefix="user-activity-") as directory,
        KafkaBroker(Path(directory) / "kafka", BROKER_CONFIG) as broker,
    ):
        yield broker.wait_until_ready()


@pytest.fixture
def kafka_client(limited_broker):
    with closing(KafkaHelper(limited_broker.bootstrap_servers)) as kafka_client:
        yield kafka_client


@pytest.fixture
def produce_quota(kafka_client):
    alter_produce_quota(kafka_client, remove=False)
    yield
    alter_produce_quota(kafka_client, remove=True)


@pytest.fixture
def relay(db, kafka_client):
    with open_relay(db, kafka_client) as relay:
        relay.brokers.check_connection()
        yield relay


@pytest.fixture
def connection_spy(relay):
    """Records the connections that are opened after the relay's first."""
    with mock.patch.object(kafka.net.manager, "create_connection", wraps=kafka.net.manager.create_connection) as spy:
        yield spy


def alter_produce_quota(kafka_client, *, remove):
    entry_class = AlterClientQuotasRequest.EntryData
    entry = entry_class(
        entity=[entry_class.EntityData(entity_type="client-id", entity_name="user-activity")],
        ops=[entry_class.OpData(key="producer_byte_rate", value=QUOTA_BYTES_PER_SECOND, remove=remove)],
    )
    settings = KafkaSettings(kafka_bootstrap_servers=kafka_client.bootstrap_servers)
    with closing(create_network_client(settings)) as client:
        (broker,) = client.cluster.brokers()
        future = client.send(broker.node_id, AlterClientQuotasRequest(entries=[entry], validate_only=False))
        client.poll(future=future)
    assert future.value.entries[0].error_code == 0


def test_relay_stays_connected_when_backlog_exceeds_request_limit(relay, connection_spy, db, kafka_client):
    kafka_client.create_topics(TOPIC, OTHER_TOPIC)
    small_row_count = insert_numbered_rows(db, TOPIC, 3000, payload_bytes=PAYLOAD_BYTES)
    large_row_count = insert_numbered_rows(db, OTHER_TOPIC, 3, payload_bytes=MAX_REQUEST_BYTES - 1000)

    relay.drain_topic(db, TOPIC)
    relay.drain_topic(db, OTHER_TOPIC)

    assert_topic_has_rows_in_order(kafka_client, TOPIC, small_row_count)
    assert_topic_has_rows_in_order(kafka_client, OTHER_TOPIC, large_row_count)
    assert connection_spy.call_count == 0


def test_row_above_request_limit_is_parked_and_blocks_only_its_key(harness, db, kafka_client):
    kafka_client.create_topics(TOPIC, partitions=1)
    oversized_row = db.insert_outbox_row(TOPIC, b"key", bytes(MAX_REQUEST_BYTES + 1))
    db.insert_outbox_row(TOPIC, b"key", b"blocked")
    row_count = insert_numbered_rows(db, TOPIC, 100)

    relay = harness.start_process("relay")

    (parked_entry,) = wait_for_log_entries(relay, "parked")
    assert parked_entry["id"] == oversized_row.id
    assert "socket.request.max.bytes" in parked_entry["error"]
    kafka_client.read_topic(TOPIC, min_record_count=row_count)
    assert_topic_has_rows_in_order(kafka_client, TOPIC, row_count)


@pytest.mark.usefixtures("produce_quota")
@pytest.mark.parametrize("max_message_bytes", [2 * MAX_REQUEST_BYTES, 50_000], ids=["large batches", "small batches"])
def test_relay_drains_in_order_on_one_connection_under_quota(
    relay, connection_spy, db, kafka_client, caplog, max_message_bytes
):
    kafka_client.create_topics(TOPIC, partitions=2, max_message_bytes=max_message_bytes)
    row_count = insert_numbered_rows(db, TOPIC, 4000, payload_bytes=PAYLOAD_BYTES)

    relay.drain_topic(db, TOPIC)

    assert "throttled by broker" in caplog.text
    assert connection_spy.call_count == 0
    assert_topic_has_rows_in_order(kafka_client, TOPIC, row_count)


@pytest.mark.usefixtures("produce_quota")
def test_new_topic_is_published_while_backlog_is_throttled(relay, db, kafka_client, monkeypatch):
    monkeypatch.setattr(batch, "PUBLISH_TIME_LIMIT_SECONDS", 1)
    kafka_client.create_topics(TOPIC, OTHER_TOPIC, partitions=1)
    insert_numbered_rows(db, TOPIC, 20_000, payload_bytes=PAYLOAD_BYTES)
    (node_id,) = kafka_client.admin.list_topics().brokers
    relay.run_until("the relay to be throttled", lambda: relay.brokers.is_throttled(node_id))

    db.insert_outbox_row(OTHER_TOPIC)
    relay.drain_topic(db, OTHER_TOPIC)

    assert db.count_rows("outbox WHERE topic = %s", TOPIC) > 0
