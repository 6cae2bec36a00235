"""The processes and commands behind a transaction pooler."""

from contextlib import closing

import pytest

from consumer.settings import SIGN_IN_TOPIC
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid
from scripts.topics import ALL_TOPICS
from tests.support.constants import ANNA, BORIS, SESSION_LINKED_TOPIC
from tests.support.harness import wait_for_log_entries, wait_for_outcomes
from tests.support.pgbouncer import PgBouncer
from tests.support.proxy import FaultInjectionProxy
from tests.support.tracker_client import TrackerClient

pytestmark = pytest.mark.tools

# By default psycopg prepares a statement after five executions, which would fail behind the pooler.
SIGN_IN_COUNT = 15
OTHER_CLIENT_BACKENDS = "pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"


@pytest.fixture
def pgbouncer(empty_db, world_readable_directory):
    with PgBouncer(world_readable_directory / "pgbouncer", empty_db.url) as pgbouncer:
        yield pgbouncer.wait_until_ready()


def test_processes_and_commands_work_through_pgbouncer_in_transaction_mode(pgbouncer, harness, empty_db, kafka_client):
    harness.settings["UA_DATABASE_URL"] = pgbouncer.url
    assert harness.run_command("migrate").returncode == 0
    kafka_client.create_topics(*ALL_TOPICS)
    api = harness.start_process("api")
    processes = [api, *(harness.start_process(name) for name in ("consumer", "relay", "relay"))]
    for process in processes:
        process.wait_until_ready()

    for sign_in_count, anonymous_id in enumerate(empty_db.insert_guest_sessions(SIGN_IN_COUNT), start=1):
        user_id = generate_uuid()
        kafka_client.produce_messages(build_sign_in_event(anonymous_id, user_id))
        assert len(kafka_client.read_topic(SESSION_LINKED_TOPIC, min_record_count=sign_in_count)) == sign_in_count
        assert harness.get_link(api, anonymous_id).json()["UserId"] == user_id

    assert harness.run_json_command("dlq", "list") == []
    assert harness.run_json_command("outbox", "list") == []
    for process in processes:
        assert process.get_log_entries("retrying", "refused") == []


def test_processes_reject_standby_and_recover_after_promotion_when_pgbouncer_switches_servers(
    harness_with_dedicated_postgres, postgres_server, postgres_standby, kafka_client, issuer, world_readable_directory
):
    harness = harness_with_dedicated_postgres
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=1)
    with (
        closing(FaultInjectionProxy(postgres_server.url)) as proxy,
        PgBouncer(world_readable_directory / "pgbouncer", proxy.url) as pgbouncer,
    ):
        harness.settings["UA_DATABASE_URL"] = pgbouncer.wait_until_ready().url
        consumer, api, tracker = [harness.start_process(name) for name in ("consumer", "api", "tracker")]
        for process in (consumer, api, tracker):
            process.wait_until_ready()
        anonymous_id = harness.db.insert_session(user_id=ANNA).anonymous_id
        postgres_standby.stop_replication()
        lost_sign_in = build_sign_in_event(anonymous_id, BORIS)
        kafka_client.produce_messages(lost_sign_in)
        kafka_client.wait_until_committed(1)
        assert harness.get_link(api, anonymous_id).json()["UserId"] == BORIS

        # The processes keep their connections to PgBouncer, whose server is now a standby on which Anna is the owner.
        proxy.redirect_to(postgres_standby.url)
        wait_until(
            "PgBouncer to replace its server connections",
            lambda: not harness.db.count_rows(OTHER_CLIENT_BACKENDS),
        )
        for _ in range(2):  # The second request uses a new connection.
            assert harness.get_link(api, anonymous_id).status_code == 503
            assert TrackerClient(tracker, issuer).post_route("start").status_code == 503
        wait_until("the consumer to be unready", lambda: not consumer.is_ready())

        postgres_standby.promote_to_primary()
        wait_for_log_entries(consumer, "offsets-rewound", timeout_seconds=30)
        assert wait_for_outcomes(consumer, lost_sign_in, count=2) == ["user-switched", "user-switched"]
        assert harness.get_link(api, anonymous_id).json()["UserId"] == BORIS
        assert TrackerClient(tracker, issuer).post_route("start").status_code == 204


def test_command_accepts_promoted_server_when_pgbouncer_has_cached_standby_parameters(
    harness_with_dedicated_postgres, postgres_standby, world_readable_directory
):
    with PgBouncer(world_readable_directory / "pgbouncer", postgres_standby.url) as pgbouncer:
        url = f"{pgbouncer.wait_until_ready().url}?target_session_attrs=read-write"
        postgres_standby.promote_to_primary()

        completed_process = harness_with_dedicated_postgres.run_command("outbox", "list", UA_DATABASE_URL=url)

    assert completed_process.returncode == 0, completed_process.stderr
