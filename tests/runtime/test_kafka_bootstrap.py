"""Connecting to Kafka when a bootstrap server is unresponsive or gone."""

import socket
from contextlib import closing
from unittest import mock
from urllib.parse import urlsplit

import pytest
from kafka.errors import KafkaConnectionError
from kafka.net import KafkaNetClient
from kafka.net.transport import KafkaSSLTransport

from runtime.kafka import clients, tls_handshake
from runtime.kafka.settings import KafkaSettings
from tests.support.proxy import FaultInjectionProxy, ProxyMode


@pytest.fixture(autouse=True)
def use_short_timeout_and_configured_order(monkeypatch):
    monkeypatch.setattr(clients, "CONNECT_TIMEOUT_MS", 1500)
    monkeypatch.setattr(clients, "random", mock.Mock())


@pytest.fixture
def unresponsive_address():
    """The kernel accepts connections to this address, and nothing reads from them."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def partly_unresponsive_settings(kafka_client, unresponsive_address):
    return KafkaSettings(kafka_bootstrap_servers=f"{unresponsive_address},{kafka_client.bootstrap_servers}")


def list_broker_addresses(network_client):
    return [f"{broker.host}:{broker.port}" for broker in network_client.cluster.brokers()]


def test_network_client_connects_when_first_server_is_unresponsive(kafka_client, partly_unresponsive_settings):
    with closing(clients.create_network_client(partly_unresponsive_settings)) as client:
        assert list_broker_addresses(client) == [kafka_client.bootstrap_servers]


def test_admin_client_connects_when_first_server_is_unresponsive(kafka_client, partly_unresponsive_settings):
    kafka_client.create_topics("events", partitions=1)
    with clients.open_admin_client(partly_unresponsive_settings) as admin_client:
        assert kafka_client.prefix + "events" in admin_client.list_topics()


def test_consumer_connects_when_first_server_is_unresponsive(kafka_client, partly_unresponsive_settings):
    kafka_client.create_topics("events", partitions=1)
    consumer = clients.create_consumer(partly_unresponsive_settings)
    try:
        assert consumer.partitions_for_topic(kafka_client.prefix + "events") == {0}
    finally:
        clients.close_consumer(consumer)


def test_next_client_starts_with_server_that_last_worked(kafka_client, partly_unresponsive_settings):
    clients.create_network_client(partly_unresponsive_settings).close()
    with mock.patch.object(clients, "KafkaNetClient", wraps=KafkaNetClient) as client_spy:
        clients.create_network_client(partly_unresponsive_settings).close()
    assert [call.kwargs["bootstrap_servers"] for call in client_spy.call_args_list] == [
        [kafka_client.bootstrap_servers]
    ]


def test_next_client_uses_discovered_broker_when_bootstrap_server_is_gone(kafka_client):
    with closing(FaultInjectionProxy(f"tcp://{kafka_client.bootstrap_servers}")) as proxy:
        settings = KafkaSettings(kafka_bootstrap_servers=urlsplit(proxy.url).netloc)
        clients.create_network_client(settings).close()
        proxy.mode = ProxyMode.BLACKHOLE
        with closing(clients.create_network_client(settings)) as client:
            assert list_broker_addresses(client) == [kafka_client.bootstrap_servers]


def test_candidate_servers_are_limited_when_cluster_is_large(monkeypatch):
    settings = KafkaSettings(kafka_bootstrap_servers="127.0.0.1:1")
    monkeypatch.setitem(clients._discovered_brokers, settings, [f"127.0.0.1:{port}" for port in range(1, 50)])
    assert len(clients._list_candidate_servers(settings)) == 1 + clients.MAX_DISCOVERED_BROKERS_PER_ATTEMPT


def test_unpatched_tls_handshake_outlasts_bootstrap_timeout(unresponsive_address, monkeypatch):
    """If this fails after an upgrade of kafka-python, delete `runtime.kafka.tls_handshake`."""
    monkeypatch.setattr(KafkaSSLTransport, "handshake", tls_handshake.original_handshake)
    with closing(KafkaNetClient(bootstrap_servers=unresponsive_address, security_protocol="SSL")) as client:
        bootstrap_future = client._manager.bootstrap_async(timeout_ms=200)
        client.poll(timeout_ms=1000, future=bootstrap_future)
        assert not bootstrap_future.is_done
        for key in list(client._net._selector.get_map().values()):
            key.fileobj.close()  # Closing the client does not close a socket that is in its handshake.


def test_patched_tls_handshake_times_out_when_server_is_unresponsive(unresponsive_address, monkeypatch):
    monkeypatch.setattr(clients, "CONNECT_TIMEOUT_MS", 200)
    monkeypatch.setattr(tls_handshake, "HANDSHAKE_TIMEOUT_SECONDS", 0.2)
    settings = KafkaSettings(kafka_bootstrap_servers=unresponsive_address, kafka_security_protocol="SSL")
    with pytest.raises(KafkaConnectionError, match=r"Handshake failed.*timed out"):
        clients.create_network_client(settings)
