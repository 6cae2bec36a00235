"""The consumer retries through PostgreSQL failures, and writes a dead letter only for a failure of one message."""

import signal

import pytest

from consumer.retention import PURGE_BATCH_SIZE
from consumer.settings import DEAD_LETTER_TOPIC, SIGN_IN_TOPIC
from consumer.subscription import MAX_POLL_RECORDS
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid
from tests.support.constants import ANNA, IP_ADDRESS, USER_AGENT
from tests.support.consumer import LINKED_SESSIONS, SHORT_SESSION_TIMEOUT, build_guest_sign_ins, wait_until_assigned
from tests.support.database import get_past_time
from tests.support.harness import get_assigned_partition_counts, wait_for_log_entries, wait_for_outcomes
from tests.support.proxy import ProxyMode


@pytest.fixture(autouse=True)
def sign_in_topic(kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC)


def count_committed_records(kafka_client):
    return sum(kafka_client.get_committed_offsets().values())


def assert_retries_then_links(kafka_client, consumer, event, restore):
    """Produce `event` during a database failure, and end the failure with `restore` after two retries."""
    kafka_client.produce_messages(event)
    retries = wait_for_log_entries(consumer, "retrying", 2)
    assert [entry["seconds"] for entry in retries[:2]] == [1, 2]
    assert consumer.send_request("GET", "/healthz").status_code == 200
    assert consumer.send_request("GET", "/readyz").status_code == 503
    assert count_committed_records(kafka_client) == 0

    restore()

    assert wait_for_outcomes(consumer, event) == ["linked"]
    kafka_client.wait_until_committed(1)
    consumer.wait_until_ready()
    assert consumer.get_metric("user_activity_signin_dlq_total") == 0
    assert consumer.get_metric("user_activity_signin_retries_total") >= 2


def test_consumer_skips_duplicate_after_sigkill_between_database_commit_and_offset_commit(harness, db, kafka_client):
    db.execute("""
        CREATE FUNCTION delay_commit() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM pg_sleep(3); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER delay_commit AFTER INSERT ON outbox INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION delay_commit()
    """)
    sleeping_backends = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
    consumer = harness.start_process_and_wait("consumer", **SHORT_SESSION_TIMEOUT)
    (event,) = build_guest_sign_ins(db, 1)
    kafka_client.produce_messages(event)

    wait_until("the COMMIT to start", lambda: db.count_rows(sleeping_backends))
    consumer.stop(signal.SIGKILL)
    wait_until("the COMMIT to finish", lambda: db.count_rows("idempotency_keys"))
    assert count_committed_records(kafka_client) == 0

    consumer.start()
    assert wait_for_outcomes(consumer, event) == ["skipped-duplicate"]
    assert db.count_rows("outbox") == 1


def test_consumer_retries_while_postgresql_restarts(harness_with_dedicated_postgres, postgres_server, kafka_client):
    harness = harness_with_dedicated_postgres
    consumer = harness.start_process_and_wait("consumer")
    (event,) = build_guest_sign_ins(harness.db, 1)

    postgres_server.stop(signal.SIGQUIT)

    assert_retries_then_links(kafka_client, consumer, event, restore=postgres_server.start)


def test_consumer_retries_while_postgresql_is_read_only(harness, db, kafka_client):
    consumer = harness.start_process_and_wait("consumer")
    (event,) = build_guest_sign_ins(db, 1)
    db.execute(f"ALTER DATABASE {db.name} SET default_transaction_read_only = on")
    db.execute("""
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND application_name <> ''
    """)

    def make_writable():
        # This affects only new connections, so the consumer recovers only if it reconnects.
        db.execute(f"ALTER DATABASE {db.name} RESET ALL")

    assert_retries_then_links(kafka_client, consumer, event, restore=make_writable)
    assert "ReadOnlySqlTransaction (25006)" in consumer.get_log_entries("retrying")[-1]["error"]


def test_consumer_retries_when_postgresql_is_unresponsive(harness, db, kafka_client, proxy):
    consumer = harness.start_process_and_wait("consumer", UA_DATABASE_URL=proxy.url)
    (event,) = build_guest_sign_ins(db, 1)
    proxy.mode = ProxyMode.BLACKHOLE

    def resume_forwarding():
        proxy.mode = ProxyMode.FORWARD

    assert_retries_then_links(kafka_client, consumer, event, restore=resume_forwarding)


