"""The stale guards, with the device state stored in PostgreSQL. `tests/unit/test_linking.py` covers the pure rule."""

from datetime import timedelta

import pytest

from scripts.stack.identity import build_sign_in_event
from sessions.models import StaleGuard
from tests.support.batches import apply_sign_ins
from tests.support.constants import ANNA, BORIS
from tests.support.database import get_past_time

MICROSECOND = timedelta(microseconds=1)


def apply_sign_in(db, session, user_id, signed_in_at=None, guard=StaleGuard.SIGN_IN_TIME):
    """Apply one sign-in on the device of `session`, and return its outcome."""
    (outcome,) = apply_sign_ins(db, build_sign_in_event(session.anonymous_id, user_id, signed_in_at), guard=guard)
    return outcome


@pytest.mark.parametrize(
    ("guard", "expected_outcome"), [(StaleGuard.SIGN_IN_TIME, "user-switched"), (StaleGuard.LINKED_AT, "skipped-stale")]
)
def test_second_user_sign_in_depends_on_guard_when_consumer_lags(db, guard, expected_outcome):
    session = db.insert_session()
    assert apply_sign_in(db, session, ANNA, get_past_time(seconds=30), guard) == "linked"
    assert apply_sign_in(db, session, BORIS, get_past_time(seconds=10), guard) == expected_outcome


@pytest.mark.parametrize(
    ("guard", "expected_outcome"), [(StaleGuard.SIGN_IN_TIME, "skipped-stale"), (StaleGuard.LINKED_AT, "linked")]
)
def test_old_sign_in_on_new_guest_session_depends_on_guard(db, guard, expected_outcome):
    assert apply_sign_in(db, db.insert_session(), ANNA, get_past_time(days=7), guard) == expected_outcome


def test_sign_in_links_guest_session_created_up_to_five_minutes_later(db):
    session = db.insert_session()
    earliest_accepted_time = session.created_at - timedelta(minutes=5)
    assert apply_sign_in(db, session, ANNA, earliest_accepted_time - MICROSECOND) == "skipped-stale"
    assert apply_sign_in(db, session, ANNA, earliest_accepted_time) == "linked"


def test_owner_of_ended_session_makes_older_sign_in_of_other_user_stale(db):
    ended_session = db.insert_session(user_id=ANNA, ended=True)
    guest_session = db.insert_session(ended_session.anonymous_id)
    before_link = ended_session.linked_at - timedelta(seconds=1)
    assert apply_sign_in(db, guest_session, BORIS, before_link) == "skipped-stale"
    assert apply_sign_in(db, guest_session, ANNA, before_link) == "linked"
    assert db.fetch_value("SELECT last_sign_in_at FROM sessions WHERE status = 'Active'") == ended_session.linked_at


def test_repeat_sign_in_updates_last_sign_in_at_except_with_linked_at_guard(db):
    session = db.insert_session(user_id=ANNA)
    apply_sign_in(db, session, ANNA, guard=StaleGuard.LINKED_AT)
    assert db.get_sessions(session.anonymous_id) == [session]
    apply_sign_in(db, session, ANNA, guard=StaleGuard.SIGN_IN_TIME)
    assert apply_sign_in(db, session, BORIS, get_past_time(seconds=30)) == "skipped-stale"


def test_future_sign_in_does_not_block_other_users(db):
    session = db.insert_session()
    apply_sign_in(db, session, ANNA, db.fetch_value("SELECT now() + interval '1 year'"))
    assert apply_sign_in(db, session, BORIS, db.fetch_value("SELECT now()")) == "user-switched"


def test_linked_at_increases_when_previous_link_is_in_future(db):
    future_time = db.fetch_value("SELECT now() + interval '1 hour'")
    session = db.insert_session(user_id=ANNA, linked_at=future_time, last_sign_in_at=get_past_time(hours=1))
    apply_sign_in(db, session, BORIS)
    _, successor = db.get_sessions(session.anonymous_id)
    assert successor.linked_at == future_time + MICROSECOND
