"""Invariant 1 of docs/linking.md: `IsOwner` and `IsShared` depend only on the sign-ins that were made."""

from datetime import timedelta
from enum import Enum, auto
from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from api.tracker.operations import TrackerOperations
from scripts.stack.identity import build_sign_in_event, generate_uuid
from tests.support.batches import apply_sign_ins, get_link_response
from tests.support.constants import ANNA, BORIS, VERA
from tests.support.database import get_past_time
from tests.support.transactions import call_tracker

USER_IDS = [ANNA, BORIS, VERA]
MAX_AGE_MINUTES = 8  # A sign-in that is over 5 minutes old is stale for a new guest session.


class SessionChange(Enum):
    END = auto()
    START_GUEST = auto()


class SignOut(NamedTuple):
    user_id: str
    age_minutes: int


class GeneratedSignIn(NamedTuple):
    user_id: str
    age_minutes: int


@st.composite
def generate_timeline(draw):
    """Return the steps in order. A step is a batch of sign-ins, a `SessionChange` or a `SignOut`."""
    user_ids, ages = st.sampled_from(USER_IDS), st.integers(0, MAX_AGE_MINUTES)
    sign_ins = [
        GeneratedSignIn(user_id=draw(user_ids), age_minutes=age)
        for age in draw(st.lists(ages, min_size=1, max_size=6, unique=True))
    ]
    duplicates = draw(st.lists(st.sampled_from(sign_ins), max_size=2))
    changes = st.sampled_from(SessionChange) | st.builds(SignOut, user_ids, ages)
    steps = []
    for sign_in in draw(st.permutations(sign_ins + duplicates)):
        if not steps or draw(st.booleans()):
            steps += [*draw(st.lists(changes, max_size=2)), []]
        steps[-1].append(sign_in)
    return steps + draw(st.lists(changes, max_size=1))


def apply_change(db, anonymous_id, change, now):
    if isinstance(change, SignOut):
        db.execute("DELETE FROM sign_outs WHERE user_id = %s", change.user_id)
        db.insert_sign_out(anonymous_id, change.user_id, now - timedelta(minutes=change.age_minutes))
        return
    db.end_active_session(anonymous_id)
    if change is SessionChange.START_GUEST:
        with db.database.begin_transaction() as connection:
            call_tracker(connection, TrackerOperations.start_session, anonymous_id)


@settings(max_examples=200)
@given(steps=generate_timeline(), has_initial_session=st.booleans())
def test_owner_and_shared_depend_only_on_sign_ins_when_sessions_start_and_end(db, steps, has_initial_session):
    anonymous_id = generate_uuid()
    now = get_past_time(seconds=1)
    if has_initial_session:
        db.insert_session(anonymous_id)
    events_by_sign_in = {}
    for step in steps:
        if isinstance(step, list):
            for sign_in in step:
                signed_in_at = now - timedelta(minutes=sign_in.age_minutes)
                events_by_sign_in.setdefault(sign_in, build_sign_in_event(anonymous_id, sign_in.user_id, signed_in_at))
            apply_sign_ins(db, *(events_by_sign_in[sign_in] for sign_in in step))
        else:
            apply_change(db, anonymous_id, step, now)

    owner_id = min(events_by_sign_in, key=lambda sign_in: sign_in.age_minutes).user_id
    signed_in_user_ids = {sign_in.user_id for sign_in in events_by_sign_in}
    for user_id in USER_IDS:
        response = get_link_response(db, anonymous_id, user_id)
        assert response["IsOwner"] == (user_id == owner_id)
        assert response["IsShared"] == bool(signed_in_user_ids - {user_id})
        assert response["DistinctUserCount"] == (len(signed_in_user_ids) if response["IsLinked"] else 0)
