"""Runs client.js in Chromium, on a page with another origin than the tracker's."""

import re
import signal
import uuid
from datetime import UTC, datetime

import pytest
from flask import Flask

from scripts.stack.identity import generate_uuid
from tests.support.chromium import INSECURE_HOST, STORAGE_BLOCKED_HOST, BrowserWindow, Chromium
from tests.support.constants import ANNA, BORIS, REPOSITORY_ROOT
from tests.support.tracker_client import TrackerClient
from tests.support.wsgi import serve_app

pytestmark = pytest.mark.tools

PROPERTY_OBJECT_ID = generate_uuid()
TRACK_VIEW_SCRIPT = f"tracker.trackView({PROPERTY_OBJECT_ID!r}).then((stop) => {{ window.stopHeartbeat = stop; }})"
(SNIPPET,) = re.findall(r"```js\n(.*?)```", (REPOSITORY_ROOT / "docs/sessions.md").read_text(), re.DOTALL)
SNIPPET_IMPORT, _, SNIPPET_BODY = SNIPPET.partition("\n")
# The page replaces the interval timer, so that a test need not wait 30 s for a heartbeat.
PAGE_TEMPLATE = """<script type=module>
%(import)s
const intervals = window.intervals = new Set();
window.setInterval = (callback, delay) => { const timer = {callback, delay}; intervals.add(timer); return timer; };
window.clearInterval = (timer) => intervals.delete(timer);
window.runIntervals = () => Promise.all([...intervals].map(({callback}) => callback()));
window.accessToken = null;
window.createTracker = createTracker;
window.tracker = createTracker({getAccessToken: () => accessToken});
window.isLoaded = true;
</script>"""


@pytest.fixture(scope="module")
def site_url():
    """`/PORT` is a page that imports the module from the tracker on that port."""
    app = Flask(__name__)

    @app.get("/<int:tracker_port>")
    def get_page(tracker_port):
        tracker_url = f"http://127.0.0.1:{tracker_port}"
        return PAGE_TEMPLATE % {"import": SNIPPET_IMPORT.replace("https://tracker.example.com", tracker_url)}

    with serve_app(app) as url:
        yield url


@pytest.fixture(scope="module")
def tracker(shared_harness, site_url):
    origins = [site_url.replace("127.0.0.1", host) for host in ("127.0.0.1", INSECURE_HOST, STORAGE_BLOCKED_HOST)]
    return shared_harness.start_process_and_wait("tracker", UA_CORS_ORIGINS=", ".join(origins))


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with Chromium(tmp_path_factory.mktemp("chromium")) as chromium:
        yield chromium


@pytest.fixture
def open_window(chromium, site_url, tracker, shared_db):
    """Return a function that opens the page in a new window. The windows of one test share their storage."""
    context = chromium.send_command("Target.createBrowserContext")

    def open_window(host="127.0.0.1", tracker=tracker):
        window = BrowserWindow(chromium, context["browserContextId"])
        window.load_page(f"{site_url.replace('127.0.0.1', host)}/{tracker.port}")
        return window

    yield open_window
    chromium.send_command("Target.disposeBrowserContext", **context)


@pytest.fixture
def window(open_window):
    return open_window()


@pytest.fixture
def set_access_token(shared_harness, tracker):
    """Return a function that gives windows the token of a user who signs in now."""

    def set_access_token(user_id, *windows):
        token = TrackerClient(tracker, shared_harness.issuer).issue_token(user_id)
        for window in windows:
            window.run_script(f"accessToken = {token!r}")
        return token

    return set_access_token


def get_anonymous_id(window):
    return window.run_script("tracker.anonymousId")


def get_session_user_ids(db, window):
    return [session.user_id for session in db.get_sessions(get_anonymous_id(window))]


def get_view_activity_time(db):
    return db.fetch_value("SELECT last_activity_at FROM property_object_views")


def assert_methods_fail_and_keep_id(window):
    anonymous_id = get_anonymous_id(window)
    results = window.run_script(
        f"Promise.all([tracker.startSession(), tracker.linkSession(), {TRACK_VIEW_SCRIPT}.then(() => false)])"
    )
    assert results == [False, False, False]
    assert window.run_script("localStorage.anonymousId") == anonymous_id
    assert get_anonymous_id(window) == anonymous_id


def test_documented_snippet_tracks_view_and_signs_out(window, shared_db, set_access_token):
    set_access_token(ANNA, window)

    window.run_script(
        f"(async (getAccessToken, propertyObjectId) => {{{SNIPPET_BODY}}})(() => accessToken, {PROPERTY_OBJECT_ID!r})"
    )

    assert get_session_user_ids(shared_db, window) == [ANNA]
    (view,) = shared_db.execute("SELECT * FROM property_object_views")
    assert view.property_object_id == PROPERTY_OBJECT_ID
    assert view.status == "Inactive"


def test_client_uses_id_in_local_storage(window, shared_db):
    anonymous_id = generate_uuid()
    window.run_script(f"localStorage.anonymousId = {anonymous_id!r}")

    assert window.run_script("createTracker().startSession()") is True

    assert len(shared_db.get_sessions(anonymous_id)) == 1


def test_client_restores_id_when_site_clears_storage(window):
    anonymous_id = get_anonymous_id(window)

    window.run_script("localStorage.clear(); tracker.startSession()")

    assert window.run_script("localStorage.anonymousId") == anonymous_id


