"""The link endpoint while its database, its token issuer or its clients misbehave."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from scripts.stack.child import wait_until
from scripts.stack.identity import generate_uuid
from tests.support.constants import ANNA
from tests.support.harness import wait_for_log_entries
from tests.support.proxy import FaultInjectionProxy, ProxyMode

CONCURRENT_REQUEST_COUNT = 12
CONTRACT_DEADLINE_SECONDS = 3  # The API contract promises callers a 503 within this time.
MAX_ROUND_COUNT = 3
FAULT_MODES = [ProxyMode.DISCONNECT, ProxyMode.BLACKHOLE]


def get_link_concurrently(harness, api, anonymous_id):
    token = harness.issuer.issue_token()
    with ThreadPoolExecutor(CONCURRENT_REQUEST_COUNT) as executor:
        futures = [executor.submit(harness.get_link, api, anonymous_id, token) for _ in range(CONCURRENT_REQUEST_COUNT)]
    return [future.result() for future in futures]


def assert_lookups_succeed(harness, api, anonymous_id):
    for response in get_link_concurrently(harness, api, anonymous_id):
        assert response.status_code == 200
        assert response.json()["UserId"] == ANNA


def assert_lookups_unavailable(harness, api, anonymous_id):
    # The server's timeout is only 0.3 s shorter than the deadline, and parallel tests can delay one round by more.
    for _ in range(MAX_ROUND_COUNT):
        responses = get_link_concurrently(harness, api, anonymous_id)
        for response in responses:
            assert response.status_code == 503
            assert response.json()["code"] == "unavailable"
            assert response.headers["Retry-After"] == "1"
        max_elapsed_seconds = max(response.elapsed.total_seconds() for response in responses)
        if max_elapsed_seconds < CONTRACT_DEADLINE_SECONDS:
            break
    assert max_elapsed_seconds < CONTRACT_DEADLINE_SECONDS
    assert api.send_request("GET", "/healthz").status_code == 200
    assert api.send_request("GET", "/readyz").status_code == 503


@pytest.fixture
def anonymous_id(db):
    """A device that is linked to ANNA."""
    return db.insert_session(user_id=ANNA).anonymous_id


@pytest.fixture
def issuer_proxy(issuer):
    with closing(FaultInjectionProxy(issuer.url)) as proxy:
        yield proxy


@pytest.mark.parametrize("fault_mode", FAULT_MODES)
def test_lookup_returns_503_when_database_is_unreachable(harness, proxy, anonymous_id, fault_mode):
    api = harness.start_process_and_wait("api", UA_DATABASE_URL=proxy.url)
    assert_lookups_succeed(harness, api, anonymous_id)

    proxy.mode = fault_mode
    assert_lookups_unavailable(harness, api, anonymous_id)

    proxy.mode = ProxyMode.FORWARD
    assert_lookups_succeed(harness, api, anonymous_id)


def test_lookup_recovers_after_database_restart(harness_with_dedicated_postgres, postgres_server):
    harness = harness_with_dedicated_postgres
    anonymous_id = harness.db.insert_session(user_id=ANNA).anonymous_id
    api = harness.start_process_and_wait("api")
    assert_lookups_succeed(harness, api, anonymous_id)

    # No request arrives during this restart, so the next lookups start on connections that the server has closed.
    postgres_server.stop()
    postgres_server.start().wait_until_ready()
    assert_lookups_succeed(harness, api, anonymous_id)

    postgres_server.stop(signal.SIGQUIT)
    assert_lookups_unavailable(harness, api, anonymous_id)

    postgres_server.start().wait_until_ready()
    assert_lookups_succeed(harness, api, anonymous_id)


def test_lookup_returns_503_when_table_is_locked(harness, db, anonymous_id):
    api = harness.start_process_and_wait("api")
    blocked_backends = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"

    with db.connect() as lock_connection:
        lock_connection.execute("LOCK sessions")
        assert_lookups_unavailable(harness, api, anonymous_id)
        wait_until("PostgreSQL to cancel the abandoned queries", lambda: db.count_rows(blocked_backends) == 0)

    assert_lookups_succeed(harness, api, anonymous_id)


@pytest.mark.parametrize("fault_mode", FAULT_MODES)
def test_api_is_unready_until_issuer_is_reachable(harness, issuer_proxy, anonymous_id, fault_mode):
    issuer_proxy.mode = fault_mode
    api = harness.start_process("api", UA_JWT_JWKS_URL=f"{issuer_proxy.url}/jwks", UA_WORKERS="1")
    wait_for_log_entries(api, "started")
    api.send_request("GET", "/healthz")  # Returns once the worker has booted.
    assert_lookups_unavailable(harness, api, anonymous_id)

    issuer_proxy.mode = ProxyMode.FORWARD
    api.wait_until_ready()
    assert_lookups_succeed(harness, api, anonymous_id)


@pytest.mark.parametrize("fault_mode", FAULT_MODES)
def test_api_keeps_cached_keys_when_issuer_is_unreachable(harness, issuer, issuer_proxy, anonymous_id, fault_mode):
    api = harness.start_process_and_wait("api", UA_JWT_JWKS_URL=f"{issuer_proxy.url}/jwks", UA_WORKERS="1")
    issuer_proxy.mode = fault_mode
    uncached_token_of_cached_key = issuer.issue_token(jti=generate_uuid())
    issuer.rotate_key()
    token_of_unknown_key = issuer.issue_token()

    def has_refresh_failed():
        assert harness.get_link(api, anonymous_id, token_of_unknown_key).status_code == 401
        return api.get_log_entries("signing-keys-unavailable")

    wait_until("a JWKS refresh to fail", has_refresh_failed)

    assert harness.get_link(api, anonymous_id, uncached_token_of_cached_key).status_code == 200
    assert api.is_ready()


def test_api_accepts_new_key_and_rejects_withdrawn_key_after_rotation(harness, issuer, anonymous_id):
    jwks_view = issuer.app.view_functions["jwks"]
    fetch_count = 0

    def count_and_serve_jwks():
        nonlocal fetch_count
        fetch_count += 1
        return jwks_view()

    issuer.app.view_functions["jwks"] = count_and_serve_jwks
    api = harness.start_process_and_wait("api", UA_WORKERS="1")
    old_token = issuer.issue_token()
    assert harness.get_link(api, anonymous_id, old_token).status_code == 200

    issuer.keys.clear()
    issuer.rotate_key()
    wait_until("the API to accept the new key", lambda: harness.get_link(api, anonymous_id).status_code == 200)

    assert harness.get_link(api, anonymous_id, old_token).status_code == 401
    assert fetch_count == 2  # One at start-up and one refresh, although many requests named an unknown key.


def test_api_serves_lookups_and_shuts_down_with_stalled_clients(harness, anonymous_id):
    incomplete_requests = [
        b"",
        b"GET /healthz HTTP/1.1\r\nHost: local",
        b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n1",
    ]
    connections_per_request = 100
    api = harness.start_process_and_wait("api")

    with ExitStack() as exit_stack:
        for incomplete_request in incomplete_requests * connections_per_request:
            client_socket = exit_stack.enter_context(socket.create_connection(("127.0.0.1", api.port)))
            client_socket.sendall(incomplete_request)

        assert_lookups_succeed(harness, api, anonymous_id)
        assert api.stop() == 0
