"""Races on a device without an Active session, which has no row to lock. Each test uses two connections."""

import pytest

from api.tracker.operations import RequestRejectedError, TrackerOperations
from scripts.stack.identity import build_sign_in_event, generate_uuid
from tests.support.batches import apply_events, apply_sign_ins, get_link_response
from tests.support.constants import ANNA, BORIS
from tests.support.database import get_past_time
from tests.support.transactions import call_tracker, start_blocked_transaction

ANONYMOUS_ID = generate_uuid()
EARLIER_TIME = get_past_time(minutes=2)
LATER_TIME = get_past_time(minutes=1)


def start_session(connection, user_id, signed_in_at):
    return call_tracker(connection, TrackerOperations.start_session, ANONYMOUS_ID, user_id, signed_in_at)


def assert_owner_of_shared_device(db, user_id):
    response = get_link_response(db, ANONYMOUS_ID, user_id)
    assert response["IsOwner"]
    assert response["IsShared"]


def test_session_start_is_rejected_after_waiting_for_later_skipped_sign_in(db):
    with db.database.begin_transaction() as connection:
        apply_events(connection, build_sign_in_event(ANONYMOUS_ID, BORIS, LATER_TIME))
        future = start_blocked_transaction(db, start_session, ANNA, EARLIER_TIME)
    with pytest.raises(RequestRejectedError):
        future.result()
    assert db.get_sessions(ANONYMOUS_ID) == []
    assert get_link_response(db, ANONYMOUS_ID, BORIS)["IsOwner"]


def test_session_start_succeeds_after_waiting_for_earlier_skipped_sign_in(db):
    with db.database.begin_transaction() as connection:
        apply_events(connection, build_sign_in_event(ANONYMOUS_ID, BORIS, EARLIER_TIME))
        future = start_blocked_transaction(db, start_session, ANNA, LATER_TIME)
    assert future.result() == "linked"
    assert_owner_of_shared_device(db, ANNA)


@pytest.mark.parametrize("skip_locked", [False, True])
@pytest.mark.parametrize(
    ("token_time", "event_time", "expected_outcome", "expected_owner_id"),
    [(EARLIER_TIME, LATER_TIME, "user-switched", BORIS), (LATER_TIME, EARLIER_TIME, "skipped-stale", ANNA)],
    ids=["later event", "earlier event"],
)
def test_sign_in_finds_session_that_started_during_its_wait(
    db, token_time, event_time, expected_outcome, expected_owner_id, skip_locked
):
    event = build_sign_in_event(ANONYMOUS_ID, BORIS, event_time)
    with db.database.begin_transaction() as connection:
        start_session(connection, ANNA, token_time)
        future = start_blocked_transaction(db, apply_events, event, skip_locked=skip_locked)
    result = future.result()
    assert bool(result.locked_messages) == skip_locked
    assert (result.outcomes or apply_sign_ins(db, event)) == [expected_outcome]
    assert db.fetch_value("SELECT user_id FROM sessions WHERE status = 'Active'") == expected_owner_id
    assert_owner_of_shared_device(db, expected_owner_id)


def test_sign_in_links_guest_session_that_started_during_its_wait(db):
    with db.database.begin_transaction() as connection:
        start_session(connection, None, None)
        future = start_blocked_transaction(db, apply_events, build_sign_in_event(ANONYMOUS_ID, ANNA))
    assert future.result().outcomes == ["linked"]


@pytest.mark.parametrize(
    ("first_time", "second_time"),
    [(EARLIER_TIME, LATER_TIME), (LATER_TIME, EARLIER_TIME)],
    ids=["ascending", "descending"],
)
def test_concurrent_skipped_sign_ins_of_one_user_keep_later_time(db, first_time, second_time):
    with db.database.begin_transaction() as connection:
        apply_events(connection, build_sign_in_event(ANONYMOUS_ID, ANNA, first_time))
        future = start_blocked_transaction(db, apply_events, build_sign_in_event(ANONYMOUS_ID, ANNA, second_time))
    future.result()
    assert db.execute("SELECT signed_in_at FROM skipped_sign_ins") == [(LATER_TIME,)]
