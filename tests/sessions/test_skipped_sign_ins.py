"""What is stored for a sign-in that changes no session, and how it affects later sign-ins."""

from datetime import timedelta
from itertools import permutations

import pytest

from scripts.stack.identity import build_sign_in_event, generate_uuid
from tests.support.batches import apply_events, apply_sign_ins, get_link_response
from tests.support.constants import ANNA, BORIS, STALE_GUARDS, VERA
from tests.support.database import get_past_time

ANONYMOUS_ID = generate_uuid()
SIGN_IN_TIME = get_past_time(minutes=1)
SECOND = timedelta(seconds=1)

with_one_or_several_batches = pytest.mark.parametrize("is_one_batch", [True, False], ids=["batch", "separate"])


def build_event(user_id, signed_in_at=SIGN_IN_TIME, **overrides):
    return build_sign_in_event(ANONYMOUS_ID, user_id, signed_in_at, **overrides)


def deliver_events(db, events, is_one_batch):
    for batch in [events] if is_one_batch else [[event] for event in events]:
        apply_sign_ins(db, *batch)


def list_owners(db):
    return [user_id for user_id in (ANNA, BORIS, VERA) if get_link_response(db, ANONYMOUS_ID, user_id)["IsOwner"]]


@with_one_or_several_batches
def test_skipped_sign_ins_keep_latest_of_each_device_and_user(db, is_one_batch):
    events = [build_event(ANNA, SIGN_IN_TIME + offset * SECOND, MessageId=f"at-{offset}") for offset in (1, 2, 0)]
    deliver_events(db, events, is_one_batch)
    assert db.execute("SELECT anonymous_id, user_id, signed_in_at, message_id, outcome FROM skipped_sign_ins") == [
        (ANONYMOUS_ID, ANNA, SIGN_IN_TIME + 2 * SECOND, "at-2", "skipped-no-active-session")
    ]


def test_stale_sign_in_is_stored_without_changing_session(db):
    session = db.insert_session(ANONYMOUS_ID, ANNA)
    apply_sign_ins(db, build_event(BORIS, session.linked_at - SECOND))
    assert db.execute("SELECT user_id, outcome FROM skipped_sign_ins") == [(BORIS, "skipped-stale")]
    assert db.get_sessions(ANONYMOUS_ID) == [session]
    assert db.count_rows("outbox") == 0


def test_skipped_sign_in_is_rolled_back_with_its_idempotency_key(db):
    with db.database.begin_transaction(commit=False) as connection:
        apply_events(connection, build_event(ANNA))
    assert db.count_rows("skipped_sign_ins") == 0
    assert db.count_rows("idempotency_keys") == 0


def test_future_skipped_sign_in_is_capped_at_database_time(db):
    apply_sign_ins(db, build_event(ANNA, SIGN_IN_TIME + timedelta(days=365)))
    now = db.fetch_value("SELECT now()")
    assert db.fetch_value("SELECT signed_in_at FROM skipped_sign_ins") < now
    apply_sign_ins(db, build_event(BORIS, now))
    assert list_owners(db) == [BORIS]


def test_linked_at_guard_stores_no_skipped_sign_in(db):
    session = db.insert_session(ANONYMOUS_ID, ANNA)
    events = [build_event(BORIS, session.linked_at), build_sign_in_event(generate_uuid(), BORIS)]
    assert apply_sign_ins(db, *events, guard="linked-at") == ["skipped-stale", "skipped-no-active-session"]
    assert db.count_rows("skipped_sign_ins") == 0


@with_one_or_several_batches
@pytest.mark.parametrize("has_session", [True, False], ids=["guest session", "no session"])
def test_first_applied_sign_in_wins_when_times_are_equal(db, has_session, is_one_batch):
    for user_ids in permutations([ANNA, BORIS, VERA]):
        db.delete_all_rows()
        if has_session:
            db.insert_session(ANONYMOUS_ID)
        deliver_events(db, [build_event(user_id) for user_id in user_ids], is_one_batch)
        assert list_owners(db) == [user_ids[0]]


@pytest.mark.parametrize(("first_user_id", "second_user_id"), list(permutations([ANNA, BORIS])))
def test_skipped_sign_in_makes_only_other_users_sign_in_stale_when_times_are_equal(db, first_user_id, second_user_id):
    apply_sign_ins(db, build_event(first_user_id))
    db.insert_session(ANONYMOUS_ID)
    assert apply_sign_ins(db, build_event(second_user_id)) == ["skipped-stale"]
    assert list_owners(db) == [first_user_id]
    assert apply_sign_ins(db, build_event(first_user_id)) == ["linked"]
    assert list_owners(db) == [first_user_id]


def test_ended_session_wins_over_skipped_sign_in_when_times_are_equal(db):
    db.insert_session(ANONYMOUS_ID, ANNA, ended=True, last_sign_in_at=SIGN_IN_TIME)
    apply_sign_ins(db, build_event(BORIS))
    assert list_owners(db) == [ANNA]


@pytest.mark.parametrize("guard", STALE_GUARDS)
def test_sign_out_makes_earlier_sign_in_stale_only_on_its_device(db, guard):
    db.insert_session(ANONYMOUS_ID)
    db.insert_sign_out(ANONYMOUS_ID, ANNA, SIGN_IN_TIME)
    events = [
        build_event(ANNA),
        build_sign_in_event(db.insert_session().anonymous_id, ANNA, SIGN_IN_TIME),
        build_event(ANNA, SIGN_IN_TIME + SECOND),
    ]
    assert apply_sign_ins(db, *events, guard=guard) == ["skipped-stale", "linked", "linked"]


@pytest.mark.parametrize(
    ("faulty_fields", "expected_outcome"),
    [({"AnonymousId": None}, "skipped-no-correlation"), ({"EventType": "UserRegistered"}, "skipped-other-event")],
)
def test_corrected_event_is_applied_with_same_message_id(db, faulty_fields, expected_outcome):
    db.insert_session(ANONYMOUS_ID)
    event = build_event(ANNA)
    assert apply_sign_ins(db, event | faulty_fields) == [expected_outcome]
    assert db.count_rows("idempotency_keys") == 0
    assert apply_sign_ins(db, event | faulty_fields, event) == [expected_outcome, "linked"]
