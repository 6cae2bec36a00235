"""The alerts and the dashboard on a real Prometheus, and the runbook's remediations on running processes."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple

import pytest
import yaml
from confluent_kafka import OFFSET_END, TopicPartition

from consumer.settings import SIGN_IN_TOPIC
from scripts.stack.child import reserve_free_port, wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid
from scripts.stack.process import ServiceProcess
from tests.support.constants import ANNA, BORIS, REPOSITORY_ROOT
from tests.support.database import get_past_time, lock_session
from tests.support.harness import wait_for_log_entries
from tests.support.prometheus import ALERTS_YAML, Prometheus
from tests.support.tracker_client import TrackerClient

COMPOSE_DIRECTORY = REPOSITORY_ROOT / "compose"
RUNBOOK = (REPOSITORY_ROOT / "docs/runbook.md").read_text()
ALERT_RULES = yaml.safe_load(ALERTS_YAML)["groups"][0]["rules"]

# Just below the 60 s threshold of the age alerts: they fire only if the age keeps growing while a process is blocked.
INITIAL_AGE_SECONDS = 55
SPIKE_EVENTS_PER_POLL = 9
CONCURRENT_LOOKUP_COUNT = 8


class MonitoredStack(NamedTuple):
    consumer: ServiceProcess
    relay: ServiceProcess
    api: ServiceProcess
    prometheus: Prometheus


@contextmanager
def start_monitored_stack(harness, **other_metrics_ports):
    api = harness.start_process("api", UA_WORKERS="2")  # The metrics of several workers must be aggregated.
    consumer, relay = harness.start_consumer_and_relay()
    ports = {process.name: process.port for process in (consumer, relay, api.wait_until_ready())} | other_metrics_ports
    with Prometheus(harness.work_directory, ports) as prometheus:
        prometheus.wait_until_ready()
        wait_until("a scrape of each process", lambda: len(prometheus.query_series("up == 1")) == len(ports))
        yield MonitoredStack(consumer=consumer, relay=relay, api=api, prometheus=prometheus)


@pytest.fixture
def monitored_stack(harness):
    with start_monitored_stack(harness) as stack:
        yield stack


def execute_advised_sql(db, status):
    """Execute the statement that the `status` command advises for a blocking transaction."""
    advice = status["consumer_blockers"]["advice"]
    db.execute(advice[advice.index("SELECT ") :])


def test_runbook_has_one_section_per_alert():
    section_titles = re.findall(r"^## (UserActivity\w+)$", RUNBOOK, re.MULTILINE)

    assert section_titles == [rule["alert"] for rule in ALERT_RULES]


def test_each_alert_links_to_its_runbook_section():
    for rule in ALERT_RULES:
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{rule['alert'].lower()}"


def test_each_alert_has_firing_and_inactive_promtool_case():
    promtool_tests = yaml.safe_load((COMPOSE_DIRECTORY / "alerts.test.yaml").read_text())["tests"]
    cases = [case for test in promtool_tests for case in test["alert_rule_test"]]

    for rule in ALERT_RULES:
        expects_firing = {bool(case.get("exp_alerts")) for case in cases if case["alertname"] == rule["alert"]}
        assert expects_firing == {True, False}, rule["alert"]


@pytest.mark.tools
@pytest.mark.parametrize("arguments", ["test rules alerts.test.yaml", "check config prometheus.yaml"])
def test_promtool_accepts_configuration(arguments):
    command = ["promtool", *arguments.split()]

    completed_process = subprocess.run(command, cwd=COMPOSE_DIRECTORY, capture_output=True, text=True)

    assert completed_process.returncode == 0, completed_process.stdout + completed_process.stderr


@pytest.mark.tools
def test_every_dashboard_and_alert_query_returns_data(harness, db, kafka_client):
    tracker_metrics_port = reserve_free_port()
    closer = harness.start_process("closer")
    tracker = harness.start_process_and_wait("tracker", UA_METRICS_PORT=str(tracker_metrics_port))
    dashboard = json.loads((COMPOSE_DIRECTORY / "dashboard.json").read_text())
    assert dashboard["uid"] == "pin-user-activity"
    # Grafana's interval variables become a fixed range. With `bool`, a false comparison returns 0 instead of no data.
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    dashboard_queries = [re.sub(r"\$__\w+", "1m", target["expr"]) for target in targets]
    alert_queries = [re.sub(r"(>|==) ", r"\1 bool ", rule["expr"]) for rule in ALERT_RULES]

    def send_traffic_and_check_queries():
        anonymous_id = db.insert_session().anonymous_id
        kafka_client.produce_messages(build_sign_in_event(anonymous_id, ANNA))
        harness.get_link(stack.api, anonymous_id)
        TrackerClient(tracker, harness.issuer).post_route("start")
        return all(stack.prometheus.has_data(query) for query in dashboard_queries + alert_queries)

    with start_monitored_stack(harness, tracker=tracker_metrics_port, closer=closer.port) as stack:
        wait_until("every query to return data", send_traffic_and_check_queries)
        wait_until(
            "all five processes to be ready",
            lambda: len(stack.prometheus.query_series("user_activity_ready == 1")) == 5,
        )
        stack.prometheus.assert_alerts_resolve()


@pytest.mark.tools
def test_runbook_resolves_incident_with_malformed_events_and_renamed_field(harness, db, kafka_client, monitored_stack):
    events = [build_sign_in_event(anonymous_id, generate_uuid()) for anonymous_id in db.insert_guest_sessions(2500)]
    truncated_values = [json.dumps(event)[:-20] for event in events[:500]]
    local_time = "07.01.2027 10:15"
    events_with_invalid_time = [
        event | {"CreatedAt": local_time, "OccurredAt": local_time} for event in events[500:2000]
    ]
    values_with_renamed_field = [json.dumps(event).replace("AnonymousId", "DeviceId") for event in events[2000:]]

    kafka_client.produce_messages(*truncated_values, *events_with_invalid_time, *values_with_renamed_field)
    monitored_stack.prometheus.assert_alert_fires("UserActivityDeadLetters")
    monitored_stack.prometheus.assert_alert_fires("UserActivityNoCorrelationSpike")
    kafka_client.wait_until_committed(len(events))

    _table, count_table = harness.run_command("dlq", "list", "--since", "1h").stdout.split("\n\n")
    assert count_table.split()[3:] == ["invalid-time", "1500", "1500", "invalid-json", "500", "500"]
    (log_command,) = re.findall(r"^jq .*skipped-no-correlation.*$", RUNBOOK, re.MULTILINE)
    log_command = log_command.replace("consumer.log", str(monitored_stack.consumer.log_path))
    (reason_line,) = subprocess.check_output(["sh", "-c", log_command], text=True).splitlines()
    assert re.match(r" *500 Sms\tAnonymousId is absent; the fields are .*deviceid", reason_line)

    kafka_client.produce_messages(*events)
    kafka_client.wait_until_committed(2 * len(events))
    assert db.count_rows("sessions WHERE user_id IS NOT NULL") == len(events)
    assert len(harness.run_json_command("dlq", "dismiss", "--code", "invalid-json")) == len(truncated_values)
    assert harness.run_json_command("status")["dead_letters"]["open"] == 0


@pytest.mark.tools
def test_consumer_alerts_fire_and_runbook_resolves_them(harness, monitored_stack):
    """The steps share one stack, so that the time that each alert takes to resolve overlaps with the next step."""
    verify_consumer_lag_runbook(harness, monitored_stack)
    verify_dead_letters_runbook(harness, monitored_stack)
    verify_spike_runbooks(harness, monitored_stack)
    verify_process_down_and_offsets_lost_alerts(harness, monitored_stack)
    monitored_stack.prometheus.assert_alerts_resolve()


def verify_consumer_lag_runbook(harness, monitored_stack):
    session = harness.db.insert_session()
    event = build_sign_in_event(session.anonymous_id, ANNA)
    monitored_stack.consumer.stop()  # A running consumer would overwrite `applied_through`.

    with closing(harness.db.connect(application_name="blocking-client")) as lock_connection:
        lock_session(lock_connection, session)
        harness.kafka_client.produce_messages(event)
        applied_through = get_past_time(seconds=INITIAL_AGE_SECONDS)
        harness.db.execute("UPDATE consumer_offsets SET applied_through = %s", applied_through)
        monitored_stack.consumer.start()
        monitored_stack.prometheus.assert_alert_fires("UserActivityConsumerLag")

        status = harness.run_json_command("status", expected_exit_code=1)
        assert status["consumer_lag"]["ok"] is False
        assert status["consumer_lag"]["records"] == 1
        assert [row["application"] for row in status["consumer_blockers"]["sessions"]] == ["blocking-client"]

        execute_advised_sql(harness.db, status)
        monitored_stack.prometheus.assert_alerts_resolve("UserActivityConsumerLag")


def verify_dead_letters_runbook(harness, monitored_stack):
    harness.kafka_client.produce_messages(b"poison", partition=0)
    monitored_stack.prometheus.assert_alert_fires("UserActivityDeadLetters")
    assert harness.run_json_command("status", expected_exit_code=1)["dead_letters"]["open"] == 1

    (dead_letter,) = harness.run_json_command("dlq", "list")
    harness.run_json_command("dlq", "dismiss", f"{dead_letter['partition']}:{dead_letter['offset']}")

    assert harness.run_json_command("status")["dead_letters"]["open"] == 0


def verify_spike_runbooks(harness, monitored_stack):
    anonymous_id = harness.db.insert_session(user_id=ANNA).anonymous_id
    stale_event = build_sign_in_event(anonymous_id, BORIS, get_past_time(days=1))

    def produce_uncorrelated_events():
        events = [build_sign_in_event(None, ANNA) for _ in range(SPIKE_EVENTS_PER_POLL)]
        harness.kafka_client.produce_messages(*events)

    def produce_stale_events():
        events = [stale_event | {"MessageId": generate_uuid()} for _ in range(SPIKE_EVENTS_PER_POLL)]
        harness.kafka_client.produce_messages(*events)

    monitored_stack.prometheus.assert_alert_fires("UserActivityNoCorrelationSpike", produce_uncorrelated_events)
    monitored_stack.prometheus.assert_alert_fires("UserActivityStaleSpike", produce_stale_events)

    logged_anonymous_id = monitored_stack.consumer.get_log_entries("skipped-stale")[0]["AnonymousId"]
    (session,) = harness.run_json_command("explain", logged_anonymous_id)["sessions"]
    assert session["bound"] > stale_event["CreatedAt"]


def verify_process_down_and_offsets_lost_alerts(harness, monitored_stack):
    kafka_client = harness.kafka_client
    monitored_stack.consumer.stop()
    monitored_stack.prometheus.assert_alert_fires("UserActivityProcessDown")

    kafka_client.produce_messages(build_sign_in_event(None, ANNA), partition=0)
    end_of_partition = TopicPartition(kafka_client.prefix + SIGN_IN_TOPIC, partition=0, offset=OFFSET_END)
    (deletion,) = kafka_client.admin.delete_records([end_of_partition]).values()
    deletion.result()
    monitored_stack.consumer.start()
    monitored_stack.prometheus.assert_alert_fires("UserActivityOffsetsLost")


@pytest.mark.tools
def test_relay_and_api_alerts_fire_and_runbook_resolves_them(harness, monitored_stack):
    verify_outbox_runbooks(harness, monitored_stack)
    verify_lookup_runbooks(harness, monitored_stack)
    monitored_stack.prometheus.assert_alerts_resolve()


def verify_outbox_runbooks(harness, monitored_stack):
    harness.db.insert_row("outbox", topic="missing", payload=b"", created_at=get_past_time(seconds=INITIAL_AGE_SECONDS))
    parked_row = harness.db.insert_outbox_row("invalid topic name")
    monitored_stack.prometheus.assert_alert_fires("UserActivityOutboxOld")
    monitored_stack.prometheus.assert_alert_fires("UserActivityOutboxParked")

    outbox_status = harness.run_json_command("status", expected_exit_code=1)["outbox"]
    assert outbox_status["depth"] == 2
    assert outbox_status["parked"] == 1

    blocked_topic = wait_for_log_entries(monitored_stack.relay, "topic-blocked")[0]["topic"]
    harness.kafka_client.create_topics(blocked_topic)
    assert [row["id"] for row in harness.run_json_command("outbox", "list")] == [parked_row.id]
    harness.run_json_command("outbox", "discard", parked_row.id)
    monitored_stack.prometheus.assert_alerts_resolve("UserActivityOutboxOld|UserActivityOutboxParked")


def verify_lookup_runbooks(harness, monitored_stack):
    api = monitored_stack.api

    def send_lookups():
        with ThreadPoolExecutor(CONCURRENT_LOOKUP_COUNT) as executor:
            futures = [executor.submit(harness.get_link, api, generate_uuid()) for _ in range(CONCURRENT_LOOKUP_COUNT)]
        for future in futures:
            future.result()

    with closing(harness.db.connect()) as lock_connection:
        lock_connection.execute("LOCK sessions")
        monitored_stack.prometheus.assert_alert_fires("UserActivityLookupsFailing", send_lookups)
        monitored_stack.prometheus.assert_alert_fires("UserActivityLookupsSlow", send_lookups)
        assert "postgresql" in api.send_request("GET", "/readyz").json()["problems"]

        execute_advised_sql(harness.db, harness.run_json_command("status", expected_exit_code=1))
        assert harness.get_link(api, generate_uuid()).status_code == 200
