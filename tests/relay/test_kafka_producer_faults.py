"""The reasons why the relay does not use `KafkaProducer`, reproduced on a real broker.

If all of these tests fail after an upgrade of kafka-python, reconsider `relay/publisher.py`.
"""

import time
from contextlib import closing
from urllib.parse import urlsplit

import kafka.net.manager
import pytest
from kafka import KafkaProducer
from kafka.errors import KafkaTimeoutError, MessageSizeTooLargeError

from scripts.stack.child import wait_until
from tests.support.proxy import FaultInjectionProxy, ProxyMode

TOPIC = "events"
SEND_TIMEOUT_SECONDS = 30
DELIVERY_TIMEOUT_SECONDS = 4


@pytest.fixture
def topic_name(kafka_client):
    kafka_client.create_topics(TOPIC, partitions=1)
    return kafka_client.prefix + TOPIC


@pytest.fixture
def kafka_proxy(kafka_client, monkeypatch):
    """A proxy for every connection of kafka-python, including those to the broker's advertised address."""
    create_connection = kafka.net.manager.create_connection
    with closing(FaultInjectionProxy(f"tcp://{kafka_client.bootstrap_servers}")) as proxy:
        proxy_address = urlsplit(proxy.url)

        def connect_to_proxy(selector, _host, _port, *arguments, **options):
            return create_connection(selector, proxy_address.hostname, proxy_address.port, *arguments, **options)

        monkeypatch.setattr(kafka.net.manager, "create_connection", connect_to_proxy)
        yield proxy


@pytest.fixture
def disconnected_producer(kafka_client, kafka_proxy, topic_name):
    """A producer that has published `initial`, and cannot reconnect until the test changes the proxy's mode."""
    producer = KafkaProducer(
        bootstrap_servers=kafka_client.bootstrap_servers,
        batch_size=1,  # Each record has its own batch, and therefore its own deadline.
        delivery_timeout_ms=DELIVERY_TIMEOUT_SECONDS * 1000,
        request_timeout_ms=DELIVERY_TIMEOUT_SECONDS * 1000 // 2,
        max_in_flight_requests_per_connection=1,
        reconnect_backoff_max_ms=100,
    )
    with closing(producer):
        producer.send(topic_name, b"initial").get(SEND_TIMEOUT_SECONDS)
        network_client = producer._sender._client
        (broker,) = network_client.cluster.brokers()
        kafka_proxy.mode = ProxyMode.DISCONNECT
        wait_until("the producer to disconnect", lambda: network_client.is_disconnected(broker.node_id))
        yield producer
        kafka_proxy.mode = ProxyMode.FORWARD


def test_rejected_record_fails_later_sends_to_other_topics(kafka_client, topic_name):
    kafka_client.create_topics("size-limited", partitions=1, max_message_bytes=1000)
    with closing(KafkaProducer(bootstrap_servers=kafka_client.bootstrap_servers)) as producer:
        producer.send(topic_name, b"before").get(SEND_TIMEOUT_SECONDS)
        with pytest.raises(MessageSizeTooLargeError):
            producer.send(kafka_client.prefix + "size-limited", bytes(2000)).get(SEND_TIMEOUT_SECONDS)
        with pytest.raises(MessageSizeTooLargeError):
            producer.send(topic_name, b"after").get(SEND_TIMEOUT_SECONDS)


def test_record_overtakes_timed_out_record_with_same_key(kafka_client, kafka_proxy, disconnected_producer, topic_name):
    first_future = disconnected_producer.send(topic_name, b"first", key=b"key")
    time.sleep(DELIVERY_TIMEOUT_SECONDS * 0.75)  # The second record is queued shortly before the first expires.
    second_future = disconnected_producer.send(topic_name, b"second", key=b"key")
    with pytest.raises(KafkaTimeoutError, match="Expiring 1 record"):
        first_future.get(SEND_TIMEOUT_SECONDS)
    kafka_proxy.mode = ProxyMode.FORWARD
    second_future.get(SEND_TIMEOUT_SECONDS)
    assert [record.value for record in kafka_client.read_topic(TOPIC)] == [b"initial", b"second"]


def test_sender_thread_publishes_after_close_times_out(kafka_client, kafka_proxy, disconnected_producer, topic_name):
    future = disconnected_producer.send(topic_name, b"after close")
    with pytest.raises(KafkaTimeoutError):
        disconnected_producer.close(timeout=0.1)
    kafka_proxy.mode = ProxyMode.FORWARD
    future.get(SEND_TIMEOUT_SECONDS)
    assert [record.value for record in kafka_client.read_topic(TOPIC)] == [b"initial", b"after close"]