@pytest.mark.parametrize(
    "error_name",
    [
        "disk_full",
        "deadlock_detected",
        "insufficient_privilege",
        "undefined_column",
        "program_limit_exceeded",  # SQLSTATE 54000, which PostgreSQL raises before transaction id wraparound.
    ],
)
def test_consumer_retries_when_sqlstate_is_retriable(harness, db, kafka_client, error_name):
    consumer = harness.start_process_and_wait("consumer")
    (event,) = build_guest_sign_ins(db, 1)
    db.inject_write_error("sessions", "true", error_name)

    assert_retries_then_links(kafka_client, consumer, event, restore=db.remove_write_error)


@pytest.mark.parametrize("stop_signal", [None, signal.SIGTERM, signal.SIGKILL], ids=["running", "SIGTERM", "SIGKILL"])
def test_prefetched_batch_is_not_lost_when_previous_batch_fails(harness, db, kafka_client, stop_signal):
    event_count = 4 * MAX_POLL_RECORDS
    events = build_guest_sign_ins(db, event_count)
    # The consumer prefetches only after a full batch. With compression, one fetch response fills three batches.
    kafka_client.produce_messages(*events, config={"compression_type": "gzip", "linger_ms": 100})
    db.execute("CREATE SEQUENCE inserted_keys; GRANT USAGE ON SEQUENCE inserted_keys TO PUBLIC")
    is_after_first_batch = f"nextval('user_activity.inserted_keys') > {MAX_POLL_RECORDS}"
    db.inject_write_error("idempotency_keys", is_after_first_batch, "disk_full")

    consumer = harness.start_process("consumer", **SHORT_SESSION_TIMEOUT)
    retries = wait_for_log_entries(consumer, "retrying", 2)

    # The first batch is stored, the second is failing, and the third is prefetched.
    assert "DiskFull" in retries[0]["error"]
    assert db.count_rows("idempotency_keys") == MAX_POLL_RECORDS
    assert 2 * MAX_POLL_RECORDS < len(consumer.get_log_entries("consumed")) <= 3 * MAX_POLL_RECORDS
    if stop_signal:
        consumer.stop(stop_signal)
    assert count_committed_records(kafka_client) <= MAX_POLL_RECORDS

    db.remove_write_error()
    if stop_signal:
        consumer.start()

    kafka_client.wait_until_committed(event_count)
    assert db.count_rows(LINKED_SESSIONS) == event_count
    assert db.count_rows("outbox") == event_count


def test_consumer_commits_no_offset_while_dead_letter_insert_fails(harness, db, kafka_client):
    consumer = harness.start_process_and_wait("consumer")
    db.inject_write_error("outbox", "true")
    kafka_client.produce_messages(b"poison")
    wait_for_log_entries(consumer, "retrying", 2)
    assert count_committed_records(kafka_client) == 0

    db.remove_write_error()

    kafka_client.wait_until_committed(1)
    assert db.fetch_value("SELECT payload FROM outbox") == b"poison"


def test_consumer_stays_in_group_during_database_outage(harness, db, kafka_client, proxy):
    settings = {"UA_DATABASE_URL": proxy.url, "UA_KAFKA_MAX_POLL_INTERVAL_MS": "3000"}
    events = [build_sign_in_event(anonymous_id, generate_uuid()) for anonymous_id in db.insert_guest_sessions(600)]
    first_consumer = harness.start_process_and_wait("consumer", **settings)

    proxy.mode = ProxyMode.DISCONNECT
    kafka_client.produce_messages(*events[:300])
    wait_for_log_entries(first_consumer, "retrying")
    second_consumer = harness.start_process("consumer", **settings)
    wait_for_log_entries(second_consumer, "assigned")
    kafka_client.produce_messages(*events[300:])
    consumers = (first_consumer, second_consumer)
    wait_until_assigned(first_consumer, 3)
    wait_for_log_entries(second_consumer, "retrying", seconds=4)  # This backoff exceeds the maximum poll interval.
    assignments_before_backoff = [get_assigned_partition_counts(consumer) for consumer in consumers]
    wait_for_log_entries(second_consumer, "retrying", seconds=8)
    proxy.mode = ProxyMode.FORWARD

    kafka_client.wait_until_committed(len(events))
    assert [get_assigned_partition_counts(consumer) for consumer in consumers] == assignments_before_backoff
    assert db.count_rows(LINKED_SESSIONS) == len(events)
    assert db.count_rows("outbox") == len(events)


