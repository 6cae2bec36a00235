"""The `erase` command."""

import hashlib
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from scripts.stack.identity import build_sign_in_event, generate_uuid
from sessions.erasure import erase_user, revoke_user
from tests.support.batches import apply_events, apply_sign_ins, get_link_response
from tests.support.constants import ANNA, BORIS, STALE_GUARDS
from tests.support.database import DATA_TABLES, get_past_time, lock_session
from tests.support.transactions import start_blocked_transaction


def get_owner(db, anonymous_id):
    return get_link_response(db, anonymous_id)["UserId"]


def list_tables_with_user(db, user_id):
    return [table for table in DATA_TABLES if db.count_rows(f"{table} t WHERE strpos(t::text, %s) > 0", user_id)]


def revoke_and_erase_user(db, user_id):
    """Run the two transactions of the command in this process."""
    for operation in (revoke_user, erase_user):
        with db.database.begin_transaction() as connection:
            operation(connection, user_id)


def test_erase_deletes_all_sessions_of_unshared_device_except_in_dry_run(harness, db):
    anonymous_id = generate_uuid()
    erased_sessions = [db.insert_session(anonymous_id, ended=True), db.insert_session(anonymous_id, ANNA)]
    unrelated_sessions = [db.insert_session(), db.insert_session(user_id=BORIS)]
    all_sessions = erased_sessions + unrelated_sessions
    for session in all_sessions:
        db.insert_view(session)
    expected_counts = {"sessions_deleted": 1, "guest_sessions_deleted": 1, "views_deleted": 2, "sessions_anonymised": 0}

    dry_run_report = harness.run_json_command("erase", "--user", ANNA, "--dry-run")
    assert {name: dry_run_report[name] for name in expected_counts} == expected_counts
    assert set(db.execute("TABLE sessions")) == set(all_sessions)
    assert db.count_rows("property_object_views") == len(all_sessions)

    report = harness.run_json_command("erase", "--user", ANNA.upper())
    assert {name: report[name] for name in expected_counts} == expected_counts
    assert set(db.execute("TABLE sessions")) == set(unrelated_sessions)
    assert db.count_rows("property_object_views") == len(unrelated_sessions)
    assert db.count_rows("outbox") == 0


def test_erase_reports_that_backups_are_not_erased(harness):
    assert "backups" in harness.run_command("erase", "--user", ANNA).stdout


def test_erase_rejects_user_id_that_is_not_guid(harness):
    completed_process = harness.run_command("erase", "--user", "anna")
    assert completed_process.returncode == 2
    assert "--user" in completed_process.stderr


def test_erase_does_not_return_shared_device_to_previous_user(harness, db):
    anonymous_id = generate_uuid()
    db.insert_session(anonymous_id, ANNA, ended=True, linked_at=get_past_time(days=3))
    other_sessions = {
        db.insert_session(anonymous_id, BORIS, ended=True, linked_at=get_past_time(days=2)),
        db.insert_session(anonymous_id, ended=True),
    }
    latest_session = db.insert_session(
        anonymous_id, ANNA, last_sign_in_at=get_past_time(minutes=31), link_message_id="message-1"
    )
    db.insert_view(latest_session)
    assert harness.run_json_command("erase", "--user", ANNA)["sessions_anonymised"] == 1

    remaining_sessions = set(db.get_sessions(anonymous_id))
    assert other_sessions < remaining_sessions
    (anonymized_session,) = remaining_sessions - other_sessions
    assert anonymized_session.status == "Inactive"
    assert anonymized_session.linked_at == latest_session.linked_at
    assert anonymized_session.last_sign_in_at == latest_session.last_sign_in_at
    assert anonymized_session.device_user_agent is None
    assert anonymized_session.device_ip_address is None
    assert anonymized_session.link_message_id is None
    assert get_owner(db, anonymous_id) not in (ANNA, BORIS, None)
    assert db.count_rows("property_object_views") == 0
    assert db.count_rows("outbox") == 0

    # The anonymized session's `last_sign_in_at` still makes older sign-ins stale.
    db.insert_session(anonymous_id)
    older_event = build_sign_in_event(anonymous_id, BORIS, get_past_time(minutes=40))
    newer_event = build_sign_in_event(anonymous_id, BORIS)
    assert apply_sign_ins(db, older_event, newer_event) == ["skipped-stale", "linked"]


def test_erase_observes_concurrent_user_switch(harness, db):
    anonymous_id = db.insert_session(user_id=ANNA).anonymous_id
    with ThreadPoolExecutor() as executor, db.database.begin_transaction() as connection:
        apply_events(connection, build_sign_in_event(anonymous_id, BORIS))
        erase_future = executor.submit(harness.run_json_command, "erase", "--user", ANNA)
        db.wait_until_blocked()
    assert erase_future.result()["sessions_anonymised"] == 1
    assert get_owner(db, anonymous_id) == BORIS
    assert db.count_rows("sessions WHERE user_id = %s", ANNA) == 0


