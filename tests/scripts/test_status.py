"""The `status` command."""

import pytest

from scripts.stack.child import reserve_free_port
from scripts.stack.identity import build_sign_in_event
from scripts.topics import ALL_TOPICS
from tests.support.constants import ANNA
from tests.support.database import get_past_time

STATUS_CHECK_COUNT = 5
STOPPED_SECONDS = 120


@pytest.fixture(autouse=True)
def topics(kafka_client):
    kafka_client.create_topics(*ALL_TOPICS, partitions=1)


def get_failing_status(harness, **settings):
    return harness.run_json_command("status", expected_exit_code=1, **settings)


def get_passing_checks(status):
    return {name for name, result in status.items() if result["ok"]}


def produce_sign_ins(kafka_client, count):
    kafka_client.produce_messages(*(build_sign_in_event(None, ANNA) for _ in range(count)))


def test_status_prints_ok_for_every_check_when_healthy(harness):
    completed_process = harness.run_command("status")

    assert completed_process.returncode == 0
    labels = [line.split()[0] for line in completed_process.stdout.splitlines()]
    assert labels == ["ok"] * STATUS_CHECK_COUNT


def test_status_fails_lag_check_when_records_wait_and_no_consumer_has_run(harness, kafka_client):
    produce_sign_ins(kafka_client, 2)

    lag = get_failing_status(harness)["consumer_lag"]

    assert lag["ok"] is False
    assert lag["records"] == 2


def test_status_reports_lag_from_stored_row_when_group_is_ahead_of_database(harness, db, kafka_client):
    produce_sign_ins(kafka_client, 3)
    kafka_client.move_group({0: 3})
    applied_through = get_past_time(seconds=STOPPED_SECONDS)
    db.insert_row("consumer_offsets", partition=0, next_offset=1, applied_through=applied_through)

    lag = get_failing_status(harness)["consumer_lag"]

    assert lag["ok"] is False
    assert lag["records"] == 2
    assert lag["seconds"] >= STOPPED_SECONDS


def test_status_passes_database_checks_when_kafka_is_unreachable(harness):
    status = get_failing_status(harness, UA_KAFKA_BOOTSTRAP_SERVERS=f"127.0.0.1:{reserve_free_port()}")

    assert get_passing_checks(status) == {"schema", "consumer_blockers", "outbox"}
    assert "cannot reach Kafka" in status["consumer_lag"]["advice"]


def test_status_counts_waiting_records_when_database_is_unreachable(harness, kafka_client):
    produce_sign_ins(kafka_client, 3)
    kafka_client.move_group({0: 1})

    status = get_failing_status(harness, UA_DATABASE_URL=f"postgresql://127.0.0.1:{reserve_free_port()}/db")

    assert get_passing_checks(status) == set()
    assert status["consumer_lag"]["records"] == 2
    assert status["consumer_lag"]["seconds"] is None
