"""Behavior that every process has in common: start-up, readiness, shutdown and configuration errors."""

import signal
import socket

import pytest

from consumer.settings import SIGN_IN_TOPIC
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid
from sql.migrate import apply_migrations
from tests.support.constants import ANNA, SESSION_LINKED_TOPIC
from tests.support.harness import wait_for_log_entries

PROCESS_NAMES = ["consumer", "relay", "api", "tracker", "closer"]
DATABASE_PASSWORD = "hunter2"


def test_sign_in_reaches_event_topic_and_link_endpoint(harness, db, kafka_client):
    api = harness.start_process("api")
    harness.start_consumer_and_relay()
    api.wait_until_ready()
    anonymous_id = db.insert_session().anonymous_id

    kafka_client.produce_messages(build_sign_in_event(anonymous_id, ANNA))

    records = kafka_client.read_topic(SESSION_LINKED_TOPIC, min_record_count=1)
    assert records[0].json["UserId"] == ANNA
    assert harness.get_link(api, anonymous_id).json()["UserId"] == ANNA


@pytest.mark.parametrize("name", PROCESS_NAMES)
def test_process_waits_for_schema_accepts_newer_schema_and_exits_on_signal(harness, empty_db, kafka_client, name):
    # The tracker's port is public, so it exposes neither the cause of an error nor metrics.
    is_public = name == "tracker"
    expected_readiness_error = "unavailable" if is_public else "user-activity migrate"
    kafka_client.create_topics(SIGN_IN_TOPIC)
    process = harness.start_process(name, UA_DATABASE_URL=empty_db.url, UA_WORKERS="2")

    wait_for_log_entries(process, "started")
    wait_until("the readiness error", lambda: expected_readiness_error in process.send_request("GET", "/readyz").text)
    assert process.send_request("GET", "/readyz").status_code == 503
    assert process.send_request("GET", "/healthz").status_code == 200
    metrics_response = process.send_request("GET", "/metrics")
    assert metrics_response.status_code == (404 if is_public else 200)
    assert is_public or "user_activity_ready 0.0" in metrics_response.text

    apply_migrations(empty_db.url)
    process.wait_until_ready()
    assert process.stop(signal.SIGTERM) == 0

    empty_db.execute("UPDATE alembic_version SET version_num = '9999'")
    process.start().wait_until_ready()
    assert process.stop(signal.SIGINT) == 0
    assert process.get_log_entries(level="error") == []  # This also fails if any log line is not JSON.


@pytest.mark.parametrize("name", PROCESS_NAMES)
def test_process_reports_port_in_use_in_one_line(shared_harness, name):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        completed_process = shared_harness.run_command(name, UA_PORT=str(port))

    assert completed_process.returncode == 1
    assert completed_process.stderr.count("\n") == 1
    assert "UA_PORT" in completed_process.stderr


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("consumer", "UA_DATABASE_URL", ""),
        ("consumer", "UA_STALE_GUARD", "newest"),
        ("consumer", "UA_KAFKA_BOOTSTRAP_SERVERS", "kafka:port"),
        ("relay", "UA_DATABASE_URL", f"mysql://user:{DATABASE_PASSWORD}@host/db"),
        ("relay", "UA_PORT", "eighty"),
        ("relay", "UA_KAFKA_SASL_PASSWORD_FILE", "/no/such/file"),
        ("api", "UA_JWT_ISSUER", ""),
        ("api", "UA_JWT_AUDIENCE", " "),
        ("api", "UA_JWT_ALLOWED_CLIENTS", ","),
        ("api", "UA_JWT_JWKS_URL", "file:///etc/keys"),
        ("tracker", "UA_USER_JWT_ISSUER", ""),
        ("tracker", "UA_CORS_ORIGINS", "*"),
        ("closer", "UA_RETENTION_MONTHS", "0"),
    ],
)
def test_process_names_invalid_setting_in_one_line(shared_harness, name, setting, value):
    completed_process = shared_harness.run_command(name, **{setting: value})

    assert completed_process.returncode == 2
    assert completed_process.stdout == ""
    assert completed_process.stderr.count("\n") == 1
    assert setting in completed_process.stderr
    assert DATABASE_PASSWORD not in completed_process.stderr


def test_api_starts_with_database_url_file_and_without_kafka_settings(harness, db, tmp_path):
    # The file has the `postgres:` scheme, and the BOM and CRLF that a Windows editor writes.
    url_path = tmp_path / "url"
    url_path.write_text(db.url.replace("postgresql:", "postgres:") + "\r\n", encoding="utf-8-sig")

    api = harness.start_process_and_wait(
        "api", UA_KAFKA_BOOTSTRAP_SERVERS="", UA_DATABASE_URL="", UA_DATABASE_URL_FILE=str(url_path)
    )

    assert harness.get_link(api, generate_uuid()).status_code == 200
