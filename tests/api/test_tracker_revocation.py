"""Sign-out and erasure, after which the tracker rejects a user's earlier tokens."""

import time

import pytest

from scripts.stack.identity import build_sign_in_event, generate_uuid
from sessions.erasure import revoke_user
from tests.support.batches import apply_sign_ins, read_outbox_events
from tests.support.constants import ANNA, BORIS, SESSION_ENDED_EVENT_TYPE, VIEW_ENDED_EVENT_TYPE
from tests.support.database import get_past_time
from tests.support.tracker_client import (
    ALL_ROUTES,
    SESSION_ROUTES,
    TrackerClient,
    build_view_body,
    get_refusal_reason,
    snapshot_tables,
)


@pytest.fixture
def client(shared_tracker_client):
    return shared_tracker_client


@pytest.fixture
def signed_out_token(client):
    """The token with which Anna linked the device and then signed out."""
    token = client.issue_token(ANNA, seconds_ago=60)
    assert client.link_session(token) == "linked"
    assert client.post_route("sign-out", token).status_code == 204
    return token


@pytest.fixture
def erased_user_id(shared_db):
    """A user whose erasure is recorded. `erase` commits that before it deletes any session."""
    user_id = generate_uuid()
    with shared_db.database.begin_transaction() as connection:
        revoke_user(connection, user_id)
    return user_id


def test_sign_out_ends_session_and_views(client, shared_db):
    token = client.issue_token(ANNA)
    assert client.track_view(token).status_code == 204

    assert client.post_route("sign-out", token).status_code == 204

    (session,) = shared_db.get_sessions(client.anonymous_id)
    assert session.status == "Inactive"
    assert shared_db.fetch_value("SELECT signed_out_at FROM sign_outs") == session.ended_at
    view_event, session_event = read_outbox_events(shared_db)
    assert view_event["EventType"] == VIEW_ENDED_EVENT_TYPE
    assert session_event["EventType"] == SESSION_ENDED_EVENT_TYPE
    assert session_event["Reason"] == "SignedOut"


def test_sign_out_starts_no_session_and_rejects_token_afterwards(client, shared_db):
    token = client.issue_token(ANNA)

    assert client.post_route("sign-out", token).status_code == 204

    assert client.post_route("start", token).status_code == 409
    assert shared_db.count_rows("sessions") == 0


@pytest.mark.parametrize("user_id", [None, BORIS], ids=["guest", "other user"])
def test_sign_out_keeps_session_that_is_not_own(client, shared_db, user_id):
    session = shared_db.insert_session(client.anonymous_id, user_id)

    assert client.post_route("sign-out", client.issue_token(ANNA)).status_code == 204

    assert shared_db.get_sessions(client.anonymous_id) == [session]


def test_sign_out_changes_nothing_when_repeated(client, shared_db, signed_out_token):
    snapshot = snapshot_tables(shared_db)

    assert client.post_route("sign-out", signed_out_token).status_code == 204

    assert snapshot_tables(shared_db) == snapshot


@pytest.mark.parametrize("route", SESSION_ROUTES)
def test_signed_out_token_cannot_claim_session_of_next_guest(client, shared_db, signed_out_token, route):
    assert client.track_view().status_code == 204
    snapshot = snapshot_tables(shared_db)

    response = client.post_route(route, signed_out_token, **build_view_body())

    assert response.json()["code"] == "session-user-mismatch"
    assert "signed out at" in get_refusal_reason(client.tracker, response)
    assert snapshot_tables(shared_db) == snapshot


def test_sign_in_event_before_sign_out_cannot_claim_session_of_next_guest(client, shared_db, signed_out_token):
    assert client.post_route("start").status_code == 204
    event = build_sign_in_event(client.anonymous_id, ANNA, get_past_time(seconds=30))

    assert apply_sign_ins(shared_db, event) == ["skipped-stale"]


@pytest.mark.parametrize("route", ALL_ROUTES)
def test_signed_out_token_cannot_use_session_of_later_sign_in(client, shared_db, signed_out_token, route):
    assert client.link_session(client.issue_token(ANNA)) == "linked"
    snapshot = snapshot_tables(shared_db)

    response = client.post_route(route, signed_out_token, **build_view_body())

    assert response.json()["code"] == "session-user-mismatch"
    assert snapshot_tables(shared_db) == snapshot


def test_second_sign_out_rejects_token_of_second_sign_in(client, signed_out_token):
    token = client.issue_token(ANNA)
    assert client.link_session(token) == "linked"

    assert client.post_route("sign-out", token).status_code == 204

    assert client.post_route("start", token).status_code == 409


def test_signed_out_token_remains_valid_on_other_device(client, signed_out_token):
    assert TrackerClient(client.tracker, client.issuer).link_session(signed_out_token) == "linked"


@pytest.mark.parametrize("route", ["heartbeat", "link"])
@pytest.mark.parametrize(("issued_after_seconds", "is_accepted"), [(-1, False), (0, False), (1, True), (None, False)])
def test_token_without_auth_time_is_dated_by_iat_after_sign_out(
    client, shared_db, route, issued_after_seconds, is_accepted
):
    signed_out_at = get_past_time(hours=2).replace(microsecond=0)
    shared_db.insert_row("sign_outs", user_id=ANNA, anonymous_id=client.anonymous_id, signed_out_at=signed_out_at)
    shared_db.insert_session(client.anonymous_id, ANNA)
    issued_at = None if issued_after_seconds is None else int(signed_out_at.timestamp()) + issued_after_seconds

    response = client.post_route(route, client.issue_token(ANNA, auth_time=None, iat=issued_at))

    assert response.ok is is_accepted


@pytest.mark.parametrize("route", ALL_ROUTES)
@pytest.mark.parametrize("has_auth_time", [True, False], ids=["auth_time", "iat"])
def test_each_route_rejects_token_dated_before_erasure(client, shared_db, erased_user_id, route, has_auth_time):
    claims = {} if has_auth_time else {"auth_time": None, "iat": int(time.time()) - 60}
    token = client.issue_token(erased_user_id, seconds_ago=60, **claims)
    snapshot = snapshot_tables(shared_db)

    response = client.post_route(route, token, **build_view_body())

    assert response.status_code == 401
    assert "was erased at" in get_refusal_reason(client.tracker, response)
    assert erased_user_id not in client.tracker.log_path.read_text()
    assert snapshot_tables(shared_db) == snapshot


def test_heartbeat_rejects_token_dated_before_erasure_when_session_exists(client, shared_db, erased_user_id):
    session = shared_db.insert_session(client.anonymous_id, erased_user_id)

    response = client.post_route("heartbeat", client.issue_token(erased_user_id, seconds_ago=3600))

    assert response.status_code == 401
    assert shared_db.get_sessions(client.anonymous_id) == [session]


def test_link_accepts_sign_in_after_erasure(client, erased_user_id):
    assert client.link_session(client.issue_token(erased_user_id)) == "linked"
