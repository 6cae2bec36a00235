"""The `explain` command."""

import pytest

from scripts.stack.identity import build_sign_in_event, generate_uuid
from tests.support.batches import apply_sign_ins
from tests.support.constants import ANNA, BORIS, USER_AGENT, VERA
from tests.support.database import get_past_time


@pytest.fixture
def anonymous_id(db):
    """A device on which ANNA signed in, and then BORIS."""
    anonymous_id = db.insert_session().anonymous_id
    apply_sign_ins(
        db,
        build_sign_in_event(anonymous_id, ANNA, get_past_time(seconds=9), MessageId="first"),
        build_sign_in_event(anonymous_id, BORIS, MessageId="second"),
    )
    return anonymous_id


def test_explain_json_has_sessions_in_order_and_link_response(harness, anonymous_id):
    api = harness.start_process("api")

    explanation = harness.run_json_command("explain", anonymous_id.upper())

    sessions = explanation["sessions"]
    assert [session["user_id"] for session in sessions] == [ANNA, BORIS]
    assert [session["status"] for session in sessions] == ["Inactive", "Active"]
    assert [session["linked_by"] for session in sessions] == ["first", "second"]
    assert explanation["endpoint"] == harness.get_link(api.wait_until_ready(), anonymous_id).json()


def test_explain_text_has_sessions_in_order_without_user_agent(harness, anonymous_id):
    output = harness.run_command("explain", anonymous_id).stdout

    assert output.index(ANNA) < output.index(BORIS)
    assert USER_AGENT not in output


def test_explain_lists_skipped_sign_in_of_device_without_sessions(harness, db):
    sign_in = db.insert_skipped_sign_in(generate_uuid(), VERA)

    output = harness.run_command("explain", sign_in.anonymous_id).stdout

    assert f"Latest sign-in: {VERA}" in output
    (line,) = [line for line in output.splitlines() if sign_in.message_id in line]
    assert "skipped-no-active-session" in line


def test_explain_user_reports_devices_with_session_or_skipped_sign_in(harness, db, anonymous_id):
    sign_in = db.insert_skipped_sign_in(generate_uuid(), ANNA)
    db.insert_session(user_id=BORIS)

    explanation = harness.run_json_command("explain", "--user", ANNA)

    reports = {report["anonymous_id"]: report for report in explanation["devices"]}
    assert {device_id: report["endpoint"]["IsOwner"] for device_id, report in reports.items()} == {
        anonymous_id: False,
        sign_in.anonymous_id: True,
    }
    assert [session["user_id"] for session in reports[anonymous_id]["sessions"]] == [ANNA, BORIS]
    assert [row["message_id"] for row in reports[sign_in.anonymous_id]["skipped_sign_ins"]] == [sign_in.message_id]


@pytest.mark.parametrize(
    ("arguments", "expected_text"), [([VERA], "no such device is stored"), (["--user", VERA], "No device is stored")]
)
def test_explain_reports_that_unknown_id_is_not_stored(harness, arguments, expected_text):
    completed_process = harness.run_command("explain", *arguments)

    assert completed_process.returncode == 0
    assert expected_text in completed_process.stdout


@pytest.mark.parametrize("arguments", [["laptop"], [], [ANNA, "--user", ANNA]])
def test_explain_requires_exactly_one_guid(harness, arguments):
    assert harness.run_command("explain", *arguments).returncode == 2
