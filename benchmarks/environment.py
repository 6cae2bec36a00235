"""An isolated database and set of topics for one benchmark."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psycopg

from consumer.settings import SIGN_IN_TOPIC
from runtime.kafka.settings import KafkaSettings
from scripts import topics
from scripts.stack.process import ServiceProcess
from scripts.stack.stack import LocalStack
from sql.database import Database
from sql.migrate import apply_migrations

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
PARTITION_COUNT = 6


class BenchmarkEnvironment(ExitStack):
    """Creates the database `name`, and topics whose prefix starts with `name`.

    `connection` is a plain autocommit connection for set-up and verification. `database` has the transaction settings
    of the production processes.
    """

    def __init__(self, stack: LocalStack, name: str) -> None:
        super().__init__()
        self.stack = stack
        self.name = name
        self.bootstrap_servers = stack.kafka.bootstrap_servers

        server_url, _, _ = stack.postgres.url.rpartition("/")
        self.database_url = f"{server_url}/{name}"
        with psycopg.connect(stack.postgres.url, autocommit=True) as admin_connection:
            admin_connection.execute(f"CREATE DATABASE {name}")
        apply_migrations(self.database_url)
        self.connection = self.enter_context(
            psycopg.connect(self.database_url, autocommit=True, options="-csearch_path=user_activity")
        )
        self.database = Database(self.database_url, "bench")
        self.callback(self.database.close)

        self._topic_generation = 0
        self.create_topics()

    @property
    def kafka_prefix(self) -> str:
        return f"{self.name}{self._topic_generation}-"

    @property
    def sign_in_topic(self) -> str:
        return self.kafka_prefix + SIGN_IN_TOPIC

    @property
    def settings(self) -> dict[str, str]:
        """The environment variables of a child process."""
        return self.stack.settings | {
            "UA_DATABASE_URL": self.database_url,
            "UA_KAFKA_PREFIX": self.kafka_prefix,
            # The peers are not installed, and `python -P` does not add the working directory to `sys.path`.
            "PYTHONPATH": str(REPOSITORY_ROOT),
        }

    def create_topics(self) -> None:
        """Create empty topics under a new `kafka_prefix`. Processes that are created afterwards use them."""
        self._topic_generation += 1
        self.connection.execute("TRUNCATE consumer_offsets")  # Its rows describe the previous sign-in topic.
        kafka_settings = KafkaSettings(kafka_bootstrap_servers=self.bootstrap_servers, kafka_prefix=self.kafka_prefix)
        topics.create_topics(kafka_settings, topics.ALL_TOPICS, partition_count=PARTITION_COUNT)

    def create_process(self, name: str, command: Sequence[str] = (), **extra_settings: str) -> ServiceProcess:
        """Return a process that is not started yet. The default `command` is `user-activity NAME`."""
        return ServiceProcess(name, self.stack.work_directory, self.settings | extra_settings, command)

    def fetch_value(self, statement: str) -> Any:
        """Return the first column of the first row."""
        return self.connection.execute(statement).fetchall()[0][0]

    def count_outbox_rows_by_topic(self) -> dict[str, int]:
        return dict(self.connection.execute("SELECT topic, count(*) FROM outbox GROUP BY topic").fetchall())

    def truncate_outbox_and_checkpoint(self) -> None:
        """Prepare a run, so that it starts with an empty outbox and no checkpoint is due while it lasts."""
        self.connection.execute("TRUNCATE outbox")
        self.connection.execute("CHECKPOINT")
