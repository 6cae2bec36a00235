"""The consumer's purge of expired idempotency keys, skipped sign-ins and sign-outs."""

import pytest

from consumer.retention import PURGE_BATCH_SIZE
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid
from scripts.topics import ALL_TOPICS
from tests.support.constants import ANNA, BORIS
from tests.support.database import get_past_time
from tests.support.harness import wait_for_log_entries, wait_for_outcomes

BLOCKING_LOCK_ID = 1


@pytest.fixture(autouse=True)
def _create_topics(kafka_client):
    kafka_client.create_topics(*ALL_TOPICS)


def insert_expired_keys(db, count):
    db.execute(
        "INSERT INTO idempotency_keys SELECT n::text, now() - interval '31 days' FROM generate_series(1, %s) n", count
    )


def send_sign_in(harness, consumer):
    event = build_sign_in_event(harness.db.insert_session().anonymous_id, ANNA)
    harness.kafka_client.produce_messages(event)
    return wait_for_outcomes(consumer, event)


@pytest.mark.parametrize(("settings", "retention_days"), [({}, 365), ({"UA_RETENTION_MONTHS": "1"}, 30)])
def test_purge_deletes_only_expired_rows(harness, db, settings, retention_days):
    for user_id, age_days in [(ANNA, retention_days + 5), (BORIS, retention_days - 5)]:
        db.insert_skipped_sign_in(generate_uuid(), user_id, signed_in_at=get_past_time(days=age_days))
        db.insert_sign_out(generate_uuid(), user_id, get_past_time(days=age_days))
    db.insert_row("erased_users", user_hash=b"hash", erased_at=get_past_time(days=retention_days + 5))
    db.insert_row("idempotency_keys", key="recent", created_at=get_past_time(days=29))
    insert_expired_keys(db, PURGE_BATCH_SIZE + 1)

    harness.start_process("consumer", **settings)

    wait_until("the expired keys to be deleted", lambda: db.count_rows("idempotency_keys") <= 1, 30)
    assert db.execute("SELECT key FROM idempotency_keys") == [("recent",)]
    assert db.execute("SELECT user_id FROM skipped_sign_ins") == [(BORIS,)]
    assert db.execute("SELECT user_id FROM sign_outs") == [(BORIS,)]
    assert db.count_rows("erased_users") == 1


def test_failing_purge_affects_neither_sign_ins_nor_other_purge_jobs(harness, db):
    insert_expired_keys(db, 1)
    db.insert_sign_out(generate_uuid(), ANNA, get_past_time(days=400))
    db.execute("REVOKE DELETE ON idempotency_keys FROM user_activity_consumer")

    consumer = harness.start_process_and_wait("consumer")

    wait_for_log_entries(consumer, "purge-failed", table="idempotency_keys")
    retry_count = consumer.get_metric("user_activity_signin_retries_total")
    assert send_sign_in(harness, consumer) == ["linked"]
    assert consumer.get_metric("user_activity_signin_retries_total") == retry_count
    assert consumer.get_metric("user_activity_signin_purge_failures_total") == 1
    assert consumer.is_ready()
    assert db.count_rows("sign_outs") == 0


def test_sign_in_is_applied_while_purge_is_blocked(harness, db):
    insert_expired_keys(db, 1)
    db.execute(f"""
        CREATE FUNCTION wait_for_lock() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
        AS $$ BEGIN PERFORM pg_advisory_xact_lock({BLOCKING_LOCK_ID}); RETURN OLD; END $$;
        CREATE TRIGGER wait_for_lock BEFORE DELETE ON idempotency_keys FOR EACH ROW EXECUTE FUNCTION wait_for_lock();
        SELECT pg_advisory_lock({BLOCKING_LOCK_ID})
    """)

    consumer = harness.start_process("consumer")

    db.wait_until_blocked()
    assert send_sign_in(harness, consumer) == ["linked"]
    assert consumer.get_log_entries("purge-failed") == []
