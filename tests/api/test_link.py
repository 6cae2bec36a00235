"""The link endpoint beyond its acceptance criteria: id formats, `userId`, concurrency and the OpenAPI document."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from scripts.stack.identity import generate_uuid
from tests.support.constants import ANNA, BORIS, LINK_PATH_TEMPLATE, TRACE_ID, TRACEPARENT
from tests.support.database import get_past_time
from tests.support.openapi import assert_response_matches_schema

ANONYMOUS_ID = "d0d0d0d0-4f6b-4d8a-be54-8a0c3f9b1d04"
LOOKUP_COUNTER = "user_activity_session_link_lookup_total"


@pytest.mark.parametrize(
    "formatted_id",
    [ANONYMOUS_ID.upper(), ANONYMOUS_ID.replace("-", ""), f"{{{ANONYMOUS_ID}}}", f"({ANONYMOUS_ID.upper()})"],
    ids=["uppercase", "no hyphens", "braces", "parentheses"],
)
def test_link_normalizes_guid_format(shared_harness, shared_db, shared_api, formatted_id):
    shared_db.insert_session(ANONYMOUS_ID, ANNA)

    link = shared_harness.get_link(shared_api, formatted_id).json()

    assert link["AnonymousId"] == ANONYMOUS_ID
    assert link["UserId"] == ANNA


@pytest.mark.parametrize(
    ("previous_user_id", "owner_id", "query_parameters", "is_owner", "is_shared"),
    [
        pytest.param(None, ANNA, {"userId": ANNA}, True, False, id="only user"),
        pytest.param(None, ANNA, {"UserId": ANNA.upper()}, True, False, id="case-insensitive"),
        pytest.param(None, ANNA, {"userId": BORIS}, False, True, id="another user's device"),
        pytest.param(BORIS, ANNA, {"userId": BORIS}, False, True, id="previous user of shared device"),
        pytest.param(BORIS, ANNA, {"userId": ANNA}, True, True, id="owner of shared device"),
        pytest.param(None, None, {"userId": ANNA}, False, False, id="unknown device"),
    ],
)
def test_link_reports_ownership_for_user_id_parameter(
    shared_harness, shared_db, shared_api, previous_user_id, owner_id, query_parameters, is_owner, is_shared
):
    if previous_user_id:
        shared_db.insert_session(ANONYMOUS_ID, previous_user_id, ended=True)
    if owner_id:
        shared_db.insert_session(ANONYMOUS_ID, owner_id)

    link = shared_harness.get_link(shared_api, ANONYMOUS_ID, **query_parameters).json()

    assert link["IsOwner"] is is_owner
    assert link["IsShared"] is is_shared


@pytest.mark.parametrize(
    ("lag_seconds_by_partition", "is_current"),
    [
        pytest.param([], True, id="no rows"),
        pytest.param([0, 2], True, id="every partition is recent"),
        pytest.param([0, 6], False, id="one partition lags"),
        pytest.param([0, None], False, id="one partition has never caught up"),
    ],
)
def test_link_is_current_unless_partition_lags(
    shared_harness, shared_db, shared_api, lag_seconds_by_partition, is_current
):
    shared_db.execute("DELETE FROM consumer_offsets")
    for partition, lag_seconds in enumerate(lag_seconds_by_partition):
        applied_through = None if lag_seconds is None else get_past_time(seconds=lag_seconds)
        shared_db.insert_row("consumer_offsets", partition=partition, applied_through=applied_through)

    assert shared_harness.get_link(shared_api, ANONYMOUS_ID, userId=ANNA).json()["IsCurrent"] is is_current


def test_link_has_only_required_fields_without_user_id_parameter(shared_harness, shared_db, shared_api):
    link = shared_harness.get_link(shared_api, ANONYMOUS_ID).json()

    assert link.keys() == {"AnonymousId", "IsLinked", "UserId", "LinkedAt", "DistinctUserCount"}


@pytest.mark.parametrize("user_id", ["", "anna", [ANNA, BORIS]], ids=["empty", "not a GUID", "repeated"])
def test_link_rejects_invalid_user_id_parameter(shared_harness, shared_db, shared_api, user_id):
    shared_db.insert_session(ANONYMOUS_ID, ANNA)

    problem = shared_harness.get_link(shared_api, ANONYMOUS_ID, userId=user_id).json()

    assert problem["code"] == "VALIDATION_FAILED"
    assert problem["title"] == "Некорректный идентификатор пользователя"


def test_link_prefers_greater_session_id_when_link_times_are_equal(shared_harness, shared_db, shared_api):
    linked_at = datetime(2027, 1, 4, tzinfo=UTC)
    for user_id, first_digit in [(ANNA, "1"), (BORIS, "f"), (ANNA, "2")]:
        session_id = first_digit + generate_uuid()[1:]
        shared_db.insert_session(ANONYMOUS_ID, user_id, id=session_id, linked_at=linked_at, ended=True)

    assert shared_harness.get_link(shared_api, ANONYMOUS_ID).json()["UserId"] == BORIS


def test_problem_contains_trace_id_of_request(shared_harness, shared_api):
    response = shared_harness.get_link(shared_api, "x", headers={"traceparent": TRACEPARENT})

    assert response.json()["traceId"] == TRACE_ID


def test_link_ignores_malformed_traceparent(shared_harness, shared_api):
    response = shared_harness.get_link(shared_api, ANONYMOUS_ID, headers={"traceparent": "malformed"})

    assert response.status_code == 200


def test_api_returns_problem_for_unknown_route(shared_api):
    assert shared_api.send_request("GET", "/unknown").json()["status"] == 404


def test_api_returns_problem_for_unsupported_method(shared_api):
    response = shared_api.send_request("POST", LINK_PATH_TEMPLATE.format(ANONYMOUS_ID))

    assert response.json()["status"] == 405
    assert "GET" in response.headers["Allow"]


def test_link_time_is_utc_with_any_database_time_zone_and_date_style(harness, db):
    db.insert_session(ANONYMOUS_ID, ANNA, linked_at=datetime(2027, 1, 4, 7, 0, 0, 5, UTC))
    db.execute(f"ALTER DATABASE {db.name} SET TimeZone = 'Asia/Tokyo'")
    db.execute(f"ALTER DATABASE {db.name} SET DateStyle = 'German'")
    api = harness.start_process_and_wait("api")

    assert harness.get_link(api, ANONYMOUS_ID).json()["LinkedAt"] == "2027-01-04T07:00:00.000005Z"


def test_concurrent_lookups_return_current_links_and_metrics_sum_over_workers(harness, db):
    device_count = 60
    api = harness.start_process_and_wait("api", UA_WORKERS="2")
    token = harness.issuer.issue_token()

    def assert_new_link_is_visible(anonymous_id):
        assert harness.get_link(api, anonymous_id, token).json()["UserId"] is None
        user_id = generate_uuid()
        db.execute("UPDATE sessions SET user_id = %s, linked_at = now() WHERE anonymous_id = %s", user_id, anonymous_id)
        assert harness.get_link(api, anonymous_id, token).json()["UserId"] == user_id

    with ThreadPoolExecutor(max_workers=8) as executor:
        list(executor.map(assert_new_link_is_visible, db.insert_guest_sessions(device_count)))
    harness.get_link(api, "laptop")

    assert api.get_metric(LOOKUP_COUNTER, result="linked") == device_count
    assert api.get_metric(LOOKUP_COUNTER, result="not_linked") == device_count
    assert api.get_metric(LOOKUP_COUNTER, result="validation_failed") == 1
    assert api.get_metric(LOOKUP_COUNTER, result="forbidden") == 0
    assert api.get_metric("user_activity_session_link_lookup_duration_seconds_count") == 2 * device_count + 1


def test_link_responses_match_openapi_document(harness, db, issuer):
    api = harness.start_process_and_wait("api")
    db.insert_session(ANONYMOUS_ID, ANNA)
    responses = [
        harness.get_link(api, ANONYMOUS_ID),
        harness.get_link(api, ANONYMOUS_ID, userId=ANNA),
        harness.get_link(api, generate_uuid()),
        harness.get_link(api, "x"),
        harness.get_link(api, ANONYMOUS_ID, token="invalid"),
        harness.get_link(api, ANONYMOUS_ID, token=issuer.issue_token(scope=None)),
        harness.get_link(api, "x" * 5000),
        harness.get_link(api, ANONYMOUS_ID, token="x" * 20_000),
    ]
    db.execute("ALTER TABLE sessions RENAME TO renamed_sessions")  # The next lookup fails with 503.
    responses.append(harness.get_link(api, ANONYMOUS_ID))

    document = api.send_request("GET", "/openapi.json").json()
    (path_item,) = document["paths"].values()
    operation = path_item["get"]
    assert {str(response.status_code) for response in responses} == operation["responses"].keys()
    for response in responses:
        assert_response_matches_schema(document, operation, response)
