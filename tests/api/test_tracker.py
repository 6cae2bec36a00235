"""The effect of each tracker route on sessions, views and the outbox."""

import time
from itertools import product

import pytest

from scripts.stack.identity import generate_uuid
from tests.support.batches import read_outbox_events
from tests.support.constants import (
    ANNA,
    BORIS,
    SESSION_ENDED_EVENT_TYPE,
    SESSION_LINKED_EVENT_TYPE,
    STALE_GUARDS,
    TRACEPARENT,
    VIEW_ENDED_EVENT_TYPE,
)
from tests.support.database import get_past_time
from tests.support.tracker_client import (
    ACTIVITY_ROUTES,
    SESSION_ROUTES,
    TrackerClient,
    build_view_body,
    snapshot_tables,
)


@pytest.fixture
def client(shared_tracker_client):
    return shared_tracker_client


@pytest.mark.parametrize("route", ACTIVITY_ROUTES)
def test_activity_route_creates_guest_session_without_token(client, shared_db, route):
    response = client.post_route(route, headers={"User-Agent": "Firefox"}, **build_view_body())

    assert response.status_code == 204
    (session,) = shared_db.get_sessions(client.anonymous_id)
    assert session.user_id is None
    assert session.linked_at is None
    assert session.device_user_agent == "Firefox"
    assert str(session.device_ip_address) == "127.0.0.1"
    assert read_outbox_events(shared_db) == []


@pytest.mark.parametrize("route", SESSION_ROUTES)
def test_each_route_creates_session_linked_to_token_user(client, shared_db, route):
    token = client.issue_token(ANNA)

    response = client.post_route(route, token, headers={"User-Agent": "Firefox"}, **build_view_body())

    if route == "link":
        assert response.json() == {"Outcome": "linked"}
    else:
        assert response.status_code == 204
    (session,) = shared_db.get_sessions(client.anonymous_id)
    assert session.user_id == ANNA
    assert session.linked_at == session.created_at
    assert session.device_user_agent == "Firefox"
    assert str(session.device_ip_address) == "127.0.0.1"
    assert read_outbox_events(shared_db) == []


def test_heartbeat_updates_only_own_session_and_requested_view(client, shared_db):
    session = shared_db.insert_session(client.anonymous_id)
    other_session_view = shared_db.insert_view(shared_db.insert_session())
    requested_view = shared_db.insert_view(session, last_activity_at=get_past_time(minutes=1))
    last_inserted_view = shared_db.insert_view(session)

    assert client.post_route("heartbeat", ViewId=requested_view.id).status_code == 204
    assert client.post_route("heartbeat", ViewId=other_session_view.id).status_code == 204

    (updated_session,) = shared_db.get_sessions(client.anonymous_id)
    assert updated_session.last_activity_at > get_past_time(seconds=30)
    updated_views = shared_db.execute(
        "SELECT id FROM property_object_views WHERE last_activity_at > %s", last_inserted_view.last_activity_at
    )
    assert [view.id for view in updated_views] == [requested_view.id]


def test_track_changes_nothing_when_view_id_exists(client, shared_db):
    other_session_view = shared_db.insert_view(shared_db.insert_session())
    own_view_id = generate_uuid()
    assert client.track_view(view_id=own_view_id).status_code == 204
    snapshot = snapshot_tables(shared_db)

    assert client.track_view(view_id=own_view_id).status_code == 204
    assert client.track_view(view_id=other_session_view.id).status_code == 204

    assert snapshot_tables(shared_db) == snapshot


def test_heartbeat_links_guest_session_with_token_of_old_sign_in(client, shared_db):
    assert client.post_route("start").status_code == 204
    token = client.issue_token(ANNA, seconds_ago=24 * 3600)

    assert client.post_route("heartbeat", token).status_code == 204

    assert client.link_session(token) == "skipped-already-linked"
    (event,) = read_outbox_events(shared_db)
    assert event["EventType"] == SESSION_LINKED_EVENT_TYPE
    assert event["UserId"] == ANNA


