"""Timelines in which a sign-in changes no session, through real processes and the link endpoint."""

from contextlib import contextmanager
from operator import itemgetter

import pytest

from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid
from scripts.topics import ALL_TOPICS
from tests.support.batches import read_outbox_events
from tests.support.constants import ANNA, BORIS
from tests.support.database import get_past_time
from tests.support.harness import wait_for_outcomes

CORRECTED_EVENT_COUNT = 500

get_ownership_fields = itemgetter("IsOwner", "IsShared", "DistinctUserCount")


class Device:
    """One browser, with access to the module's processes."""

    def __init__(self, harness, consumer, api, tracker_client):
        self.anonymous_id = tracker_client.anonymous_id
        self.tracker_client = tracker_client
        self._harness = harness
        self._consumer = consumer
        self._api = api

    def track_view(self, token=None):
        assert self.tracker_client.track_view(token).status_code == 204

    def send_sign_in(self, user_id, signed_in_at=None):
        """Produce a sign-in, and return its outcome."""
        event = build_sign_in_event(self.anonymous_id, user_id, signed_in_at)
        self._harness.kafka_client.produce_messages(event)
        (outcome,) = wait_for_outcomes(self._consumer, event)
        return outcome

    def get_link(self, user_id):
        return self._harness.get_link(self._api, self.anonymous_id, userId=user_id).json()


@pytest.fixture(scope="module")
def consumer(shared_harness):
    shared_harness.kafka_client.create_topics(*ALL_TOPICS)
    return shared_harness.start_process("consumer")


@pytest.fixture
def device(shared_harness, consumer, shared_api, shared_tracker_client):
    return Device(shared_harness, consumer.wait_until_ready(), shared_api, shared_tracker_client)


@contextmanager
def stop_process_temporarily(process):
    process.stop()
    try:
        yield
    finally:
        process.start().wait_until_ready()


def run_closer_until_sessions_end(harness):
    closer = harness.start_process("closer")
    wait_until("every session to end", lambda: harness.db.count_rows("sessions WHERE status = 'Active'") == 0)
    closer.stop()


def test_user_owns_shared_device_when_guest_session_ended_before_sign_in(shared_harness, shared_db, device):
    device.track_view()
    assert device.send_sign_in(ANNA) == "linked"
    shared_db.end_active_session(device.anonymous_id)
    device.track_view()
    shared_db.execute("UPDATE sessions SET last_activity_at = now() - interval '31 min' WHERE status = 'Active'")
    run_closer_until_sessions_end(shared_harness)

    assert device.send_sign_in(BORIS) == "skipped-no-active-session"

    assert get_ownership_fields(device.get_link(BORIS)) == (True, True, 2)
    assert get_ownership_fields(device.get_link(ANNA)) == (False, True, 2)
    assert device.get_link(BORIS)["UserId"] == ANNA  # The user of the latest linked session.


def test_device_is_shared_when_sign_in_of_other_user_is_delivered_last(device):
    device.track_view()
    assert device.send_sign_in(ANNA, get_past_time(seconds=30)) == "linked"
    assert device.send_sign_in(ANNA, get_past_time(seconds=10)) == "skipped-already-linked"
    assert get_ownership_fields(device.get_link(ANNA)) == (True, False, 1)

    assert device.send_sign_in(BORIS, get_past_time(seconds=20)) == "skipped-stale"

    assert get_ownership_fields(device.get_link(ANNA)) == (True, True, 2)
    assert get_ownership_fields(device.get_link(BORIS)) == (False, True, 2)


def test_only_user_is_owner_without_active_session(device):
    assert device.send_sign_in(ANNA) == "skipped-no-active-session"

    link = device.get_link(ANNA)
    assert get_ownership_fields(link) == (True, False, 0)
    assert not link["IsLinked"]
    assert link["UserId"] is None
    assert get_ownership_fields(device.get_link(BORIS)) == (False, True, 0)


def test_corrected_events_are_linked_when_sent_again_with_same_message_ids(shared_harness, shared_db, consumer, device):
    anonymous_ids = shared_db.insert_guest_sessions(CORRECTED_EVENT_COUNT)
    events = [build_sign_in_event(anonymous_id, generate_uuid()) for anonymous_id in anonymous_ids]
    shared_harness.kafka_client.produce_messages(*(event | {"AnonymousId": None} for event in events))
    wait_until(
        "the uncorrelated events to be skipped",
        lambda: consumer.get_metric("user_activity_signin_no_correlation_total") == CORRECTED_EVENT_COUNT,
    )

    shared_harness.kafka_client.produce_messages(*events)

    wait_until("the corrected events", lambda: shared_db.count_rows("idempotency_keys") == CORRECTED_EVENT_COUNT)
    linked_users = dict(shared_db.execute("SELECT anonymous_id, user_id FROM sessions"))
    assert linked_users == {event["AnonymousId"]: event["UserId"] for event in events}


def test_erased_user_is_not_stored_by_sign_in_that_was_in_topic(shared_harness, shared_db, consumer, device):
    device.track_view()
    event = build_sign_in_event(device.anonymous_id, ANNA)
    token = device.tracker_client.issue_token(ANNA)
    with stop_process_temporarily(consumer):
        shared_harness.kafka_client.produce_messages(event)
        shared_harness.run_json_command("erase", "--user", ANNA)

    assert wait_for_outcomes(consumer, event) == ["skipped-erased"]
    assert consumer.get_metric("user_activity_signin_outcomes_total", outcome="skipped-erased") == 1
    assert device.tracker_client.track_view(token).status_code == 401
    assert get_ownership_fields(device.get_link(ANNA)) == (False, False, 0)
    assert shared_db.count_rows("skipped_sign_ins") == 0

    assert device.send_sign_in(ANNA) == "linked"


def test_session_ends_after_24_hours_and_open_tab_starts_another(shared_harness, shared_db, device):
    token = device.tracker_client.issue_token(ANNA)
    device.track_view(token)
    shared_db.execute("UPDATE sessions SET created_at = now() - interval '24 hours'")

    run_closer_until_sessions_end(shared_harness)
    device.track_view(token)

    assert read_outbox_events(shared_db)[-1]["Reason"] == "MaxDuration"
    sessions = shared_db.get_sessions(device.anonymous_id)
    assert [(session.user_id, session.status) for session in sessions] == [(ANNA, "Inactive"), (ANNA, "Active")]
    assert get_ownership_fields(device.get_link(ANNA)) == (True, False, 1)
