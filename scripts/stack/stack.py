"""Starts Kafka, PostgreSQL and a token issuer together, with the schema and the topics created."""

import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from runtime.kafka.settings import KafkaSettings
from scripts.stack import issuer
from scripts.stack.child import reserve_free_port
from scripts.stack.kafka import KafkaBroker, KafkaCluster
from scripts.stack.postgres import PostgresServer, ReplicatedPostgres
from scripts.stack.process import PYTHON_COMMAND, ServiceProcess
from scripts.topics import ALL_TOPICS, create_topics
from sql.migrate import apply_migrations


@dataclass(kw_only=True)
class LocalStack:
    work_directory: Path
    postgres: PostgresServer | ReplicatedPostgres
    kafka: KafkaBroker | KafkaCluster
    issuer: ServiceProcess
    exit_stack: ExitStack  # Closed when the stack stops.

    @property
    def settings(self) -> dict[str, str]:
        """The environment variables that connect a process to this stack."""
        return {
            "UA_DATABASE_URL": self.postgres.url,
            "UA_KAFKA_BOOTSTRAP_SERVERS": self.kafka.bootstrap_servers,
            **build_issuer_settings(self.issuer.url),
        }

    def issue_token(self, user_id: str | None = None) -> str:
        """Return an access token for `user_id` or, by default, for the favorites service."""
        response = self.issuer.send_request("POST", "/token", data={"sub": user_id})
        return str(response.json()["access_token"])

    def start_process(self, name: str, command: Sequence[str] = (), **settings: str) -> ServiceProcess:
        """Start a process that runs until the stack stops, without waiting until it is ready."""
        process = ServiceProcess(name, self.work_directory, self.settings | settings, command)
        return self.exit_stack.enter_context(process)


def build_issuer_settings(issuer_url: str) -> dict[str, str]:
    """Return the settings with which the API and the tracker accept the tokens of a `FakeTokenIssuer`."""
    return {
        "UA_JWT_ISSUER": issuer_url,
        "UA_JWT_AUDIENCE": issuer.AUDIENCE,
        "UA_JWT_ALLOWED_CLIENTS": issuer.CLIENT,
        "UA_JWT_JWKS_URL": f"{issuer_url}/jwks",
        "UA_USER_JWT_ISSUER": issuer_url,
        "UA_USER_JWT_AUDIENCE": issuer.AUDIENCE,
    }


@contextmanager
def start_stack(
    *, postgres_config: Mapping[str, str] | None = None, optimize_for_throughput: bool = False, replicated: bool = False
) -> Iterator[LocalStack]:
    """Yield a stack that is ready for use. Its processes and its data are removed on exit.

    `postgres_config` sets server parameters. `optimize_for_throughput` is passed to a single `KafkaBroker`. With
    `replicated`, there are three brokers, and PostgreSQL has an asynchronous standby.
    """
    with ExitStack() as exit_stack:
        work_directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="user-activity-")))
        print("Starting Apache Kafka, PostgreSQL and a token issuer…", file=sys.stderr)
        # All three are started before the first wait, so that their start-up times overlap.
        kafka = (
            KafkaCluster(work_directory / "kafka")
            if replicated
            else KafkaBroker(work_directory / "kafka", optimize_for_throughput=optimize_for_throughput)
        )
        exit_stack.enter_context(kafka)
        postgres_class = ReplicatedPostgres if replicated else PostgresServer
        postgres = postgres_class(work_directory / "postgres", **(postgres_config or {}))
        exit_stack.enter_context(postgres)
        issuer_process = exit_stack.enter_context(_create_issuer_process(work_directory))

        postgres.wait_until_ready()
        apply_migrations(postgres.url)
        kafka.wait_until_ready()
        create_topics(KafkaSettings(kafka_bootstrap_servers=kafka.bootstrap_servers), ALL_TOPICS)
        issuer_process.wait_until_ready()
        yield LocalStack(
            work_directory=work_directory, postgres=postgres, kafka=kafka, issuer=issuer_process, exit_stack=exit_stack
        )


@contextmanager
def write_env_file(stack: LocalStack, path: Path) -> Iterator[None]:
    """Write the stack's settings and a `TOKEN` to `path` atomically, with mode 0600. Delete the file on exit."""
    variables = stack.settings | {"TOKEN": stack.issue_token()}
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as temporary_file:
        temporary_file.writelines(f"{name}={value}\n" for name, value in variables.items())
    Path(temporary_file.name).replace(path)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _create_issuer_process(work_directory: Path) -> ServiceProcess:
    port = str(reserve_free_port())
    command = [*PYTHON_COMMAND, "-m", issuer.__name__, "127.0.0.1", port]
    return ServiceProcess("issuer", work_directory, {"UA_PORT": port}, command, readiness_path="/jwks")
