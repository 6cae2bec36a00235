"""Commits that wait for a synchronous standby that is down. Their backends do not notice a closed socket."""

from concurrent.futures import ThreadPoolExecutor

from consumer.settings import SIGN_IN_TOPIC
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event
from tests.support.constants import ANNA
from tests.support.harness import wait_for_log_entries
from tests.support.tracker_client import TrackerClient

# The documented connection counts.
TRACKER_CONNECTION_COUNT = 8
CONSUMER_CONNECTION_COUNT = 3

REQUEST_ROUND_COUNT = 4
CANCELLATION_TIMEOUT_SECONDS = 10


def list_backend_pids(db, process_name, condition="true"):
    statement = f"SELECT pid FROM pg_stat_activity WHERE starts_with(application_name, %s) AND {condition}"
    return [row.pid for row in db.execute(statement, f"user-activity-{process_name}")]


def test_tracker_and_consumer_leave_no_backends_behind_while_commits_hang(
    harness_with_dedicated_postgres, postgres_server, kafka_client, issuer
):
    harness = harness_with_dedicated_postgres
    db = harness.db
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=1)
    consumer = harness.start_process("consumer")
    tracker = harness.start_process_and_wait("tracker")
    consumer.wait_until_ready()
    anonymous_id = db.insert_session().anonymous_id

    def start_session(_):
        return TrackerClient(tracker, issuer).post_route("start").status_code

    postgres_server.set_parameter("synchronous_standby_names", "missing")
    (hanging_pid,) = wait_until("a commit to hang", lambda: list_backend_pids(db, "consumer", "wait_event = 'SyncRep'"))
    kafka_client.produce_messages(build_sign_in_event(anonymous_id, ANNA))

    with ThreadPoolExecutor(TRACKER_CONNECTION_COUNT) as executor:
        for _ in range(REQUEST_ROUND_COUNT):
            assert set(executor.map(start_session, range(TRACKER_CONNECTION_COUNT))) == {503}
            # Each connection can have one more backend, which is being cancelled.
            assert len(list_backend_pids(db, "tracker")) <= 2 * TRACKER_CONNECTION_COUNT
    wait_until(
        "the tracker's commits to be cancelled",
        lambda: not list_backend_pids(db, "tracker", "wait_event = 'SyncRep'"),
        CANCELLATION_TIMEOUT_SECONDS,
    )

    wait_for_log_entries(consumer, "retrying")
    wait_until(
        "the consumer's commit to be cancelled",
        lambda: hanging_pid not in list_backend_pids(db, "consumer"),
        CANCELLATION_TIMEOUT_SECONDS,
    )
    assert len(list_backend_pids(db, "consumer")) <= CONSUMER_CONNECTION_COUNT
    assert sum(kafka_client.get_committed_offsets().values()) == 0

    postgres_server.set_parameter("synchronous_standby_names", "")
    kafka_client.wait_until_committed(1)
    assert [session.user_id for session in db.get_sessions(anonymous_id)] == [ANNA]
    assert start_session(None) == 204
