"""The `event` commands."""

import json
import re

import pytest
from click.testing import CliRunner

from consumer.settings import SIGN_IN_TOPIC
from scripts.cli.main import root_command
from scripts.stack.identity import build_sign_in_event, generate_uuid
from tests.support.constants import ANNA, REPOSITORY_ROOT
from tests.support.harness import run_cli, wait_for_outcomes

EVENT = build_sign_in_event(generate_uuid(), ANNA)


def check_value(value, *options):
    return CliRunner().invoke(root_command, ["event", "check", "-", *options], input=value)


def test_check_accepts_documented_sample_without_settings(tmp_path):
    sample = re.search(r"```json\n(.+?)```", (REPOSITORY_ROOT / "docs/events.md").read_text(), re.DOTALL)[1]
    (tmp_path / "sample.json").write_text(sample)

    completed_process = run_cli("event", "check", tmp_path / "sample.json", "--json")

    assert completed_process.returncode == 0
    report = json.loads(completed_process.stdout)
    assert report["result"] == "sign-in"
    assert report["warnings"] == []
    for name in ("MessageId", "UserId", "AnonymousId", "SessionId"):
        assert report[name] == json.loads(sample)[name]


@pytest.mark.parametrize(
    ("value", "options", "expected_result", "expected_reason"),
    [
        ("{", [], "failed", "not UTF-8 JSON"),
        (json.dumps(EVENT | {"UserId": "7"}), [], "failed", "UserId"),
        (json.dumps(EVENT | {"AnonymousId": None}), [], "skipped-no-correlation", "AnonymousId is absent"),
        (json.dumps(EVENT), ["--header", "cap-msg-type=Type=SignedOut"], "skipped-other-event", "Type=SignedOut"),
    ],
)
def test_check_reports_why_record_is_not_applied(value, options, expected_result, expected_reason):
    result = check_value(value, "--json", *options)

    assert result.exit_code == 1
    assert json.loads(result.stdout)["result"] == expected_result
    assert expected_reason in json.loads(result.stdout)["reason"]


def test_check_prints_warnings_without_control_characters():
    result = check_value(json.dumps(EVENT | {"Version": "2\x1b[2J", "SignInMethod": "\x9b"}))

    assert result.exit_code == 0
    assert "SignInMethod is unknown" in result.stdout
    assert result.stdout.replace("\n", "").isprintable()


def test_check_rejects_header_without_value():
    result = check_value(json.dumps(EVENT), "--header", "id")

    assert result.exit_code == 2
    assert "NAME=VALUE" in result.stderr


def test_send_produces_sign_in_that_consumer_links(harness, db, kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC)
    consumer = harness.start_process("consumer")
    anonymous_id = db.insert_session().anonymous_id

    completed_process = harness.run_command("event", "send", "--user", ANNA.upper(), "--device", anonymous_id)

    assert completed_process.returncode == 0, completed_process.stderr
    assert wait_for_outcomes(consumer, {"MessageId": completed_process.stdout.strip()}) == ["linked"]
    assert [session.user_id for session in db.get_sessions(anonymous_id)] == [ANNA]


def test_send_reports_missing_topic_and_does_not_create_it(harness, kafka_client):
    completed_process = harness.run_command("event", "send", "--user", ANNA, "--device", generate_uuid())

    assert completed_process.returncode == 1
    assert SIGN_IN_TOPIC in completed_process.stderr
    assert kafka_client.list_topics() == set()


def test_send_requires_force_unless_every_server_is_named_as_loopback(harness, kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC)
    arguments = ["event", "send", "--user", ANNA, "--device", generate_uuid()]
    # The resolver maps 127.1 to 127.0.0.1, but the check does not recognize it.
    unrecognized_server = "127.1:" + kafka_client.bootstrap_servers.rpartition(":")[2]
    servers = f"{kafka_client.bootstrap_servers},{unrecognized_server}"

    rejected = harness.run_command(*arguments, UA_KAFKA_BOOTSTRAP_SERVERS=servers)
    assert rejected.returncode == 2
    assert f"{unrecognized_server} is not on loopback" in rejected.stderr
    assert kafka_client.count_records(SIGN_IN_TOPIC) == 0

    assert harness.run_command(*arguments, "--force", UA_KAFKA_BOOTSTRAP_SERVERS=servers).returncode == 0
    assert kafka_client.count_records(SIGN_IN_TOPIC) == 1
