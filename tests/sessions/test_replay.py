"""Sign-ins that are applied again after the database has lost them produce the same ids."""

import json
from datetime import timedelta

import pytest

from scripts.stack.identity import build_sign_in_event
from tests.support.batches import apply_events
from tests.support.constants import ANNA, BORIS, VERA
from tests.support.database import get_past_time


def apply_and_roll_back(db, batches):
    """Return the ids of the sessions, and the `MessageId` of each event."""
    with db.database.begin_transaction(commit=False) as connection:
        for batch in batches:
            apply_events(connection, *batch)
        session_ids = {session_id for (session_id,) in connection.execute("SELECT id FROM user_activity.sessions")}
        payloads = connection.execute("SELECT payload FROM user_activity.outbox").fetchall()
    return session_ids, sorted(json.loads(payload)["MessageId"] for (payload,) in payloads)


@pytest.mark.parametrize("age_hours", [0.1, -1], ids=["past", "future"])
def test_replay_derives_same_session_ids_and_message_ids_in_any_batching(db, age_hours):
    session = db.insert_session()
    db.insert_view(session)
    start_time = get_past_time(hours=age_hours)
    events = [
        build_sign_in_event(session.anonymous_id, user_id, start_time + timedelta(seconds=index))
        for index, user_id in enumerate([ANNA, BORIS, ANNA, VERA])
    ]

    session_ids, message_ids = apply_and_roll_back(db, [[event] for event in events])
    replayed_session_ids, replayed_message_ids = apply_and_roll_back(db, [events])

    assert len(session_ids) == len(events)
    assert len(set(message_ids)) == 5  # One link, one ended view and three ended sessions.
    assert replayed_session_ids == session_ids
    assert replayed_message_ids == message_ids


def test_message_id_differs_when_replay_links_another_user(db):
    anonymous_id = db.insert_session().anonymous_id
    _, message_ids = apply_and_roll_back(db, [[build_sign_in_event(anonymous_id, ANNA)]])
    _, other_message_ids = apply_and_roll_back(db, [[build_sign_in_event(anonymous_id, BORIS)]])
    assert other_message_ids != message_ids
