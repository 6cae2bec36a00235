"""Input validation and limits of the tracker, whose port is public."""

import json
from ipaddress import ip_address

import pytest

from scripts.stack.child import reserve_free_port
from scripts.stack.identity import generate_uuid
from scripts.stack.process import create_http_session
from tests.support.constants import ANNA, LINK_PATH_TEMPLATE, PROBLEM_CONTENT_TYPE
from tests.support.proxy import ProxyMode
from tests.support.tracker_client import ALL_ROUTES, SESSION_ROUTES, TrackerClient, build_view_body, get_refusal_reason

MAX_BODY_BYTES = 1024
MAX_USER_AGENT_LENGTH = 512
MAX_VIEWS_PER_SESSION = 1000
SESSIONS_PER_MINUTE = 2


@pytest.fixture
def client(shared_tracker_client):
    return shared_tracker_client


@pytest.fixture(scope="module")
def rate_limited_tracker(shared_harness):
    return shared_harness.start_process_and_wait(
        "tracker", UA_SESSIONS_PER_MINUTE=str(SESSIONS_PER_MINUTE), UA_TRUSTED_PROXY_HOPS="1"
    )


def exhaust_session_limit(tracker, issuer, address):
    """Start as many sessions as `address` may, and return the client of the last one."""
    for _ in range(SESSIONS_PER_MINUTE):
        client = TrackerClient(tracker, issuer)
        assert client.post_route("start", headers={"X-Forwarded-For": address}).status_code == 204
    return client


def assert_validation_problem(response):
    assert response.status_code == 400
    assert response.headers["Content-Type"] == PROBLEM_CONTENT_TYPE
    assert response.json()["code"] == "VALIDATION_FAILED"


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff", b"[" * 1000], ids=["empty", "array", "truncated", "not UTF-8", "deeply nested"]
)
def test_track_rejects_body_that_is_not_json_object(client, shared_db, body):
    assert_validation_problem(client.post_route("track", data=body))
    assert shared_db.count_rows("sessions") == 0


@pytest.mark.parametrize("view_id", [None, 1, "x", "\0"], ids=repr)
def test_track_rejects_invalid_view_id(client, shared_db, view_id):
    body = json.dumps(build_view_body() | {"ViewId": view_id})

    assert_validation_problem(client.post_route("track", data=body))
    assert shared_db.count_rows("sessions") == 0


@pytest.mark.parametrize("anonymous_id", [None, "", "x", "0" * 32], ids=["missing", "empty", "malformed", "nil"])
def test_start_rejects_invalid_anonymous_id(client, shared_db, anonymous_id):
    assert_validation_problem(client.post_route("start", headers={"X-Anonymous-Id": anonymous_id}))
    assert shared_db.count_rows("sessions") == 0


@pytest.mark.parametrize("is_chunked", [False, True], ids=["Content-Length", "chunked"])
def test_tracker_rejects_body_above_size_limit(client, shared_db, is_chunked):
    # requests sends an iterator with chunked transfer encoding. Each chunk is below the limit.
    body = iter([b" " * 600, b" " * 600]) if is_chunked else b" " * (MAX_BODY_BYTES + 1)

    assert client.post_route("heartbeat", data=body).json()["code"] == "payload-too-large"
    assert shared_db.count_rows("sessions") == 0


def test_tracker_accepts_body_at_size_limit(client):
    assert client.post_route("heartbeat", data=b" " * MAX_BODY_BYTES).status_code == 204


@pytest.mark.parametrize(
    ("route", "token", "expected_status_code"),
    [
        pytest.param("start", "x" * 20_000, 431, id="header too large"),
        pytest.param("start?" + "x" * 5000, None, 414, id="URI too long"),
    ],
)
def test_tracker_returns_problem_when_gunicorn_rejects_request(client, route, token, expected_status_code):
    response = client.post_route(route, token)

    assert response.status_code == expected_status_code
    assert response.headers["Content-Type"] == PROBLEM_CONTENT_TYPE
    assert response.json()["status"] == expected_status_code


@pytest.mark.parametrize(
    ("field_name", "encoding"), [("viewId", "utf-8"), ("view_id", "utf-8-sig"), ("VIEWID", "utf-16")]
)
def test_track_accepts_any_field_name_case_encoding_and_content_type(client, shared_db, field_name, encoding):
    view_id = generate_uuid()
    body = json.dumps({field_name: f"{{{view_id.upper()}}}", "propertyObjectId": generate_uuid(), "extra": 1})

    response = client.post_route("track", headers={"Content-Type": "text/plain"}, data=body.encode(encoding))

    assert response.status_code == 204
    assert shared_db.count_rows("property_object_views WHERE id = %s", view_id) == 1


def test_track_rejects_new_view_above_session_limit(client, shared_db):
    session = shared_db.insert_session(client.anonymous_id)
    shared_db.execute(
        "INSERT INTO property_object_views (session_id, property_object_id) SELECT %s, %s FROM generate_series(1, %s)",
        session.id,
        generate_uuid(),
        MAX_VIEWS_PER_SESSION - 1,
    )
    last_view_id = generate_uuid()

    assert client.track_view(view_id=last_view_id).status_code == 204
    assert client.track_view().json()["code"] == "too-many-views"
    assert client.track_view(view_id=last_view_id).status_code == 204  # A retry is not a new view.
    assert shared_db.count_rows("property_object_views") == MAX_VIEWS_PER_SESSION


