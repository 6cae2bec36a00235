"""Debezium's outbox event router on a standalone Kafka Connect worker."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.environment import BenchmarkEnvironment
from scripts.stack.child import reserve_free_port, wait_until
from scripts.stack.kafka import build_java_command, write_properties
from scripts.stack.process import ServiceProcess

THROUGHPUT_CONFIG = {"poll.interval.ms": "10", "producer.override.linger.ms": "10"}
LATENCY_CONFIG = {"poll.interval.ms": "1", "producer.override.linger.ms": "0"}

STARTUP_TIMEOUT_SECONDS = 180
STREAMING_TIMEOUT_SECONDS = 120

_POM_PATH = Path(__file__).with_name("debezium.xml")
_MAIN_CLASS = "org.apache.kafka.connect.cli.ConnectStandalone"
_HEAP_OPTIONS = ("-Xms256m", "-Xmx2g")  # The defaults of Kafka's connect-standalone.sh.


class DebeziumProcess(ServiceProcess):
    """The constructor creates the publication and the replication slot. Call `configure_connector` once it is ready."""

    def __init__(self, environment: BenchmarkEnvironment) -> None:
        self._environment = environment
        work_directory = environment.stack.work_directory
        port = reserve_free_port()
        worker_config = {
            "bootstrap.servers": environment.bootstrap_servers,
            "listeners": f"http://127.0.0.1:{port}",
            "offset.storage.file.filename": work_directory / "debezium.offsets",
            "plugin.discovery": "service_load",
            "key.converter": "org.apache.kafka.connect.converters.ByteArrayConverter",
            "value.converter": "org.apache.kafka.connect.converters.ByteArrayConverter",
        }
        properties_path = write_properties(work_directory / "connect.properties", worker_config)
        command = build_java_command(_POM_PATH, *_HEAP_OPTIONS, _MAIN_CLASS, properties_path)
        super().__init__("debezium", work_directory, {"UA_PORT": str(port)}, command, readiness_path="/connectors")
        environment.connection.execute("CREATE PUBLICATION outbox FOR TABLE outbox WITH (publish = 'insert')")
        environment.connection.execute("SELECT pg_create_logical_replication_slot('debezium', 'pgoutput')")

    def configure_connector(self, tuning_config: Mapping[str, str]) -> None:
        """Create or update the connector, and wait until it streams from the replication slot."""
        database_url = urlsplit(self._environment.database_url)
        connector_config = {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": database_url.hostname,
            "database.port": database_url.port,
            "database.user": database_url.username,
            "database.password": database_url.password,
            "database.dbname": self._environment.name,
            "topic.prefix": "bench",
            "plugin.name": "pgoutput",
            "publication.name": "outbox",
            "publication.autocreate.mode": "disabled",
            "table.include.list": "user_activity.outbox",
            "column.include.list": r"user_activity\.outbox\.(id|topic|key|payload|headers)",
            "snapshot.mode": "no_data",
            "extended.headers.enabled": "false",
            "max.batch.size": 8192,
            "max.queue.size": 32768,
            "producer.override.acks": "all",
            "producer.override.batch.size": 262144,
            "transforms": "outbox",
            "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
            "transforms.outbox.route.by.field": "topic",
            "transforms.outbox.route.topic.replacement": self._environment.kafka_prefix + "${routedByValue}",
            "transforms.outbox.table.field.event.key": "key",
            "transforms.outbox.table.fields.additional.placement": "headers:header",
            **tuning_config,
        }
        self.send_request("PUT", "/connectors/outbox/config", json=connector_config).raise_for_status()
        wait_until(
            "Debezium's replication slot to become active",
            lambda: self._environment.fetch_value("SELECT active FROM pg_replication_slots"),
            timeout_seconds=STREAMING_TIMEOUT_SECONDS,
        )
