"""Connection errors of a Kafka client: raised during the bootstrap, and logged after it."""

import gc
import json
import logging
from contextlib import closing
from unittest import mock

import pytest
from kafka.errors import KafkaConnectionError

from runtime.kafka import clients
from runtime.kafka.settings import KafkaSettings
from runtime.telemetry.logs import JsonLogHandler
from scripts.stack.child import reserve_free_port

# kafka-python leaves the socket of a rejected connection to the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")


@pytest.fixture(autouse=True)
def collect_leaked_sockets():
    """Collect them while the warning is ignored, and not during a later test."""
    yield
    gc.collect()


def use_json_log_handler():
    """Log as a process does. pytest's handlers would retain the records, and through them the leaked sockets."""
    return mock.patch.object(logging.getLogger(), "handlers", [JsonLogHandler()])


def read_connection_manager_messages(capsys):
    entries = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    return [entry["message"] for entry in entries if entry["logger"] == "kafka.net.manager"]


def test_bootstrap_error_is_raised_with_cause_and_not_logged(capsys, monkeypatch):
    monkeypatch.setattr(clients, "CONNECT_TIMEOUT_MS", 500)
    address = f"127.0.0.1:{reserve_free_port()}"
    expected_message = f"cannot reach Kafka at {address} over PLAINTEXT: KafkaConnectionError"
    with use_json_log_handler(), pytest.raises(KafkaConnectionError, match=expected_message):
        clients.create_network_client(KafkaSettings(kafka_bootstrap_servers=address))
    assert read_connection_manager_messages(capsys) == []


def test_connection_error_after_bootstrap_is_logged(kafka_client, capsys):
    settings = KafkaSettings(kafka_bootstrap_servers=kafka_client.bootstrap_servers)
    with closing(clients.create_network_client(settings)) as client:
        # The shared broker cannot be stopped, so its address is replaced in the client's metadata.
        (broker,) = client.cluster.brokers()
        broker.port = reserve_free_port()
        with use_json_log_handler(), pytest.raises(KafkaConnectionError):
            client.await_ready(broker.node_id)
    (message,) = read_connection_manager_messages(capsys)
    assert message.startswith("Connection failed")