@pytest.mark.parametrize(
    ("trusted_proxy_hops", "forwarded_for", "expected_address"),
    [
        ("0", "198.51.100.1", ip_address("127.0.0.1")),
        ("1", "198.51.100.1, 203.0.113.9:4711", ip_address("203.0.113.9")),
        ("2", "[2001:db8::1]:80, 203.0.113.9", ip_address("2001:db8::1")),
        ("1", "'; --", None),
    ],
)
def test_tracker_stores_trusted_address_and_truncated_user_agent_and_logs_neither(
    harness, issuer, db, trusted_proxy_hops, forwarded_for, expected_address
):
    tracker = harness.start_process_and_wait("tracker", UA_TRUSTED_PROXY_HOPS=trusted_proxy_hops)
    client = TrackerClient(tracker, issuer)

    response = client.post_route("start", headers={"X-Forwarded-For": forwarded_for, "User-Agent": b"Secret\xff" * 200})

    assert response.status_code == 204
    (session,) = db.get_sessions(client.anonymous_id)
    assert session.device_ip_address == expected_address
    assert len(session.device_user_agent) == MAX_USER_AGENT_LENGTH
    assert tracker.get_log_entries("session-started", AnonymousId=client.anonymous_id)
    log_text = tracker.log_path.read_text()
    for personal_data in ("Secret", "203.0.113", "198.51.100"):
        assert personal_data not in log_text


def test_each_route_rejects_new_session_above_rate_limit(shared_harness, shared_db, rate_limited_tracker):
    exhaust_session_limit(rate_limited_tracker, shared_harness.issuer, "198.51.100.1")
    client = TrackerClient(rate_limited_tracker, shared_harness.issuer)
    token = client.issue_token(ANNA)

    for route in SESSION_ROUTES:
        response = client.post_route(route, token, {"X-Forwarded-For": "198.51.100.1"}, **build_view_body())
        assert response.status_code == 429, route
        assert response.json()["code"] == "too-many-sessions"
        assert 1 <= int(response.headers["Retry-After"]) <= 60 / SESSIONS_PER_MINUTE
        assert "UA_SESSIONS_PER_MINUTE" in get_refusal_reason(rate_limited_tracker, response)

    assert shared_db.get_sessions(client.anonymous_id) == []
    assert "198.51.100" not in rate_limited_tracker.log_path.read_text()


def test_rate_limit_does_not_apply_to_existing_session(shared_harness, rate_limited_tracker):
    client = exhaust_session_limit(rate_limited_tracker, shared_harness.issuer, "198.51.100.2")
    token = client.issue_token(ANNA)

    for route in ALL_ROUTES:
        assert client.post_route(route, token, {"X-Forwarded-For": "198.51.100.2"}, **build_view_body()).ok, route


def test_rate_limit_does_not_apply_to_other_address(shared_harness, rate_limited_tracker):
    exhaust_session_limit(rate_limited_tracker, shared_harness.issuer, "198.51.100.3")
    client = TrackerClient(rate_limited_tracker, shared_harness.issuer)

    assert client.post_route("start", headers={"X-Forwarded-For": "198.51.100.4"}).status_code == 204


def test_public_port_serves_neither_metrics_nor_link_endpoint(harness, issuer):
    metrics_port = reserve_free_port()
    tracker = harness.start_process_and_wait("tracker", UA_METRICS_PORT=str(metrics_port))
    client = TrackerClient(tracker, issuer)
    assert client.post_route("start").status_code == 204
    headers = {
        "Host": f"127.0.0.1:{metrics_port}",
        "Authorization": f"Bearer {issuer.issue_token()}",
        "Origin": "https://a.example",
    }

    for path in ("/metrics", LINK_PATH_TEMPLATE.format(client.anonymous_id)):
        response = tracker.send_request("GET", path, headers=headers)
        assert response.status_code == 404
        assert response.json()["code"] == "not-found"
        assert "Access-Control-Allow-Origin" not in response.headers

    with create_http_session() as http_session:
        metrics_text = http_session.get(f"http://127.0.0.1:{metrics_port}/metrics").text
    assert 'user_activity_tracker_requests_total{result="session-started",route="start"} 1.0' in metrics_text


def test_tracker_returns_503_during_database_outage_and_recovers(harness, issuer, proxy):
    client = TrackerClient(harness.start_process_and_wait("tracker", UA_DATABASE_URL=proxy.url), issuer)

    for mode in (ProxyMode.DISCONNECT, ProxyMode.BLACKHOLE):
        proxy.mode = mode
        response = client.post_route("start")
        assert response.status_code == 503, mode
        assert response.json()["code"] == "unavailable"

        proxy.mode = ProxyMode.FORWARD
        assert client.post_route("start").status_code == 204, mode
