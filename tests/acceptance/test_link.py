"""The link endpoint's acceptance criteria (AC1 to AC6), through gunicorn."""

import uuid
from datetime import UTC, datetime

import pytest

from scripts.stack.identity import generate_uuid
from tests.support.constants import ANNA, BORIS, LINK_PATH_TEMPLATE, PROBLEM_CONTENT_TYPE
from tests.support.database import get_past_time

INVALID_ANONYMOUS_IDS = [
    str(uuid.NIL),
    "laptop",
    "",
    "a/b",
    "%00",
    "%ff",
    "%0a",
    f"{ANNA}%0a",
    "1_" + ANNA.replace("-", "")[2:],  # `uuid.UUID` accepts an underscore between digits.
    "'--",
]

# The token is checked before the anonymous id, so both ids get the same response.
with_valid_and_invalid_id = pytest.mark.parametrize(
    "anonymous_id", [generate_uuid(), "laptop"], ids=["valid", "invalid"]
)


def test_ac1_link_returns_owner_of_device_with_one_user(shared_harness, shared_db, shared_api):
    linked_at = datetime(2027, 1, 4, 7, 15, 30, 123456, UTC)
    anonymous_id = shared_db.insert_session(user_id=ANNA, linked_at=linked_at).anonymous_id

    response = shared_harness.get_link(shared_api, anonymous_id)

    assert response.status_code == 200
    assert response.json() == {
        "AnonymousId": anonymous_id,
        "IsLinked": True,
        "UserId": ANNA,
        "LinkedAt": "2027-01-04T07:15:30.123456Z",
        "DistinctUserCount": 1,
    }
    assert shared_api.get_log_entries(
        "session-link resolved", AnonymousId=anonymous_id, IsLinked=True, DistinctUserCount=1, UserId=ANNA
    )


@pytest.mark.parametrize("has_guest_session", [True, False], ids=["guest", "unknown"])
def test_ac2_link_reports_device_without_user_as_not_linked(shared_harness, shared_db, shared_api, has_guest_session):
    anonymous_id = generate_uuid()
    if has_guest_session:
        shared_db.insert_session(anonymous_id)

    response = shared_harness.get_link(shared_api, anonymous_id)

    assert response.status_code == 200
    assert response.json() == {
        "AnonymousId": anonymous_id,
        "IsLinked": False,
        "UserId": None,
        "LinkedAt": None,
        "DistinctUserCount": 0,
    }


def test_ac3_link_returns_latest_linked_user_of_shared_device(shared_harness, shared_db, shared_api):
    anonymous_id = generate_uuid()
    shared_db.insert_session(anonymous_id, ANNA, linked_at=get_past_time(hours=3), ended=True)
    shared_db.insert_session(anonymous_id, BORIS, linked_at=get_past_time(hours=1), ended=True)
    shared_db.insert_session(anonymous_id, ANNA, linked_at=get_past_time(hours=2), ended=True)

    link = shared_harness.get_link(shared_api, anonymous_id).json()

    assert link["UserId"] == BORIS
    assert link["DistinctUserCount"] == 2


def test_ac4_link_ignores_session_status(shared_harness, shared_db, shared_api):
    anonymous_id = generate_uuid()
    shared_db.insert_session(anonymous_id, ANNA, linked_at=get_past_time(hours=2))
    shared_db.insert_session(anonymous_id, BORIS, linked_at=get_past_time(hours=1), ended=True)

    link = shared_harness.get_link(shared_api, anonymous_id).json()

    assert link["UserId"] == BORIS
    assert link["DistinctUserCount"] == 2


@pytest.mark.parametrize("anonymous_id", INVALID_ANONYMOUS_IDS)
def test_ac5_link_returns_400_for_nil_or_malformed_id(shared_harness, shared_api, anonymous_id):
    response = shared_harness.get_link(shared_api, anonymous_id)

    assert response.status_code == 400
    assert response.headers["Content-Type"] == PROBLEM_CONTENT_TYPE
    assert response.json()["code"] == "VALIDATION_FAILED"
    assert response.json()["title"] == "Некорректный идентификатор устройства"


@with_valid_and_invalid_id
def test_ac6_link_returns_403_without_scope(shared_harness, shared_api, anonymous_id):
    token = shared_harness.issuer.issue_token(scope="other")

    response = shared_harness.get_link(shared_api, anonymous_id, token)

    assert response.status_code == 403
    assert response.json()["status"] == 403
    assert response.json()["code"] == "forbidden"
    assert response.json()["title"] == "Недостаточно прав"


@with_valid_and_invalid_id
def test_ac6_link_returns_401_without_token(shared_api, anonymous_id):
    response = shared_api.send_request("GET", LINK_PATH_TEMPLATE.format(anonymous_id))

    assert response.status_code == 401
    assert response.headers["WWW-Authenticate"] == "Bearer"
    assert response.json()["code"] == "unauthenticated"
    assert response.json()["title"] == "Требуется аутентификация сервиса"