def test_client_keeps_id_and_opens_view_later_when_token_is_loading_after_reload(
    window, site_url, tracker, shared_db, set_access_token
):
    token = set_access_token(ANNA, window)
    assert window.run_script("tracker.linkSession()") is True
    anonymous_id = get_anonymous_id(window)

    window.load_page(f"{site_url}/{tracker.port}")
    assert window.run_script("tracker.startSession()") is False
    window.run_script(TRACK_VIEW_SCRIPT)
    assert shared_db.count_rows("property_object_views") == 0
    window.run_script(f"accessToken = {token!r}; runIntervals()")

    assert get_anonymous_id(window) == anonymous_id
    assert shared_db.count_rows("property_object_views") == 1
    assert get_session_user_ids(shared_db, window) == [ANNA]


def test_client_waits_for_promise_of_token(window, shared_db, set_access_token):
    token = set_access_token(ANNA)
    window.run_script(f"accessToken = new Promise((resolve) => setTimeout(resolve, 100, {token!r})); null")

    assert window.run_script("tracker.startSession()") is True

    assert get_session_user_ids(shared_db, window) == [ANNA]


def test_other_window_cannot_claim_guest_session_after_sign_out(window, open_window, shared_db, set_access_token):
    other_window = open_window()
    anonymous_id = get_anonymous_id(window)
    set_access_token(ANNA, window, other_window)
    other_window.run_script(TRACK_VIEW_SCRIPT)

    assert window.run_script("const result = tracker.signOut(); accessToken = null; result") is True
    assert window.run_script("tracker.startSession()") is True
    other_window.run_script("runIntervals()")

    assert get_anonymous_id(other_window) == anonymous_id
    assert get_session_user_ids(shared_db, window) == [ANNA, None]


def test_client_switches_user_only_on_link_session(window, shared_db, set_access_token):
    set_access_token(ANNA, window)
    assert window.run_script("tracker.startSession()") is True
    set_access_token(BORIS, window)

    assert window.run_script("tracker.startSession()") is False
    assert get_session_user_ids(shared_db, window) == [ANNA]

    assert window.run_script("tracker.linkSession()") is True
    assert get_session_user_ids(shared_db, window) == [ANNA, BORIS]


def test_view_sends_heartbeat_every_30_seconds_only_while_visible(window, shared_db):
    window.run_script(TRACK_VIEW_SCRIPT)
    opened_at = get_view_activity_time(shared_db)
    assert window.run_script("[...intervals].map(({delay}) => delay)") == [30_000]

    window.run_script("Object.defineProperty(document, 'hidden', {value: true, configurable: true}); runIntervals()")
    assert get_view_activity_time(shared_db) == opened_at

    window.run_script("delete document.hidden; runIntervals()")
    assert get_view_activity_time(shared_db) > opened_at


@pytest.mark.parametrize("script", ["stopHeartbeat()", "tracker.signOut()"])
def test_heartbeat_stops_after_call(window, script):
    window.run_script(TRACK_VIEW_SCRIPT)

    window.run_script(script)

    assert window.run_script("intervals.size") == 0


def test_client_has_one_id_per_page_load_when_storage_is_blocked(open_window, shared_db):
    window = open_window(STORAGE_BLOCKED_HOST)
    assert window.run_script("try { localStorage } catch (error) { error.name }") == "SecurityError"

    assert window.run_script("tracker.startSession()") is True
    window.run_script(TRACK_VIEW_SCRIPT)

    assert shared_db.fetch_value("SELECT array_agg(anonymous_id::text) FROM sessions") == [get_anonymous_id(window)]
    assert get_anonymous_id(open_window(STORAGE_BLOCKED_HOST)) != get_anonymous_id(window)


def test_client_generates_ids_without_random_uuid(open_window, shared_db):
    window = open_window(INSECURE_HOST)
    assert window.run_script("typeof crypto.randomUUID") == "undefined"

    window.run_script(TRACK_VIEW_SCRIPT)

    assert uuid.UUID(get_anonymous_id(window)).version == 4
    assert shared_db.count_rows("property_object_views") == 1


def test_client_keeps_id_after_409(window, shared_db, set_access_token):
    set_access_token(ANNA, window)
    shared_db.insert_session(get_anonymous_id(window), BORIS, linked_at=datetime.now(UTC))

    assert_methods_fail_and_keep_id(window)


def test_client_keeps_id_after_429_and_network_error(shared_harness, site_url, open_window, set_access_token):
    tracker = shared_harness.start_process_and_wait("tracker", UA_CORS_ORIGINS=site_url, UA_SESSIONS_PER_MINUTE="1")
    window = open_window(tracker=tracker)
    set_access_token(ANNA, window)
    assert TrackerClient(tracker, shared_harness.issuer).post_route("start").status_code == 204

    assert_methods_fail_and_keep_id(window)
    assert len(tracker.get_log_entries("refused", status=429)) == 3

    tracker.send_signal(signal.SIGSTOP)  # The requests time out.
    assert_methods_fail_and_keep_id(window)

    tracker.stop(signal.SIGKILL)  # The connections are refused.
    assert_methods_fail_and_keep_id(window)
    assert window.run_script("tracker.signOut()") is False


def test_client_keeps_id_after_503(window, tracker, shared_db, set_access_token):
    set_access_token(ANNA, window)

    with shared_db.connect() as lock_connection:
        lock_connection.execute("LOCK sessions")
        assert_methods_fail_and_keep_id(window)

    assert tracker.get_log_entries("refused", status=503)


def test_client_sends_nothing_when_get_access_token_fails(window, shared_db):
    window.run_script("accessToken = Promise.reject(new Error()); null")

    assert_methods_fail_and_keep_id(window)

    assert shared_db.count_rows("sessions") == 0


def test_tracker_serves_module_but_allows_no_origin_by_default(open_window, shared_tracker, shared_db):
    assert_methods_fail_and_keep_id(open_window(tracker=shared_tracker))

    assert shared_db.count_rows("sessions") == 0
