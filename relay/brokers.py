"""Connections to the brokers, on kafka-python's network layer, which runs only while this class polls it."""

import time
from collections.abc import Collection, Iterable
from typing import Any

from kafka.errors import KafkaConnectionError, KafkaError
from kafka.future import Future

from runtime.kafka.clients import create_network_client
from runtime.kafka.metadata import (
    TopicMetadata,
    build_metadata_request,
    parse_metadata_response,
    sort_brokers_by_readiness,
)
from runtime.kafka.settings import KafkaSettings

MAX_RESPONSE_BYTES = 16 << 20
MAX_POLL_SECONDS = 1
IDLE_POLL_SECONDS = 0.1
MAX_THROTTLE_WAIT_SECONDS = 5


class BrokerConnections:
    """A broker is unreachable from a failed request until it responds to a probe, for which nothing waits."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._client: Any = None
        self._probes_of_unreachable: dict[int, Future] = {}

    def poll_connections(self) -> None:
        """Connect if necessary, notice closed connections, and advance the probes. Raises `KafkaError`."""
        if self._client is None:
            self._client = create_network_client(self._settings, receive_message_max_bytes=MAX_RESPONSE_BYTES)
        self._client.poll(timeout_ms=0)
        for node_id, probe in list(self._probes_of_unreachable.items()):
            if probe.succeeded():
                del self._probes_of_unreachable[node_id]
            elif probe.failed():
                self._probes_of_unreachable[node_id] = self.send_request(node_id, build_metadata_request([]))

    def wait_idle(self) -> None:
        """Block briefly. A probe or a SASL reauthentication takes many polls, and would time out in a long pause."""
        if self._client is None:
            time.sleep(IDLE_POLL_SECONDS)
        else:
            self._client.poll(timeout_ms=IDLE_POLL_SECONDS * 1000)

    def is_reachable(self, node_id: int) -> bool:
        return node_id not in self._probes_of_unreachable

    def mark_unreachable(self, node_id: int, failed_request: Future) -> None:
        self._probes_of_unreachable[node_id] = failed_request

    def is_throttled(self, node_id: int) -> bool:
        """Return whether the connection is open, but paused for the `throttle_time_ms` of a response."""
        return bool(self._client.connected(node_id) and not self._client.is_ready(node_id))

    def send_request(self, node_id: int, request: Any) -> Future:
        """The future fails if there is no response within `REQUEST_TIMEOUT_MS`."""
        try:
            return self._client.send(node_id, request)
        except KafkaError as error:
            return Future().failure(error)

    def wait_for_event(self, requests: Collection[Future], deadline: float = float("inf")) -> None:
        """Do network I/O until a request is done, a timer such as a throttle expires, or `deadline` passes."""
        if not any(request.is_done for request in requests):
            timeout_seconds = min(MAX_POLL_SECONDS, max(0, deadline - time.monotonic()))
            self._client.poll(timeout_ms=timeout_seconds * 1000)

    def fetch_metadata(self, topics: Iterable[str]) -> list[TopicMetadata] | None:
        """Return None if every open connection stays throttled. Raises `KafkaError` if no broker is reachable."""
        self._wait_while_throttled()
        node_ids = [node_id for node_id in sort_brokers_by_readiness(self._client) if self.is_reachable(node_id)]
        error: object = "no broker is reachable"
        for node_id in node_ids:
            if self.is_throttled(node_id):
                return None  # Brokers with a usable connection come first, and a new connection would evade the quota.
            request = self.send_request(node_id, build_metadata_request(topics))
            while not request.is_done:
                self.wait_for_event([request])
            if request.succeeded():
                self._client.cluster.update_metadata(request.value)
                return parse_metadata_response(request.value)
            self.mark_unreachable(node_id, request)
            error = f"request to broker {node_id} failed: {request.exception}"
        self.close()
        raise KafkaConnectionError(error)

    def check_connection(self) -> None:
        self.poll_connections()
        self.fetch_metadata([])

    def close(self) -> None:
        client, self._client = self._client, None
        self._probes_of_unreachable = {}
        if client is not None:
            client.close()

    def _wait_while_throttled(self) -> None:
        """While a backlog drains under a quota, the connections are usable only at the moment a throttle expires."""
        deadline = time.monotonic() + MAX_THROTTLE_WAIT_SECONDS
        node_ids = [broker.node_id for broker in self._client.cluster.brokers() if self.is_reachable(broker.node_id)]
        while (
            any(map(self.is_throttled, node_ids))
            and not any(map(self._client.is_ready, node_ids))
            and time.monotonic() < deadline
        ):
            self.wait_for_event([], deadline)