def test_erase_deletes_skipped_sign_ins_and_sign_outs_except_in_dry_run(harness, db):
    anonymous_id = db.insert_session().anonymous_id
    for device_id, user_id in [(anonymous_id, ANNA), (generate_uuid(), BORIS)]:
        db.insert_skipped_sign_in(device_id, user_id)
        db.insert_sign_out(generate_uuid(), user_id)

    assert harness.run_json_command("erase", "--user", ANNA, "--dry-run")["skipped_sign_ins_deleted"] == 1
    assert list_tables_with_user(db, ANNA) == ["skipped_sign_ins", "sign_outs"]
    assert db.count_rows("erased_users") == 0

    assert harness.run_json_command("erase", "--user", ANNA)["skipped_sign_ins_deleted"] == 1
    assert list_tables_with_user(db, ANNA) == []
    assert list_tables_with_user(db, BORIS) == ["skipped_sign_ins", "sign_outs"]
    assert db.get_sessions(anonymous_id) == []
    assert db.execute("SELECT user_hash FROM erased_users") == [(hashlib.sha256(uuid.UUID(ANNA).bytes).digest(),)]


@pytest.mark.parametrize("other_user_has_session", [True, False])
@pytest.mark.parametrize("erased_user_has_session", [True, False])
def test_erase_anonymizes_skipped_sign_in_on_shared_device(db, erased_user_has_session, other_user_has_session):
    anonymous_id = generate_uuid()
    if erased_user_has_session:
        db.insert_session(anonymous_id, ANNA, ended=True, linked_at=get_past_time(days=1))
    if other_user_has_session:
        db.insert_session(anonymous_id, BORIS, ended=True)
    else:
        db.insert_skipped_sign_in(anonymous_id, BORIS, signed_in_at=get_past_time(hours=1))
    sign_in = db.insert_skipped_sign_in(anonymous_id, ANNA)
    previous_response = get_link_response(db, anonymous_id, BORIS)

    revoke_and_erase_user(db, ANNA)

    (anonymized,) = db.execute("SELECT * FROM skipped_sign_ins WHERE user_id <> %s", BORIS)
    assert anonymized == sign_in._replace(user_id=anonymized.user_id, message_id=None)
    assert list_tables_with_user(db, ANNA) == []
    response = get_link_response(db, anonymous_id, BORIS)
    assert not response["IsOwner"]
    assert response["IsShared"]
    assert response["DistinctUserCount"] == previous_response["DistinctUserCount"]


def test_erase_uses_different_replacement_id_on_each_device(db):
    anonymous_ids = [generate_uuid(), generate_uuid()]
    for anonymous_id in anonymous_ids:
        db.insert_skipped_sign_in(anonymous_id, BORIS)
        db.insert_session(anonymous_id, ANNA)
    revoke_and_erase_user(db, ANNA)
    assert len({get_owner(db, anonymous_id) for anonymous_id in anonymous_ids}) == len(anonymous_ids)


@pytest.mark.parametrize("guard", STALE_GUARDS)
def test_sign_in_of_erased_user_is_applied_only_if_later_than_erasure(db, guard):
    revoke_and_erase_user(db, ANNA)
    erased_at = db.fetch_value("SELECT erased_at FROM erased_users")
    anonymous_id = db.insert_session().anonymous_id
    earlier_events = [build_sign_in_event(device_id, ANNA, erased_at) for device_id in (anonymous_id, generate_uuid())]
    assert apply_sign_ins(db, *earlier_events, guard=guard) == ["skipped-erased"] * 2
    assert list_tables_with_user(db, ANNA) == []

    later_event = build_sign_in_event(anonymous_id, ANNA, erased_at + timedelta(microseconds=1))
    assert apply_sign_ins(db, later_event, guard=guard) == ["linked"]


def test_repeated_erase_rejects_sign_in_dated_between_erasures(db):
    revoke_and_erase_user(db, ANNA)
    event = build_sign_in_event(generate_uuid(), ANNA)
    revoke_and_erase_user(db, ANNA)
    assert apply_sign_ins(db, event) == ["skipped-erased"]


def test_erase_waits_for_uncommitted_sign_ins_and_deletes_them(harness, db):
    events = [build_sign_in_event(device_id, ANNA) for device_id in (db.insert_session().anonymous_id, generate_uuid())]
    with ThreadPoolExecutor() as executor, db.database.begin_transaction() as connection:
        apply_events(connection, *events)
        erase_future = executor.submit(harness.run_json_command, "erase", "--user", ANNA)
        db.wait_until_blocked()
    assert erase_future.result()["sessions_deleted"] == 1
    assert erase_future.result()["skipped_sign_ins_deleted"] == 1
    assert list_tables_with_user(db, ANNA) == []


def test_sign_in_is_skipped_when_erasure_commits_during_its_transaction(db):
    event = build_sign_in_event(generate_uuid(), ANNA)
    with db.database.begin_transaction() as connection:
        revoke_user(connection, ANNA)
        future = start_blocked_transaction(db, apply_events, event)
    assert future.result().outcomes == ["skipped-erased"]


def test_sign_in_is_skipped_when_erase_completes_during_wait_for_session_lock(db):
    session = db.insert_session()
    with db.connect() as other_connection:
        lock_session(other_connection, session)
        future = start_blocked_transaction(db, apply_events, build_sign_in_event(session.anonymous_id, ANNA))
        revoke_and_erase_user(db, ANNA)
    assert future.result().outcomes == ["skipped-erased"]
