"""Races between the tracker and other writers. A database lock makes each interleaving deterministic."""

import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from closer.jobs import end_idle_sessions
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid
from scripts.topics import ALL_TOPICS
from tests.support.batches import apply_sign_ins
from tests.support.constants import ANNA, BORIS, SESSION_LINKED_TOPIC
from tests.support.database import get_past_time, lock_session
from tests.support.harness import wait_for_log_entries, wait_for_outcomes
from tests.support.tracker_client import TrackerClient, build_view_body

IDLE_MINUTES = 30
# The tracker's first wait for a lock ends after 50 ms, and its second attempt joins the end of the lock's queue.
MIN_LOCK_WAIT = timedelta(milliseconds=150)
# Inserts into the outbox wait until advisory lock 1 is free. They poll, so that `lock_timeout` does not end the wait.
CREATE_OUTBOX_BARRIER_SQL = """
CREATE FUNCTION wait_for_barrier() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.02); END LOOP;
    RETURN NEW;
END $$;
CREATE TRIGGER barrier BEFORE INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION wait_for_barrier()
"""


@pytest.fixture
def client(shared_tracker_client):
    return shared_tracker_client


@pytest.fixture(scope="module")
def second_tracker(shared_harness):
    return shared_harness.start_process_and_wait("tracker")


@pytest.fixture
def second_client(client, second_tracker):
    """The same device on another worker. One worker runs only one request per device at a time."""
    return TrackerClient(second_tracker, client.issuer, client.anonymous_id)


def wait_until_queued(db, count=1):
    """Wait until `count` connections have been waiting for a lock for at least `MIN_LOCK_WAIT`."""
    lock_waits = (
        "pg_locks JOIN pg_stat_activity USING (pid) WHERE datname = current_database() AND waitstart < now() - %s"
    )
    wait_until(f"{count} connections to queue for a lock", lambda: db.count_rows(lock_waits, MIN_LOCK_WAIT) >= count)


def run_race(db, session, operations, first_name):
    """Queue the `operations` on the row lock of `session`, starting with `first_name`, and then release the lock.

    `operations` maps names to functions. Return their results by name.
    """
    names = [first_name, *operations.keys() - {first_name}]
    futures = {}
    with ThreadPoolExecutor() as executor, db.connect() as lock_connection:
        lock_session(lock_connection, session)
        for name in names:
            futures[name] = executor.submit(operations[name])
            wait_until_queued(db, len(futures))
    return {name: future.result() for name, future in futures.items()}


def insert_idle_session(db, anonymous_id):
    return db.insert_session(anonymous_id, last_activity_at=get_past_time(minutes=IDLE_MINUTES + 15))


def run_closer_job(db):
    """Return the number of idle sessions that the job ended."""
    with db.database.begin_transaction() as connection:
        return end_idle_sessions(connection, IDLE_MINUTES)


@pytest.mark.parametrize("route", ["heartbeat", "track"])
def test_request_creates_new_session_when_blocked_by_closer(client, shared_db, route):
    session = insert_idle_session(shared_db, client.anonymous_id)
    view = shared_db.insert_view(session)
    view_id = view.id if route == "heartbeat" else generate_uuid()

    with ThreadPoolExecutor() as executor, shared_db.database.begin_transaction() as closer_connection:
        assert end_idle_sessions(closer_connection, IDLE_MINUTES) == 1
        future = executor.submit(client.post_route, route, ViewId=view_id, PropertyObjectId=generate_uuid())
        wait_until_queued(shared_db)

    assert future.result().status_code == 204
    ended_session, new_session = shared_db.get_sessions(client.anonymous_id)
    assert ended_session.status == "Inactive"
    assert ended_session.last_activity_at == session.last_activity_at
    assert new_session.status == "Active"
    (ended_view,) = shared_db.execute("SELECT * FROM property_object_views WHERE session_id = %s", session.id)
    assert ended_view.status == "Inactive"
    assert ended_view.last_activity_at == view.last_activity_at


def test_closer_skips_session_with_heartbeat_in_progress(client, shared_db):
    view = shared_db.insert_view(insert_idle_session(shared_db, client.anonymous_id))

    with ThreadPoolExecutor() as executor, shared_db.connect() as lock_connection:
        # The heartbeat locks the session, and then blocks on the view.
        lock_connection.execute("SELECT FROM property_object_views FOR UPDATE")
        future = executor.submit(client.post_route, "heartbeat", ViewId=view.id)
        wait_until_queued(shared_db)
        assert run_closer_job(shared_db) == 0

    assert future.result().status_code == 204
    assert run_closer_job(shared_db) == 0


