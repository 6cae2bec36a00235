"""A lock that another writer holds delays only the sign-ins that need it."""

import time

import pytest

from consumer.settings import SIGN_IN_TOPIC
from consumer.subscription import MAX_POLL_RECORDS
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event
from tests.support.constants import ANNA, BORIS
from tests.support.consumer import (
    build_guest_sign_ins,
    get_stored_offsets,
    wait_until_caught_up,
    wait_until_lagging,
    wait_until_linked,
)
from tests.support.database import get_past_time, lock_session
from tests.support.harness import wait_for_log_entries, wait_for_outcomes

MAX_WAITING_MESSAGES = 10_000
RELEASE_TIMEOUT_SECONDS = 5


@pytest.fixture
def consumer(harness, kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=1)
    return harness.start_process_and_wait("consumer")


def get_session_users(db, session):
    return [row.user_id for row in db.get_sessions(session.anonymous_id)]


def test_locked_session_delays_only_its_device_and_holds_offset_back(harness, db, kafka_client, consumer):
    api = harness.start_process("api")
    session = db.insert_session()
    earlier_event, later_event = build_guest_sign_ins(db, 2)
    deferred_events = [build_sign_in_event(session.anonymous_id, user_id) for user_id in (ANNA, BORIS)]

    with db.connect() as lock_connection:
        lock_session(lock_connection, session)
        kafka_client.produce_messages(earlier_event, *deferred_events, later_event)

        assert wait_for_outcomes(consumer, later_event) == ["linked"]
        wait_for_log_entries(consumer, "session-locked", AnonymousId=session.anonymous_id)
        wait_until_lagging(consumer)
        assert get_stored_offsets(db) == {0: 1}
        assert kafka_client.get_committed_offsets() == {0: 1}
        assert harness.get_link(api.wait_until_ready(), session.anonymous_id, userId=ANNA).json()["IsCurrent"] is False

    wait_until(
        "the deferred sign-ins", lambda: get_session_users(db, session) == [ANNA, BORIS], RELEASE_TIMEOUT_SECONDS
    )
    kafka_client.wait_until_committed(4)
    assert consumer.get_log_entries("retrying", "skipped-duplicate") == []


def test_deferred_sign_in_is_applied_after_consumer_restarts(db, kafka_client, consumer):
    session = db.insert_session()
    deferred_event = build_sign_in_event(session.anonymous_id, ANNA)
    (other_event,) = build_guest_sign_ins(db, 1)
    with db.connect() as lock_connection:
        lock_session(lock_connection, session)
        kafka_client.produce_messages(deferred_event, other_event)
        wait_for_outcomes(consumer, other_event)
        assert consumer.stop() == 0

    consumer.start()

    assert wait_for_outcomes(consumer, deferred_event) == ["linked"]
    assert wait_for_outcomes(consumer, other_event, 2) == ["linked", "skipped-duplicate"]


def test_consumer_stops_reading_at_limit_of_waiting_messages(db, kafka_client, consumer):
    session = db.insert_session()
    event_below_limit, event_above_limit = build_guest_sign_ins(db, 2)

    def build_deferred_events(count):
        return [build_sign_in_event(session.anonymous_id, ANNA) for _ in range(count)]

    with db.connect() as lock_connection:
        lock_session(lock_connection, session)
        kafka_client.produce_messages(*build_deferred_events(MAX_WAITING_MESSAGES - 1), event_below_limit)
        wait_until_linked(db, 1)

        # The poll that reaches the limit is processed whole, and so is the prefetched one.
        kafka_client.produce_messages(*build_deferred_events(2 * MAX_POLL_RECORDS), event_above_limit)
        time.sleep(2)
        assert consumer.get_log_entries(MessageId=event_above_limit["MessageId"]) == []

    wait_until_caught_up(db)
    assert db.count_rows("idempotency_keys") == MAX_WAITING_MESSAGES + 2 * MAX_POLL_RECORDS + 1


def test_locked_view_delays_only_its_device_and_keeps_its_sign_ins_in_order(db, kafka_client, consumer):
    session = db.insert_session(user_id=ANNA)
    view = db.insert_view(session)
    # Only the first sign-in ends the view, so the second could overtake it.
    switch_event = build_sign_in_event(session.anonymous_id, BORIS, get_past_time(seconds=20))
    return_event = build_sign_in_event(session.anonymous_id, ANNA, get_past_time(seconds=10))
    (other_event,) = build_guest_sign_ins(db, 1)

    with db.connect() as lock_connection:
        lock_connection.execute("SELECT FROM property_object_views WHERE id = %s FOR UPDATE", [view.id])
        kafka_client.produce_messages(switch_event, return_event, other_event, config={"linger_ms": 1000})

        assert wait_for_outcomes(consumer, other_event) == ["linked"]
        assert db.count_rows("idempotency_keys") == 1

    kafka_client.wait_until_committed(3)
    assert get_session_users(db, session) == [ANNA, BORIS, ANNA]
    assert consumer.get_log_entries("retrying") == []


@pytest.mark.parametrize(("event_count", "log_event"), [(1, "session-locked"), (200, "retrying")])
def test_locked_table_delays_sign_ins_without_dead_letters(db, kafka_client, consumer, event_count, log_event):
    events = build_guest_sign_ins(db, event_count)

    with db.connect() as lock_connection:
        lock_connection.execute("LOCK sessions")
        kafka_client.produce_messages(*events)
        wait_for_log_entries(consumer, log_event)
        assert sum(kafka_client.get_committed_offsets().values()) == 0

    wait_until_linked(db, event_count)
    assert consumer.get_log_entries("failed") == []
