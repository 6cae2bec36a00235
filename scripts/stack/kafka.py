"""Temporary Apache Kafka servers in KRaft mode: one broker, or three brokers and a controller."""

import subprocess
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from runtime.errors import CommandError
from scripts.stack.child import LOG_TAIL_LENGTH, ChildProcess, reserve_free_port
from scripts.stack.programs import find_java, resolve_classpath

CLUSTER_BROKER_COUNT = 3
CLUSTER_HEAP_MEGABYTES = 384
DEFAULT_HEAP_MEGABYTES = 1024

_POM_PATH = Path(__file__).with_name("kafka.xml")
_STARTED_LOG_MESSAGE = "Kafka Server started"
_CLUSTER_ID_LENGTH = 22  # Kafka parses the id as 16 bytes in unpadded Base64.

# Only the C1 compiler: a short-lived JVM exits before the CPU time that C2 uses is recovered.
_FAST_STARTUP_JVM_OPTIONS = ("-XX:TieredStopAtLevel=1",)

_DEFAULT_CONFIG = {
    "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL",
    "controller.listener.names": "CONTROLLER",
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": 0,
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "log.cleaner.dedupe.buffer.size": 8 * 1024 * 1024,
    # After a crash, a broker can register again only when its previous session has expired.
    "broker.session.timeout.ms": 4000,
    "broker.heartbeat.interval.ms": 500,
}
_REPLICATION_CONFIG = {
    "default.replication.factor": CLUSTER_BROKER_COUNT,
    "offsets.topic.replication.factor": CLUSTER_BROKER_COUNT,
    "transaction.state.log.replication.factor": CLUSTER_BROKER_COUNT,
    "transaction.state.log.min.isr": 2,
    "min.insync.replicas": 2,
}


def build_java_command(pom_path: Path, *arguments: str) -> list[str]:
    """Return a `java` command with the dependencies of `pom_path` on its class path. Downloads them on first use."""
    classpath = resolve_classpath(pom_path)
    return [str(find_java()), "-XX:+UseParallelGC", "-XX:-UsePerfData", "-cp", classpath, *arguments]


def write_properties(path: Path, properties: Mapping[str, object]) -> str:
    """Write a Java properties file, and return its path as a command-line argument."""
    path.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
    return str(path)


class _KafkaNode(ChildProcess):
    controller_address: str
    cluster_id: str

    def __init__(
        self,
        data_directory: Path,
        config: Mapping[str, object],
        format_options: Sequence[str],
        jvm_options: Sequence[str],
    ) -> None:
        """Create `data_directory` and format the node's storage in it."""
        data_directory.mkdir(mode=0o700)
        properties = {
            **_DEFAULT_CONFIG,
            "controller.quorum.bootstrap.servers": self.controller_address,
            "log.dirs": data_directory / "data",
            **config,
        }
        properties_path = write_properties(data_directory / "server.properties", properties)
        _format_storage("--config", properties_path, "--cluster-id", self.cluster_id, *format_options)
        command = build_java_command(
            _POM_PATH, *jvm_options, f"-Djava.io.tmpdir={data_directory}", "kafka.Kafka", properties_path
        )
        super().__init__("Kafka", command, data_directory / "kafka.log", cwd=data_directory)

    def start(self) -> Self:
        self.log_path.write_text("")  # `is_ready` must not find the message of a previous start.
        return super().start()

    def is_ready(self) -> bool:
        return _STARTED_LOG_MESSAGE in self.log_path.read_text(errors="replace")


class KafkaController(_KafkaNode):
    """A controller that is not a broker, so that any broker can fail without the loss of the quorum."""

    def __init__(self, data_directory: Path) -> None:
        self.controller_address = f"127.0.0.1:{reserve_free_port()}"
        self.cluster_id = _generate_cluster_id()
        config = {
            **_REPLICATION_CONFIG,
            **_build_listener_config([f"CONTROLLER://{self.controller_address}"]),
            "process.roles": "controller",
            "node.id": 0,
        }
        jvm_options = [f"-Xmx{CLUSTER_HEAP_MEGABYTES}m", *_FAST_STARTUP_JVM_OPTIONS]
        super().__init__(data_directory, config, ["--standalone"], jvm_options)


