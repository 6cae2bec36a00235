"""Factories for kafka-python clients. A client that fails to connect is closed, and the error names the cause."""

import random
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.errors import KafkaConnectionError, KafkaError, SaslAuthenticationFailedError
from kafka.net import KafkaNetClient

from runtime.kafka.oauth import get_token_provider
from runtime.kafka.patches import apply_patches, capture_bootstrap_errors
from runtime.kafka.settings import KafkaSettings
from runtime.kafka.tls_handshake import apply_handshake_timeout

REQUEST_TIMEOUT_MS = 10_000
CONNECT_TIMEOUT_MS = 5_000
CLOSE_TIMEOUT_MS = 2_000
# Each server can take `CONNECT_TIMEOUT_MS`, so trying every broker of a large cluster would trigger the watchdog.
MAX_DISCOVERED_BROKERS_PER_ATTEMPT = 3

_CONSUMER_DEFAULTS = {
    "enable_auto_commit": False,
    "auto_offset_reset": "earliest",
    "isolation_level": "read_committed",
    "allow_auto_create_topics": False,
    "metadata_max_age_ms": 30_000,
    "metrics_enabled": False,
    "fetch_max_bytes": 16 << 20,
}

# These outlive a client, so that its replacement can connect even if the configured servers are gone.
_discovered_brokers: dict[KafkaSettings, list[str]] = {}
_last_working_servers: dict[KafkaSettings, str] = {}


def create_consumer(settings: KafkaSettings, **options: Any) -> Any:
    """Return a connected `KafkaConsumer` that commits nothing by itself and reads only committed transactions."""
    return _create_client(KafkaConsumer, settings, **_CONSUMER_DEFAULTS | options)


def close_consumer(consumer: Any) -> None:
    consumer.close(autocommit=False, timeout_ms=CLOSE_TIMEOUT_MS)


def create_producer(settings: KafkaSettings) -> Any:
    """Return a connected `KafkaProducer`, for commands that send a few records."""
    return _create_client(KafkaProducer, settings, allow_auto_create_topics=False, max_block_ms=REQUEST_TIMEOUT_MS)


@contextmanager
def open_admin_client(settings: KafkaSettings) -> Iterator[Any]:
    with closing(_create_client(KafkaAdminClient, settings)) as client:
        yield client


def create_network_client(settings: KafkaSettings, **options: Any) -> Any:
    """Return a connected `KafkaNetClient`, the layer below the other clients. Raises `KafkaConnectionError`."""
    apply_patches()
    apply_handshake_timeout()
    # The admin client passes its metrics registry, in which a second attempt could not register again.
    config = _build_client_config(settings) | options | {"metrics": None}
    errors: list[Exception] = []
    # Each server gets its own client, because kafka-python lets one unresponsive server use up the whole timeout.
    for server in _list_candidate_servers(settings):
        client = KafkaNetClient(**config | {"bootstrap_servers": [server]})
        with capture_bootstrap_errors() as bootstrap_errors:
            try:
                client.check_version(timeout_ms=CONNECT_TIMEOUT_MS)
            except KafkaError as error:
                client.close()
                errors += [*bootstrap_errors, error]
                continue
        _last_working_servers[settings] = server
        _remember_brokers(settings, client.cluster)
        client.cluster.add_listener(partial(_remember_brokers, settings))
        return client
    raise KafkaConnectionError(_describe_bootstrap_failure(settings, errors))


def _list_candidate_servers(settings: KafkaSettings) -> list[str]:
    """Return the server that last worked, the configured servers, and then some of the discovered brokers."""
    configured_servers = settings.list_bootstrap_servers()
    random.shuffle(configured_servers)
    last_working_server = _last_working_servers.get(settings, configured_servers[0])
    servers = list(dict.fromkeys([last_working_server, *configured_servers]))
    other_brokers = [broker for broker in _discovered_brokers.get(settings, []) if broker not in servers]
    random.shuffle(other_brokers)
    return servers + other_brokers[:MAX_DISCOVERED_BROKERS_PER_ATTEMPT]


def _remember_brokers(settings: KafkaSettings, cluster: Any) -> None:
    _discovered_brokers[settings] = [
        f"[{broker.host}]:{broker.port}" if ":" in broker.host else f"{broker.host}:{broker.port}"
        for broker in cluster.brokers()
    ]


def _create_client(client_class: Callable[..., Any], settings: KafkaSettings, **options: Any) -> Any:
    config = _build_client_config(settings) | options
    return client_class(**config, kafka_client=partial(create_network_client, settings))


def _describe_bootstrap_failure(settings: KafkaSettings, errors: list[Exception]) -> str:
    # The broker closes the connection when it rejects a password, so some attempts report only a disconnect.
    for error in errors:
        if isinstance(error, SaslAuthenticationFailedError):
            return f"Kafka rejected the user name or password (UA_KAFKA_SASL_USERNAME, UA_KAFKA_SASL_PASSWORD): {error}"
    message = f"cannot reach Kafka at {settings.kafka_bootstrap_servers} over {settings.kafka_security_protocol}"
    if settings.kafka_sasl_username and "disconnected" in str(errors[0]):
        message += ", or it rejected the user name or password"
    return f"{message}: {errors[0]}"


def _build_client_config(settings: KafkaSettings) -> dict[str, Any]:
    return {
        "client_id": "user-activity",
        "request_timeout_ms": REQUEST_TIMEOUT_MS,
        "reconnect_backoff_max_ms": 1000,
        "security_protocol": settings.kafka_security_protocol,
        "ssl_context": settings.create_ssl_context(),
        "sasl_mechanism": settings.kafka_sasl_mechanism,
        "sasl_plain_username": settings.kafka_sasl_username,
        "sasl_plain_password": settings.kafka_sasl_password,
        "sasl_oauth_token_provider": get_token_provider(settings) if settings.kafka_oauth_token_url else None,
    }