def test_link_switches_user_and_writes_same_events_as_consumer(client, shared_db):
    assert client.track_view(client.issue_token(ANNA, seconds_ago=60)).status_code == 204

    response = client.post_route("link", client.issue_token(BORIS))

    assert response.json() == {"Outcome": "user-switched"}
    ended_session, successor = shared_db.get_sessions(client.anonymous_id)
    assert ended_session.user_id == ANNA
    assert ended_session.status == "Inactive"
    assert successor.user_id == BORIS
    assert successor.status == "Active"
    events = read_outbox_events(shared_db)
    assert [event["EventType"] for event in events] == [VIEW_ENDED_EVENT_TYPE, SESSION_ENDED_EVENT_TYPE]
    assert [event["UserId"] for event in events] == [ANNA, ANNA]


@pytest.mark.parametrize("route", ACTIVITY_ROUTES)
def test_activity_route_rejects_guest_when_session_is_linked(client, shared_db, route):
    assert client.link_session(client.issue_token(ANNA, seconds_ago=60)) == "linked"
    snapshot = snapshot_tables(shared_db)

    response = client.post_route(route, **build_view_body())

    assert response.json()["code"] == "session-owned"
    assert snapshot_tables(shared_db) == snapshot


@pytest.mark.parametrize("route", ACTIVITY_ROUTES)
def test_activity_route_rejects_other_user_when_session_is_linked(client, shared_db, route):
    assert client.link_session(client.issue_token(ANNA, seconds_ago=60)) == "linked"
    snapshot = snapshot_tables(shared_db)

    response = client.post_route(route, client.issue_token(BORIS), **build_view_body())

    assert response.status_code == 409
    assert response.json()["code"] == "session-user-mismatch"
    assert ANNA not in response.text
    assert snapshot_tables(shared_db) == snapshot


@pytest.mark.parametrize("guard", STALE_GUARDS)
def test_stale_token_cannot_switch_user(shared_harness, shared_db, guard):
    tracker = shared_harness.start_process_and_wait("tracker", UA_STALE_GUARD=guard)
    client = TrackerClient(tracker, shared_harness.issuer)
    original_token = client.issue_token(ANNA, seconds_ago=60)
    assert client.link_session(original_token) == "linked"
    assert client.link_session(client.issue_token(BORIS)) == "user-switched"
    stale_tokens = {
        "original": original_token,
        "refreshed": client.issue_token(ANNA, seconds_ago=60, iat=int(time.time())),
        "no auth_time": client.issue_token(ANNA, auth_time=None, iat=int(time.time()) - 60),
        "future auth_time": client.issue_token(ANNA, auth_time=time.time() + 3600),
    }

    def assert_stale_tokens_rejected():
        snapshot = snapshot_tables(shared_db)
        for route, (description, token) in product(SESSION_ROUTES, stale_tokens.items()):
            response = client.post_route(route, token, **build_view_body())
            assert response.json()["code"] == "session-user-mismatch", f"{route}: {description}"
        assert snapshot_tables(shared_db) == snapshot

    # Boris's session is Active.
    assert_stale_tokens_rejected()

    # The device has no Active session.
    shared_db.execute("UPDATE sessions SET status = 'Inactive', ended_at = now(), duration = '0'")
    assert_stale_tokens_rejected()

    # A guest session is Active.
    assert client.post_route("start").status_code == 204
    assert_stale_tokens_rejected()

    assert client.link_session(client.issue_token(ANNA)) == "linked"


def test_heartbeat_updates_last_sign_in_time_with_newer_token(client, shared_db):
    session = shared_db.insert_session(client.anonymous_id, ANNA)

    assert client.post_route("heartbeat", client.issue_token(ANNA, seconds_ago=60)).status_code == 204

    # Boris signed in after the session was linked, but before the `auth_time` of Anna's heartbeat.
    response = client.post_route("link", client.issue_token(BORIS, seconds_ago=120))
    assert response.json()["code"] == "session-user-mismatch"
    (updated_session,) = shared_db.get_sessions(client.anonymous_id)
    assert updated_session.last_activity_at > session.last_activity_at


