"""Which tokens the tracker accepts, and what it logs about the others."""

import time
from datetime import UTC, datetime

import pytest

from scripts.stack.identity import generate_uuid
from tests.support.constants import ANNA, BORIS
from tests.support.tracker_client import ALL_ROUTES, TrackerClient, build_view_body, get_refusal_reason, snapshot_tables


@pytest.fixture
def client(shared_tracker_client):
    return shared_tracker_client


@pytest.mark.parametrize("route", ALL_ROUTES)
def test_each_route_rejects_invalid_token(client, shared_db, route):
    invalid_tokens = {
        "malformed": "malformed",
        "expired": client.issue_token(ANNA, exp=time.time() - 60),
        "subject is not a GUID": client.issue_token("anna"),
        "other audience": client.issue_token(ANNA, aud="other"),
        "ID token": client.issue_token(ANNA, typ="ID"),
        "service token": client.issue_token(ANNA, idtyp="app"),
    }
    snapshot = snapshot_tables(shared_db)

    for description, token in invalid_tokens.items():
        response = client.post_route(route, token, **build_view_body())
        assert response.json()["code"] == "unauthenticated", description
        assert response.headers["WWW-Authenticate"] == 'Bearer error="invalid_token"', description

    assert snapshot_tables(shared_db) == snapshot


@pytest.mark.parametrize("route", ["link", "sign-out"])
def test_route_requires_token(client, shared_db, route):
    response = client.post_route(route)

    assert response.json()["code"] == "unauthenticated"
    assert response.headers["WWW-Authenticate"] == "Bearer"
    assert shared_db.count_rows("sessions") == 0


@pytest.mark.parametrize(
    ("claim_name", "claims"),
    [
        ("typ", {"typ": "ID"}),
        ("token_use", {"token_use": "id"}),
        ("at_hash", {"at_hash": "x"}),
        ("c_hash", {"c_hash": "x"}),
        ("nonce", {"nonce": "x", "scope": None}),
        ("idtyp", {"idtyp": "app"}),
        ("clientHost", {"clientHost": "x"}),
        ("sub", {"client_id": ANNA}),
        ("sub", {"azp": ANNA}),
        ("oid", {"oid": ANNA, "auth_time": None}),
        ("preferred_username", {"preferred_username": "service-account-favorites", "auth_time": None}),
    ],
    ids=str,
)
def test_tracker_rejects_token_of_other_kind_and_logs_claim(client, claim_name, claims):
    response = client.post_route("link", client.issue_token(ANNA, **claims))

    assert response.status_code == 401
    assert f"the claim {claim_name} shows" in get_refusal_reason(client.tracker, response)


@pytest.mark.parametrize(
    "claims",
    [
        {"typ": "Bearer"},
        {"token_use": "access"},
        {"nonce": "x"},
        {"nonce": "x", "scope": None, "scp": "track"},
        {"idtyp": "user"},
        {"oid": ANNA},
        {"oid": ANNA, "auth_time": None, "scp": "track"},
        {"preferred_username": "service-account-anna"},
        {"auth_time": None, "scope": None, "client_id": None},
        {"auth_time": "never"},
        {"auth_time": [1]},
        {"auth_time": 1e300},
    ],
    ids=str,
)
def test_tracker_accepts_access_token_of_user(client, claims):
    assert client.link_session(client.issue_token(ANNA, **claims)) == "linked"


def test_refusal_log_has_both_sign_in_times_when_token_is_stale(client):
    anna_time = datetime(2020, 1, 1, tzinfo=UTC)
    boris_time = datetime(2020, 1, 2, tzinfo=UTC)
    assert client.link_session(client.issue_token(BORIS, auth_time=boris_time.timestamp())) == "linked"

    response = client.post_route("link", client.issue_token(ANNA, auth_time=anna_time.timestamp()))

    reason = get_refusal_reason(client.tracker, response)
    assert str(anna_time) in reason
    assert str(boris_time) in reason
    assert "2020-01" not in response.text


def test_tracker_reads_user_id_from_configured_claim(shared_harness, shared_db):
    tracker = shared_harness.start_process_and_wait("tracker", UA_USER_JWT_ID_CLAIM="oid")
    client = TrackerClient(tracker, shared_harness.issuer)

    response_without_claim = client.post_route("link", client.issue_token(BORIS))
    assert client.link_session(client.issue_token(generate_uuid(), oid=ANNA.upper())) == "linked"

    assert response_without_claim.status_code == 401
    assert "oid (UA_USER_JWT_ID_CLAIM)" in get_refusal_reason(tracker, response_without_claim)
    assert [session.user_id for session in shared_db.get_sessions(client.anonymous_id)] == [ANNA]
