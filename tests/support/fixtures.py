"""The pytest plugin that starts the shared servers and defines the fixtures for every test outside `tests/unit`.

All xdist workers share one PostgreSQL server and one Kafka broker. A test is isolated by its own database and its own
topic prefix.
"""

import os
import tempfile
import threading
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from scripts.stack.child import reserve_free_port
from scripts.stack.issuer import FakeTokenIssuer
from scripts.stack.kafka import KafkaBroker
from scripts.stack.postgres import PostgresServer, PostgresStandby
from sql.migrate import apply_migrations
from tests.support.database import DatabaseHelper, create_temporary_database
from tests.support.harness import ServiceHarness
from tests.support.kafka import KafkaHelper
from tests.support.proxy import FaultInjectionProxy
from tests.support.tracker_client import TrackerClient

DATABASE_URL_VARIABLE = "UA_TEST_DATABASE_URL"
BOOTSTRAP_SERVERS_VARIABLE = "UA_TEST_KAFKA_BOOTSTRAP_SERVERS"

# No test crashes the shared PostgreSQL server, so it needs no durability.
SHARED_POSTGRES_CONFIG = {"fsync": "off", "synchronous_commit": "off", "full_page_writes": "off"}
SHARED_KAFKA_CONFIG = {"group.min.session.timeout.ms": 1000}
ISSUER_SHUTDOWN_POLL_INTERVAL_SECONDS = 0.02


def pytest_sessionstart(session):
    """Start each server that the environment does not name. The xdist workers inherit the variables."""
    if session.config.option.collectonly:
        return
    exit_stack = ExitStack()
    session.config.add_cleanup(exit_stack.close)
    directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="user-activity-")))

    servers = []
    if not os.environ.get(BOOTSTRAP_SERVERS_VARIABLE):
        broker = exit_stack.enter_context(KafkaBroker(directory / "kafka", SHARED_KAFKA_CONFIG))
        os.environ[BOOTSTRAP_SERVERS_VARIABLE] = broker.bootstrap_servers
        servers.append(broker)
    if not os.environ.get(DATABASE_URL_VARIABLE):
        postgres = exit_stack.enter_context(PostgresServer(directory / "postgres", **SHARED_POSTGRES_CONFIG))
        os.environ[DATABASE_URL_VARIABLE] = postgres.url
        servers.append(postgres)
    for server in servers:
        server.wait_until_ready()


@contextmanager
def _open_database(template_url=None):
    with (
        create_temporary_database(os.environ[DATABASE_URL_VARIABLE], template_url) as url,
        closing(DatabaseHelper(url)) as db,
    ):
        yield db


@cache
def _get_signing_key():
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


@contextmanager
def _run_issuer():
    # Generating an RSA key takes 0.1 s, so all issuers start with the same one.
    with patch.object(rsa, "generate_private_key", return_value=_get_signing_key()):
        issuer = FakeTokenIssuer("127.0.0.1", reserve_free_port())
    threading.Thread(
        target=issuer.server.serve_forever, args=[ISSUER_SHUTDOWN_POLL_INTERVAL_SECONDS], daemon=True
    ).start()
    try:
        yield issuer
    finally:
        issuer.server.shutdown()


# Resources of one test, on the shared servers.


@pytest.fixture(scope="session")
def template_database_url():
    """A migrated database with the grants applied, from which each test's database is copied."""
    with _open_database() as db:
        apply_migrations(db.url)
        db.apply_grants()
        db.close()  # PostgreSQL cannot copy a database that has connections.
        yield db.url


@pytest.fixture
def empty_db():
    """A database without the schema."""
    with _open_database() as db:
        yield db


@pytest.fixture
def db(template_database_url):
    with _open_database(template_database_url) as db:
        yield db


@pytest.fixture
def kafka_client():
    with closing(KafkaHelper(os.environ[BOOTSTRAP_SERVERS_VARIABLE])) as kafka_client:
        yield kafka_client


@pytest.fixture
def issuer():
    with _run_issuer() as issuer:
        yield issuer


@pytest.fixture
def harness(db, kafka_client, issuer, tmp_path):
    with closing(ServiceHarness(db, kafka_client, issuer, tmp_path)) as harness:
        yield harness


@pytest.fixture
def tracker_client(harness, issuer):
    """A client of a new tracker process that uses `db`."""
    return TrackerClient(harness.start_process_and_wait("tracker"), issuer)


@pytest.fixture
def proxy(db):
    """A proxy for `db`. A process connects through it if its UA_DATABASE_URL is `proxy.url`."""
    with closing(FaultInjectionProxy(db.url)) as proxy:
        yield proxy


@pytest.fixture
def world_readable_directory():
    """A temporary directory for a server that runs as `nobody`, who cannot access `tmp_path`."""
    with tempfile.TemporaryDirectory(prefix="user-activity-") as path:
        yield Path(path)


# Resources of one test module. Starting a process takes much longer than a request, so tests that change no setting,
# schema or signing key share a process.


@pytest.fixture(scope="module")
def shared_harness(template_database_url, tmp_path_factory):
    with (
        _open_database(template_database_url) as db,
        closing(KafkaHelper(os.environ[BOOTSTRAP_SERVERS_VARIABLE])) as kafka_client,
        _run_issuer() as issuer,
        closing(ServiceHarness(db, kafka_client, issuer, tmp_path_factory.mktemp("shared"))) as harness,
    ):
        yield harness


@pytest.fixture
def shared_db(shared_harness):
    """The database of `shared_harness`, without the rows of earlier tests."""
    shared_harness.db.delete_all_rows()
    yield shared_harness.db
    shared_harness.print_process_logs()


@pytest.fixture(scope="module")
def shared_api(shared_harness):
    return shared_harness.start_process_and_wait("api")


@pytest.fixture(scope="module")
def shared_tracker(shared_harness):
    return shared_harness.start_process_and_wait("tracker")


@pytest.fixture
def shared_tracker_client(shared_harness, shared_tracker, shared_db):
    """A client of `shared_tracker`, with a new anonymous id."""
    return TrackerClient(shared_tracker, shared_harness.issuer)


# Servers of one test, which it may stop, suspend or reconfigure.


@pytest.fixture
def postgres_server(world_readable_directory):
    with PostgresServer(world_readable_directory / "postgres") as server:
        yield server.wait_until_ready()


@pytest.fixture
def kafka_broker(world_readable_directory):
    with KafkaBroker(world_readable_directory / "kafka") as broker:
        yield broker.wait_until_ready()


@pytest.fixture
def harness_with_dedicated_postgres(postgres_server, kafka_client, issuer, tmp_path):
    apply_migrations(postgres_server.url)
    with (
        closing(DatabaseHelper(postgres_server.url)) as db,
        closing(ServiceHarness(db, kafka_client, issuer, tmp_path)) as harness,
    ):
        db.apply_grants()
        yield harness


@pytest.fixture
def postgres_standby(harness_with_dedicated_postgres, postgres_server, world_readable_directory):
    """An asynchronous standby of `postgres_server`, which has the schema."""
    with PostgresStandby(world_readable_directory / "standby", postgres_server) as standby:
        yield standby.wait_until_ready()


@pytest.fixture
def harness_with_dedicated_kafka(db, kafka_broker, issuer, tmp_path):
    kafka_client = KafkaHelper(kafka_broker.bootstrap_servers)  # Not closed: the topics are deleted with the broker.
    with closing(ServiceHarness(db, kafka_client, issuer, tmp_path)) as harness:
        yield harness