@pytest.mark.parametrize("route", ["heartbeat", "track"])
@pytest.mark.parametrize("first_name", ["request", "switch"])
def test_user_switch_leaves_no_active_view_when_racing_request(client, shared_db, first_name, route):
    session = shared_db.insert_session(client.anonymous_id, ANNA)
    token = client.issue_token(ANNA, seconds_ago=3600)
    operations = {
        "request": lambda: client.post_route(route, token, **build_view_body()),
        "switch": lambda: apply_sign_ins(shared_db, build_sign_in_event(client.anonymous_id, BORIS)),
    }

    results = run_race(shared_db, session, operations, first_name)

    assert results["switch"] == ["user-switched"]
    if first_name == "request":
        assert results["request"].status_code == 204
    else:
        assert results["request"].json()["code"] == "session-user-mismatch"
    ended_session, _ = shared_db.get_sessions(client.anonymous_id)
    assert ended_session.last_activity_at <= ended_session.ended_at
    assert ended_session.duration == ended_session.last_activity_at - ended_session.created_at
    is_view_inserted = first_name == "request" and route == "track"
    view_statuses = [view.status for view in shared_db.execute("SELECT status FROM property_object_views")]
    assert view_statuses == (["Inactive"] if is_view_inserted else [])


@pytest.mark.parametrize("route", ["heartbeat", "track"])
@pytest.mark.parametrize("first_name", ["request", "sign-out"])
def test_sign_out_leaves_nothing_active_when_racing_request(client, second_client, shared_db, first_name, route):
    session = shared_db.insert_session(client.anonymous_id, ANNA)
    token = client.issue_token(ANNA, seconds_ago=3600)
    operations = {
        "request": lambda: client.post_route(route, token, **build_view_body()),
        "sign-out": lambda: second_client.post_route("sign-out", token),
    }

    results = run_race(shared_db, session, operations, first_name)

    assert results["sign-out"].status_code == 204
    assert results["request"].status_code == (204 if first_name == "request" else 409)
    assert shared_db.count_rows("sessions WHERE status = 'Active'") == 0
    assert shared_db.count_rows("property_object_views WHERE status = 'Active'") == 0


@pytest.mark.parametrize("user_id", [None, ANNA], ids=["guest", "signed in"])
def test_concurrent_start_requests_create_one_session(client, second_client, shared_db, user_id):
    clients = [client, second_client] * 5
    token = client.issue_token(user_id) if user_id else None

    with ThreadPoolExecutor(len(clients)) as executor, shared_db.connect() as lock_connection:
        # One request finds no session, and its INSERT blocks. The other worker's request blocks on the device's lock.
        lock_connection.execute("LOCK sessions IN SHARE MODE")
        futures = [executor.submit(each_client.post_route, "start", token) for each_client in clients]
        wait_until_queued(shared_db, 2)

    assert [future.result().status_code for future in futures] == [204] * len(clients)
    assert [session.user_id for session in shared_db.get_sessions(client.anonymous_id)] == [user_id]


def test_start_uses_session_that_other_component_inserts_concurrently(client, shared_db):
    with ThreadPoolExecutor() as executor, shared_db.connect() as other_connection:
        other_connection.execute("INSERT INTO sessions (anonymous_id) VALUES (%s)", [client.anonymous_id])
        future = executor.submit(client.post_route, "start", client.issue_token(ANNA))
        wait_until_queued(shared_db)

    assert future.result().status_code == 204
    assert [session.user_id for session in shared_db.get_sessions(client.anonymous_id)] == [ANNA]


@pytest.mark.parametrize("first_name", ["tracker", "consumer"])
def test_link_and_consumer_write_one_event_when_racing_on_same_sign_in(
    harness, tracker_client, db, kafka_client, first_name
):
    kafka_client.create_topics(*ALL_TOPICS)
    consumer = harness.start_process_and_wait("consumer")
    # Both writers must be warm, or the tracker's request times out while it waits for the other.
    warm_up_event = build_sign_in_event(None, ANNA)
    kafka_client.produce_messages(warm_up_event)
    wait_for_outcomes(consumer, warm_up_event)
    TrackerClient(tracker_client.tracker, harness.issuer).link_session(tracker_client.issue_token(BORIS))
    db.insert_session(tracker_client.anonymous_id)
    db.execute(CREATE_OUTBOX_BARRIER_SQL)
    event = build_sign_in_event(tracker_client.anonymous_id, ANNA)
    token = tracker_client.issue_token(ANNA)

    def wait_until_first_writer_reaches_barrier():
        sleeping_backends = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
        wait_until("a writer to reach the barrier", lambda: db.count_rows(sleeping_backends))

    with ThreadPoolExecutor() as executor, db.connect() as lock_connection:
        # The first writer locks the session, and then blocks on inserting its event.
        lock_connection.execute("SELECT pg_advisory_xact_lock(1)")
        if first_name == "tracker":
            consumer.send_signal(signal.SIGSTOP)
            kafka_client.produce_messages(event)
            future = executor.submit(tracker_client.link_session, token)
            wait_until_first_writer_reaches_barrier()
            consumer.send_signal(signal.SIGCONT)
            wait_for_log_entries(consumer, "consumed", MessageId=event["MessageId"])  # It skips the locked session.
        else:
            kafka_client.produce_messages(event)
            wait_until_first_writer_reaches_barrier()
            future = executor.submit(tracker_client.link_session, token)
            wait_until_queued(db)

    outcomes = {"tracker": future.result(), "consumer": wait_for_outcomes(consumer, event)[0]}
    assert outcomes.pop(first_name) == "linked"
    assert list(outcomes.values()) == ["skipped-already-linked"]
    assert db.count_rows("outbox WHERE topic = %s", SESSION_LINKED_TOPIC) == 1