def test_consumer_dead_letters_only_the_failing_event_of_a_batch(harness, db, kafka_client):
    failing_session = db.insert_session()
    # The error message contains personal data, and differs on every attempt.
    db.execute("CREATE SEQUENCE attempts")
    message_sql = "concat(NEW.device_user_agent, NEW.device_ip_address, nextval('user_activity.attempts'))"
    db.inject_write_error("sessions", f"NEW.id = '{failing_session.id}'", message=message_sql)
    valid_events = build_guest_sign_ins(db, 500)
    failing_event = build_sign_in_event(failing_session.anonymous_id, ANNA)
    kafka_client.produce_messages(*valid_events[:250], failing_event, *valid_events[250:])

    consumer = harness.start_process_and_wait("consumer")
    kafka_client.wait_until_committed(len(valid_events) + 1)

    assert db.count_rows(LINKED_SESSIONS) == len(valid_events)
    assert db.count_rows("idempotency_keys") == len(valid_events)
    assert len(consumer.get_log_entries("linked")) == len(valid_events)
    assert consumer.get_metric("user_activity_sessions_linked_total") == len(valid_events)
    assert wait_for_outcomes(consumer, failing_event) == ["failed"]
    assert consumer.get_metric("user_activity_signin_retries_total") == 2  # Three attempts after the bisection.
    headers = db.fetch_value("SELECT headers FROM outbox WHERE topic = %s", DEAD_LETTER_TOPIC)
    assert headers["x-dlq-error-code"] == "unexpected-error"
    assert "P0001" in headers["x-dlq-reason"]
    for personal_data in (USER_AGENT, IP_ADDRESS):
        assert personal_data not in consumer.log_path.read_text()
        assert personal_data not in str(headers)


def test_consumer_log_omits_row_data_when_constraint_is_violated(harness, db, kafka_client):
    consumer = harness.start_process_and_wait("consumer")
    db.execute("ALTER TABLE sessions ADD CONSTRAINT no_users CHECK (user_id IS NULL)")

    kafka_client.produce_messages(*build_guest_sign_ins(db, 1))

    assert "no_users" in wait_for_log_entries(consumer, "failed")[0]["reason"]
    assert USER_AGENT not in consumer.log_path.read_text()


def test_consumer_purges_only_expired_idempotency_keys(harness, db):
    expired_key_count = PURGE_BATCH_SIZE * 2 + 1
    retained_key_count = 10
    insert_keys_sql = "INSERT INTO idempotency_keys SELECT %s || number, %s FROM generate_series(1, %s) number"
    db.execute(insert_keys_sql, "expired", get_past_time(days=8), expired_key_count)
    db.execute(insert_keys_sql, "retained", get_past_time(days=6), retained_key_count)

    harness.start_process_and_wait("consumer", UA_KEY_RETENTION_DAYS="7")

    wait_until("the purge to finish", lambda: db.count_rows("idempotency_keys WHERE starts_with(key, 'expired')") == 0)
    assert db.count_rows("idempotency_keys") == retained_key_count


def test_watchdog_fails_liveness_then_exits_when_loop_is_stuck(harness, kafka_client, proxy):
    # The watchdog's timeout is shorter than the database response timeout of 15 s, so it expires first.
    consumer = harness.start_process_and_wait("consumer", UA_DATABASE_URL=proxy.url, UA_WATCHDOG_SECONDS="6")
    proxy.mode = ProxyMode.BLACKHOLE

    kafka_client.produce_messages(build_sign_in_event(generate_uuid(), ANNA))

    wait_until("/healthz to fail", lambda: consumer.send_request("GET", "/healthz").status_code == 503)
    assert consumer.process.wait(timeout=30) == 1
    assert consumer.get_log_entries("stuck")
