"""Sign-ins, waits and settings that the consumer's tests share."""

from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event
from tests.support.constants import ANNA
from tests.support.harness import get_assigned_partition_counts

# After SIGKILL or SIGSTOP, the group waits this long before it reassigns the partitions.
SESSION_TIMEOUT_SECONDS = 3
SHORT_SESSION_TIMEOUT = {"UA_KAFKA_SESSION_TIMEOUT_MS": str(SESSION_TIMEOUT_SECONDS * 1000)}
# A suspended consumer stays in its group.
LONG_SESSION_TIMEOUT = {"UA_KAFKA_SESSION_TIMEOUT_MS": "30000"}
MAX_CURRENT_LAG_SECONDS = 5

LAG_SECONDS_METRIC = "user_activity_signin_lag_seconds"
OFFSET_RESETS_METRIC = "user_activity_signin_offset_resets_total"
REWINDS_METRIC = "user_activity_signin_rewinds_total"

LINKED_SESSIONS = "sessions WHERE user_id IS NOT NULL"


def build_guest_sign_ins(db, count):
    """Insert `count` guest sessions, and return the events in which ANNA signs in on their devices."""
    return [build_sign_in_event(anonymous_id, ANNA) for anonymous_id in db.insert_guest_sessions(count)]


def get_message_ids(events):
    return [event["MessageId"] for event in events]


def get_logged_message_ids(consumer, log_event):
    return get_message_ids(consumer.get_log_entries(log_event))


def get_stored_offsets(db):
    """Return `consumer_offsets.next_offset` by partition number."""
    return dict(db.execute("SELECT partition, next_offset FROM consumer_offsets"))


def wait_until_linked(db, session_count):
    wait_until(f"{session_count} linked sessions", lambda: db.count_rows(LINKED_SESSIONS) == session_count)


def wait_until_assigned(consumer, partition_count):
    wait_until(
        f"an assignment of {partition_count} partitions",
        lambda: get_assigned_partition_counts(consumer)[-1:] == [partition_count],
    )


def wait_until_lagging(consumer):
    wait_until("the lag to rise", lambda: consumer.get_metric(LAG_SECONDS_METRIC) > MAX_CURRENT_LAG_SECONDS)


def wait_until_caught_up(db):
    """Wait until every stored partition has an `applied_through` that is later than this call."""
    start_time = db.fetch_value("SELECT now()")
    statement = "SELECT bool_and(coalesce(applied_through > %s, false)) FROM consumer_offsets"
    wait_until("every partition to be caught up", lambda: db.fetch_value(statement, start_time))