def test_activity_route_keeps_last_sign_in_time_with_token_without_auth_time(client, shared_db):
    last_sign_in_at = get_past_time(hours=1)
    shared_db.insert_session(client.anonymous_id, ANNA, last_sign_in_at=last_sign_in_at, ended=True)
    token = client.issue_token(ANNA, auth_time=None)

    assert client.post_route("start", token).status_code == 204
    assert client.post_route("heartbeat", token).status_code == 204

    ended_session, new_session = shared_db.get_sessions(client.anonymous_id)
    assert ended_session.last_sign_in_at == last_sign_in_at
    assert new_session.last_sign_in_at == last_sign_in_at
    assert client.link_session(client.issue_token(BORIS, seconds_ago=50 * 60)) == "user-switched"


@pytest.mark.parametrize("route", ACTIVITY_ROUTES)
@pytest.mark.parametrize("is_ended", [False, True], ids=["Active", "ended"])
def test_activity_route_displaces_no_user_with_token_without_auth_time(client, shared_db, route, is_ended):
    shared_db.insert_session(client.anonymous_id, ANNA, ended=is_ended)
    snapshot = snapshot_tables(shared_db)

    response = client.post_route(route, client.issue_token(BORIS, auth_time=None), **build_view_body())

    assert response.json()["code"] == "session-user-mismatch"
    assert snapshot_tables(shared_db) == snapshot


def test_link_switches_user_at_iat_with_token_without_auth_time(client, shared_db):
    shared_db.insert_session(client.anonymous_id, ANNA)
    issued_at = int(time.time()) - 60

    assert client.link_session(client.issue_token(BORIS, auth_time=None, iat=issued_at)) == "user-switched"

    _, successor = shared_db.get_sessions(client.anonymous_id)
    assert successor.last_sign_in_at.timestamp() == issued_at


def test_link_displaces_no_user_with_token_without_auth_time_and_iat(client, shared_db):
    shared_db.insert_session(client.anonymous_id, ANNA)

    response = client.post_route("link", client.issue_token(BORIS, auth_time=None, iat=None))

    assert response.json()["code"] == "session-user-mismatch"


def test_link_rejects_other_user_with_equal_sign_in_time(client):
    auth_time = int(time.time()) - 60
    assert client.link_session(client.issue_token(ANNA, auth_time=auth_time)) == "linked"

    assert client.post_route("link", client.issue_token(BORIS, auth_time=auth_time)).status_code == 409


@pytest.mark.parametrize("route", SESSION_ROUTES)
@pytest.mark.parametrize("session_state", ["ended", "guest", "own"])
def test_each_route_rejects_token_older_than_skipped_sign_in_of_other_user(client, shared_db, route, session_state):
    shared_db.insert_session(client.anonymous_id, ANNA, ended=session_state != "own")
    if session_state == "guest":
        shared_db.insert_session(client.anonymous_id)
    shared_db.insert_skipped_sign_in(client.anonymous_id, BORIS)
    snapshot = snapshot_tables(shared_db)

    response = client.post_route(route, client.issue_token(ANNA, seconds_ago=3600), **build_view_body())

    assert response.json()["code"] == "session-user-mismatch"
    assert snapshot_tables(shared_db) == snapshot


def test_heartbeat_accepts_token_newer_than_skipped_sign_in_of_other_user(client, shared_db):
    shared_db.insert_session(client.anonymous_id, ANNA)
    shared_db.insert_skipped_sign_in(client.anonymous_id, BORIS)

    assert client.post_route("heartbeat", client.issue_token(ANNA)).status_code == 204


@pytest.mark.parametrize(
    ("headers", "expected_tracestate"),
    [
        pytest.param({"traceparent": TRACEPARENT, "tracestate": "a=1,b=2"}, "a=1,b=2", id="valid"),
        pytest.param({"tracestate": "a=1"}, None, id="no traceparent"),
        pytest.param({"traceparent": TRACEPARENT, "tracestate": "a=" + "1" * 511}, None, id="too long"),
        pytest.param({"traceparent": TRACEPARENT, "tracestate": b"a=\xff"}, None, id="not ASCII"),
    ],
)
def test_event_has_tracestate_of_request_if_valid(client, shared_db, headers, expected_tracestate):
    shared_db.insert_session(client.anonymous_id)

    assert client.post_route("link", client.issue_token(ANNA), headers).status_code == 200

    assert shared_db.fetch_value("SELECT headers ->> 'tracestate' FROM outbox") == expected_tracestate