class KafkaBroker(_KafkaNode):
    def __init__(
        self,
        data_directory: Path,
        config: Mapping[str, object] | None = None,
        listener: str | None = None,
        format_options: Sequence[str] = (),
        controller_broker: KafkaBroker | KafkaController | None = None,
        *,
        optimize_for_throughput: bool = False,
        heap_megabytes: int = DEFAULT_HEAP_MEGABYTES,
    ) -> None:
        """Create `data_directory` and format the broker's storage in it.

        `config` overrides broker properties. `listener` is an additional listener, such as
        `SASL_SSL://127.0.0.1:9094`. `format_options` are passed to `kafka-storage format`. With `controller_broker`,
        this broker joins that node's cluster; otherwise it is its own controller. `optimize_for_throughput` keeps
        the JVM's optimizing compiler, for benchmarks.
        """
        self.bootstrap_servers = f"127.0.0.1:{reserve_free_port()}"
        listeners = [f"PLAINTEXT://{self.bootstrap_servers}"]
        if controller_broker is None:
            self.controller_address = f"127.0.0.1:{reserve_free_port()}"
            self.cluster_id = _generate_cluster_id()
            listeners.append(f"CONTROLLER://{self.controller_address}")
            role_config = {"process.roles": "broker,controller", "node.id": 1}
            quorum_option = "--standalone"
        else:
            self.controller_address = controller_broker.controller_address
            self.cluster_id = controller_broker.cluster_id
            role_config = {"process.roles": "broker", "node.id": 2}
            quorum_option = "--no-initial-controllers"
        if listener:
            listeners.append(listener)

        jvm_options = [f"-Xmx{heap_megabytes}m"]
        if not optimize_for_throughput:
            jvm_options.extend(_FAST_STARTUP_JVM_OPTIONS)
        properties = {**role_config, **_build_listener_config(listeners), **(config or {})}
        super().__init__(data_directory, properties, [quorum_option, *format_options], jvm_options)


class KafkaCluster:
    """Brokers with the node ids 1 to 3, and a separate controller. They run for the duration of a `with` block."""

    def __init__(self, data_directory: Path) -> None:
        data_directory.mkdir(mode=0o700)
        self.controller = KafkaController(data_directory / "controller")

        def create_broker(node_id: int) -> KafkaBroker:
            return KafkaBroker(
                data_directory / f"broker-{node_id}",
                {**_REPLICATION_CONFIG, "node.id": node_id},
                controller_broker=self.controller,
                heap_megabytes=CLUSTER_HEAP_MEGABYTES,
            )

        with ThreadPoolExecutor() as executor:  # Formatting the storage starts a JVM for each broker.
            self.brokers = list(executor.map(create_broker, range(1, CLUSTER_BROKER_COUNT + 1)))
        self.bootstrap_servers = ",".join(broker.bootstrap_servers for broker in self.brokers)
        self._nodes = [self.controller, *self.brokers]

    def __enter__(self) -> Self:
        with ExitStack() as exit_stack:
            for node in self._nodes:
                exit_stack.enter_context(node)
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def wait_until_ready(self) -> Self:
        for node in self._nodes:
            node.wait_until_ready()
        return self


def _generate_cluster_id() -> str:
    return uuid.uuid4().hex[:_CLUSTER_ID_LENGTH]


def _build_listener_config(listeners: Sequence[str]) -> dict[str, str]:
    return dict.fromkeys(("listeners", "advertised.listeners"), ",".join(listeners))


def _format_storage(*options: str) -> None:
    command = build_java_command(_POM_PATH, *_FAST_STARTUP_JVM_OPTIONS, "kafka.tools.StorageTool", "format", *options)
    completed_process = subprocess.run(command, capture_output=True, text=True)
    if completed_process.returncode != 0:
        raise CommandError(f"Kafka could not format its storage: {completed_process.stderr[-LOG_TAIL_LENGTH:]}")
