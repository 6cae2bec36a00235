"""The `dlq` commands."""

import json
from base64 import b64encode
from datetime import UTC, datetime, timedelta

import pytest

from consumer.settings import DEAD_LETTER_TOPIC, SIGN_IN_TOPIC
from scripts.stack.identity import build_sign_in_event
from tests.support.constants import ANNA, SESSION_LINKED_TOPIC

CONTROL_CHARACTER_PAYLOAD = b"\x1b]0;title\x07\xc2\x9b\xff[red]"
DEAD_LETTER_COUNT = 3


@pytest.fixture
def relay(harness):
    _, relay = harness.start_consumer_and_relay()
    return relay


@pytest.fixture
def failed_events(db, kafka_client, relay):
    """Create three dead letters, and return the events of the first two.

    Those at 0:0 and 0:1 are valid sign-ins that fail until `db.remove_write_error()`. The one at 0:2 is not JSON.
    """
    first_event, second_event = (
        build_sign_in_event(anonymous_id, ANNA) for anonymous_id in db.insert_guest_sessions(2)
    )
    db.inject_write_error("sessions", "true")
    kafka_client.produce_messages(first_event, partition=0)
    body_without_message_id = {name: value for name, value in second_event.items() if name != "MessageId"}
    kafka_client.produce_messages(
        body_without_message_id, partition=0, headers={"MessageId": second_event["MessageId"]}
    )
    kafka_client.produce_messages(
        CONTROL_CHARACTER_PAYLOAD, key=CONTROL_CHARACTER_PAYLOAD, partition=0, headers={"h": CONTROL_CHARACTER_PAYLOAD}
    )
    kafka_client.read_topic(DEAD_LETTER_TOPIC, min_record_count=DEAD_LETTER_COUNT)
    return [first_event, second_event]


def index_by_position(rows, column):
    """Map each row's PARTITION:OFFSET to its value in `column`."""
    values_by_position = {f"{row['partition']}:{row['offset']}": row[column] for row in rows}
    assert len(values_by_position) == len(rows), f"duplicate positions in {rows}"
    return values_by_position


def get_states(harness):
    return index_by_position(harness.run_json_command("dlq", "list"), "state")


def replay_and_get_outcomes(harness, *arguments, expected_exit_code=0):
    rows = harness.run_json_command("dlq", "replay", *arguments, expected_exit_code=expected_exit_code)
    return index_by_position(rows, "outcome")


def run_dlq_and_get_output(harness, *arguments):
    completed_process = harness.run_command("dlq", *arguments)
    assert completed_process.stderr == ""
    assert completed_process.returncode == 0
    return completed_process.stdout


def test_list_includes_duplicated_and_unpublished_dead_letters_once(harness, kafka_client, relay, failed_events):
    duplicate = kafka_client.read_topic(DEAD_LETTER_TOPIC)[0]
    kafka_client.produce_messages(
        duplicate.value, topic=DEAD_LETTER_TOPIC, key=duplicate.key, headers=duplicate.headers
    )
    relay.stop()  # The next dead letter stays in the outbox.
    kafka_client.produce_messages(b"", partition=4)
    kafka_client.wait_until_committed(DEAD_LETTER_COUNT + 1)

    rows = harness.run_json_command("dlq", "list")
    assert list(index_by_position(rows, "state")) == ["0:0", "0:1", "0:2", "4:0"]
    assert [row["message_id"] for row in rows[:2]] == [event["MessageId"] for event in failed_events]
    for row in rows:
        assert row["state"] == "open"
        assert row["reason"]
        assert 0 <= row["age_seconds"] < 200


def test_list_and_show_print_content_without_control_characters(harness, failed_events):
    json_output = run_dlq_and_get_output(harness, "show", "--all", "--json")
    values = index_by_position(json.loads(json_output), "value")
    assert json.loads(values["0:0"]) == failed_events[0]
    assert values["0:2"] == {"base64": b64encode(CONTROL_CHARACTER_PAYLOAD).decode()}

    list_output = run_dlq_and_get_output(harness, "list")
    table, summary = list_output.split("\n\n")
    header_line, *row_lines = table.splitlines()
    assert summary.split() == ["CODE", "COUNT", "OPEN", "unexpected-error", "2", "2", "invalid-json", "1", "1"]
    assert header_line.split() == ["PARTITION", "OFFSET", "MESSAGE_ID", "AGE_SECONDS", "STATE", "CODE", "REASON"]
    assert len(row_lines) == DEAD_LETTER_COUNT
    assert failed_events[0]["MessageId"] in row_lines[0]

    show_all_output = run_dlq_and_get_output(harness, "show", "--all")
    assert failed_events[0]["MessageId"] in show_all_output
    show_one_output = run_dlq_and_get_output(harness, "show", "0:2")
    assert r"\x1b]0;title\x07\x9b\xff[red]" in show_one_output
    assert failed_events[0]["MessageId"] not in show_one_output

    for output in (json_output, list_output, show_all_output):
        assert output.replace("\n", "").isprintable()


