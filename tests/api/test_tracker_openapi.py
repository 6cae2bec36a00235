"""The tracker's OpenAPI document describes the responses that generated requests cannot cause."""

from tests.support.constants import ANNA, BORIS
from tests.support.openapi import assert_response_matches_schema
from tests.support.tracker_client import TrackerClient

UNTESTED_STATUS = "408"  # It takes 10 s.


def test_link_route_responses_match_openapi_document(harness, db, issuer):
    tracker = harness.start_process_and_wait("tracker", UA_SESSIONS_PER_MINUTE="1")
    client = TrackerClient(tracker, issuer)
    anna_token = client.issue_token(ANNA, seconds_ago=60)
    responses = [
        client.post_route("link", anna_token),
        client.post_route("link", anna_token),
        client.post_route("link", client.issue_token(BORIS)),
        client.post_route("link", anna_token),
        client.post_route("link"),
        client.post_route("link", anna_token, {"X-Anonymous-Id": "x"}),
        client.post_route("link", anna_token, data=b" " * 2000),
        client.post_route("link?" + "x" * 5000),
        client.post_route("link", "x" * 20_000),
        TrackerClient(tracker, issuer).post_route("link", anna_token),
    ]
    db.execute("ALTER TABLE sessions RENAME TO renamed_sessions")  # The next request fails with 503.
    responses.append(client.post_route("link", anna_token))

    document = tracker.send_request("GET", "/openapi.json").json()
    operation = document["paths"]["/api/user-activity/sessions/link"]["post"]
    assert {str(response.status_code) for response in responses} == operation["responses"].keys() - {UNTESTED_STATUS}
    for response in responses:
        assert_response_matches_schema(document, operation, response)
