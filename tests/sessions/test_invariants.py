"""Invariants 1 to 4 of docs/linking.md, for random orders, batch boundaries and duplicates."""

from collections import Counter
from datetime import datetime, timedelta
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from scripts.stack.identity import build_sign_in_event
from sessions.events import EventType
from tests.support.batches import apply_sign_ins, read_outbox_events
from tests.support.constants import ANNA, BORIS, VERA
from tests.support.database import get_past_time

START_TIME = get_past_time(minutes=10)
GUEST_DEVICE_INDEX = 0
LINKED_DEVICE_INDEX = 1

get_sign_in_time = attrgetter("signed_in_at")
get_comparable_columns = attrgetter("user_id", "status", "last_sign_in_at", "link_message_id")


class GeneratedSignIn(NamedTuple):
    message_id: str
    device_index: int
    user_id: str
    signed_in_at: datetime


@st.composite
def generate_batches(draw):
    sign_ins = [
        GeneratedSignIn(
            message_id=f"message-{index}",
            device_index=draw(st.sampled_from([GUEST_DEVICE_INDEX, LINKED_DEVICE_INDEX])),
            user_id=draw(st.sampled_from([ANNA, BORIS, VERA])),
            signed_in_at=START_TIME + timedelta(seconds=draw(st.integers(0, 5))),  # A small range makes ties common.
        )
        for index in range(draw(st.integers(1, 8)))
    ]
    duplicates = draw(st.lists(st.sampled_from(sign_ins), max_size=4))
    delivered = draw(st.permutations(sign_ins + duplicates))
    batch_boundaries = sorted({0, len(delivered)} | draw(st.sets(st.integers(0, len(delivered)))))
    return [delivered[start:end] for start, end in pairwise(batch_boundaries)]


def apply_batches(db, batches):
    """Apply `batches` to two new devices, each with one view. Return the outcomes, and the sessions of each device."""
    db.delete_all_rows()
    initial_sessions = [
        db.insert_session(),
        db.insert_session(user_id=ANNA, linked_at=START_TIME - timedelta(minutes=1)),
    ]
    anonymous_ids = [session.anonymous_id for session in initial_sessions]
    for session in initial_sessions:
        db.insert_view(session)
    outcomes = []
    for batch in batches:
        events = [
            build_sign_in_event(
                anonymous_ids[sign_in.device_index], sign_in.user_id, sign_in.signed_in_at, MessageId=sign_in.message_id
            )
            for sign_in in batch
        ]
        outcomes += apply_sign_ins(db, *events)
    return outcomes, [db.get_sessions(anonymous_id) for anonymous_id in anonymous_ids]


def summarize_sessions(sessions_by_device):
    """Omit the ids and timestamps that differ between two runs."""
    return [[get_comparable_columns(session) for session in sessions] for sessions in sessions_by_device]


def assert_one_event_per_change(db, sessions_by_device):
    ended_sessions = db.execute("SELECT id FROM sessions WHERE status = 'Inactive'")
    ended_views = db.execute("SELECT id FROM property_object_views WHERE status = 'Inactive'")
    expected_events = [(EventType.SESSION_ENDED, session.id) for session in ended_sessions]
    expected_events += [(EventType.VIEW_ENDED, view.id) for view in ended_views]
    initial_guest_session = sessions_by_device[GUEST_DEVICE_INDEX][0]
    if initial_guest_session.user_id:
        expected_events.append((EventType.SESSION_LINKED, initial_guest_session.id))

    events = read_outbox_events(db)
    assert Counter((event["EventType"], event["AggregateId"]) for event in events) == Counter(expected_events)
    assert len({event["MessageId"] for event in events}) == len(events)
    switched_device_count = sum(len(sessions) > 1 for sessions in sessions_by_device)
    assert len(ended_views) == switched_device_count


@settings(max_examples=120)
@given(batches=generate_batches())
def test_invariants_hold_for_any_delivery(db, batches):
    ordered_sign_ins = [sign_in for batch in batches for sign_in in sorted(batch, key=get_sign_in_time)]
    sequential_outcomes, sequential_sessions = apply_batches(db, [[sign_in] for sign_in in ordered_sign_ins])
    outcomes, sessions_by_device = apply_batches(db, batches)

    # 1. The user of the latest sign-in owns the device. On a tie, the sign-in that was applied first wins.
    for device_index, sessions in enumerate(sessions_by_device):
        *ended_sessions, active_session = sessions
        assert active_session.status == "Active"
        assert all(session.status == "Inactive" for session in ended_sessions)
        device_sign_ins = [sign_in for sign_in in ordered_sign_ins if sign_in.device_index == device_index]
        if device_sign_ins:
            assert active_session.user_id == max(device_sign_ins, key=get_sign_in_time).user_id

    # 2. A batch is equivalent to its sign-ins applied one at a time, in order of sign-in time.
    assert outcomes == sequential_outcomes
    assert summarize_sessions(sessions_by_device) == summarize_sessions(sequential_sessions)

    # 3. `linked_at` strictly increases on each device.
    for sessions in sessions_by_device:
        for session, successor in pairwise(sessions):
            assert session.linked_at < successor.linked_at

    # 4. Each change has exactly one event, and each event has a change.
    assert_one_event_per_change(db, sessions_by_device)