def test_replay_applies_once_and_writes_nothing_on_failure_or_dry_run(harness, db, kafka_client, failed_events):
    failed_replay = harness.run_command("dlq", "replay", "--all", "--json")
    assert failed_replay.returncode == 1
    assert "3 of 3 could not be applied" in failed_replay.stderr
    assert [row["outcome"] for row in json.loads(failed_replay.stdout)] == ["failed"] * DEAD_LETTER_COUNT

    db.remove_write_error()
    assert replay_and_get_outcomes(harness, "0:0", "0:1", "--dry-run") == {"0:0": "linked", "0:1": "linked"}
    assert get_states(harness) == {"0:0": "open", "0:1": "open", "0:2": "open"}
    assert db.count_rows("idempotency_keys") == 0

    assert replay_and_get_outcomes(harness, "--message-id", failed_events[1]["MessageId"].upper()) == {"0:1": "linked"}
    outcomes = replay_and_get_outcomes(harness, "--all", expected_exit_code=1)
    assert outcomes == {"0:0": "linked", "0:1": "skipped-duplicate", "0:2": "failed"}
    assert db.count_rows("sessions WHERE user_id = %s", ANNA) == len(failed_events)
    assert len(harness.wait_and_read_topic(SESSION_LINKED_TOPIC)) == len(failed_events)
    assert kafka_client.count_records(SIGN_IN_TOPIC) == DEAD_LETTER_COUNT
    assert kafka_client.count_records(DEAD_LETTER_TOPIC) == DEAD_LETTER_COUNT

    db.execute("DELETE FROM idempotency_keys")  # The states must not depend on keys, which expire.
    assert get_states(harness) == {"0:0": "applied", "0:1": "applied", "0:2": "open"}


def test_dismissed_dead_letter_is_replayed_only_by_position(harness, db, kafka_client, failed_events):
    db.remove_write_error()
    kafka_client.produce_messages(failed_events[0])  # The identity service sends the first event again.
    kafka_client.wait_until_committed(DEAD_LETTER_COUNT + 1)

    dismissed_rows = harness.run_json_command("dlq", "dismiss", "--all")
    assert index_by_position(dismissed_rows, "state") == {"0:1": "dismissed", "0:2": "dismissed"}
    assert get_states(harness) == {"0:0": "applied", "0:1": "dismissed", "0:2": "dismissed"}
    assert replay_and_get_outcomes(harness, "--all") == {"0:0": "skipped-duplicate"}
    assert replay_and_get_outcomes(harness, "0:1") == {"0:1": "linked"}
    assert harness.run_json_command("dlq", "dismiss", "0:1") == []


def test_code_and_since_narrow_selection(harness, db, failed_events):
    def list_positions(*options):
        return list(index_by_position(harness.run_json_command("dlq", "list", *options), "code"))

    assert list_positions("--code", "invalid-json", "--since", "1h") == ["0:2"]
    assert list_positions("--since", (datetime.now(UTC) + timedelta(minutes=1)).isoformat()) == []

    dismissed_rows = harness.run_json_command("dlq", "dismiss", "--code", "invalid-json")
    assert index_by_position(dismissed_rows, "state") == {"0:2": "dismissed"}
    db.remove_write_error()
    assert replay_and_get_outcomes(harness, "--since", "2020-01-01") == {"0:0": "linked", "0:1": "linked"}


@pytest.mark.parametrize(
    ("invalid_arguments", "expected_message"),
    [
        (["replay"], "select by PARTITION:OFFSET"),
        (["replay", "0:0", "--all"], "select by PARTITION:OFFSET"),
        (["list", "--code", "unknown"], "invalid-json"),
        (["list", "--since", "yesterday"], "write an age such as 90m"),
        (["dismiss", "0"], "'0' is not PARTITION:OFFSET"),
    ],
)
def test_invalid_selector_is_usage_error(harness, invalid_arguments, expected_message):
    completed_process = harness.run_command("dlq", *invalid_arguments)
    assert completed_process.returncode == 2
    assert expected_message in completed_process.stderr
    assert completed_process.stdout == ""


def test_show_reports_position_without_dead_letter(harness, kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC, DEAD_LETTER_TOPIC)
    completed_process = harness.run_command("dlq", "show", "5:5")
    assert completed_process.returncode == 1
    assert "no dead letter matches 5:5" in completed_process.stderr
    assert completed_process.stdout.strip() == ""
