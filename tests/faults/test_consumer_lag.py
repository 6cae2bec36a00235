"""The lag and `IsCurrent` report every cause of waiting sign-ins, and nothing while the consumer is caught up."""

import json
import os
import signal
import time
from contextlib import closing

import psycopg
from confluent_kafka import Consumer
from confluent_kafka.admin import NewTopic

from consumer.settings import CONSUMER_GROUP_ID, SIGN_IN_TOPIC
from scripts.stack.child import wait_until
from scripts.stack.external_client import build_client_config
from scripts.stack.identity import generate_uuid
from scripts.stack.kafka import KafkaBroker
from tests.support.constants import ANNA
from tests.support.consumer import (
    LAG_SECONDS_METRIC,
    MAX_CURRENT_LAG_SECONDS,
    build_guest_sign_ins,
    get_stored_offsets,
    wait_until_caught_up,
    wait_until_lagging,
)
from tests.support.fixtures import DATABASE_URL_VARIABLE
from tests.support.harness import ServiceHarness, get_assigned_partition_counts, wait_for_outcomes
from tests.support.kafka import KafkaHelper

OFFSETS_TOPIC = "__consumer_offsets"
SAMPLE_INTERVAL_SECONDS = 0.2


def get_is_current(harness, api):
    return harness.get_link(api, generate_uuid(), userId=ANNA).json()["IsCurrent"]


def get_lag_status(harness):
    return json.loads(harness.run_command("status", "--json").stdout)["consumer_lag"]


def assert_lag_is_reported(harness, consumer, api):
    wait_until_lagging(consumer)
    wait_until("IsCurrent to be false", lambda: not get_is_current(harness, api))
    assert get_lag_status(harness)["seconds"] >= MAX_CURRENT_LAG_SECONDS


def assert_lag_ends(harness, consumer, api):
    wait_until_caught_up(harness.db)
    assert get_is_current(harness, api) is True
    wait_until("the lag to fall", lambda: consumer.get_metric(LAG_SECONDS_METRIC) < MAX_CURRENT_LAG_SECONDS)


def test_lag_stays_low_while_caught_up_when_only_probe_cannot_connect(harness, db, kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC)
    consumer = harness.start_process_and_wait("consumer")
    wait_until_caught_up(db)
    with psycopg.connect(os.environ[DATABASE_URL_VARIABLE], autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {db.name} ALLOW_CONNECTIONS false")
    db.execute("""
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND application_name = 'user-activity-consumer-probe'
    """)
    wait_until("the probe to fail", lambda: not consumer.is_ready())

    deadline = time.monotonic() + MAX_CURRENT_LAG_SECONDS + 1
    while time.monotonic() < deadline:
        assert consumer.get_metric(LAG_SECONDS_METRIC) < MAX_CURRENT_LAG_SECONDS
        time.sleep(SAMPLE_INTERVAL_SECONDS)


def test_lag_rises_while_producer_transaction_is_open(harness, db, kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC)
    transactional_event, blocked_event = build_guest_sign_ins(db, 2)
    api, consumer = harness.start_process("api"), harness.start_process("consumer")
    producer = kafka_client.create_producer(transactional_id=kafka_client.prefix)
    producer.init_transactions(60)
    assert_lag_ends(harness, consumer.wait_until_ready(), api.wait_until_ready())

    producer.begin_transaction()
    producer.produce(kafka_client.prefix + SIGN_IN_TOPIC, json.dumps(transactional_event), partition=0)
    producer.flush()
    kafka_client.produce_messages(blocked_event, partition=0)

    assert_lag_is_reported(harness, consumer, api)
    assert consumer.get_metric("user_activity_signin_lag_records") == 2

    producer.commit_transaction()

    assert wait_for_outcomes(consumer, blocked_event) == ["linked"]
    assert_lag_ends(harness, consumer, api)


def test_lag_rises_while_consumer_has_no_partition(harness, db, kafka_client):
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=1)
    api = harness.start_process("api")
    # The range assignor gives the only partition to the member whose id sorts first.
    member_config = {
        "group.id": kafka_client.prefix + CONSUMER_GROUP_ID,
        "client.id": "a",
        "heartbeat.interval.ms": 200,
    }
    with closing(Consumer(build_client_config(kafka_client.bootstrap_servers) | member_config)) as other_member:
        other_member.subscribe([kafka_client.prefix + SIGN_IN_TOPIC])
        wait_until("the other member to join", lambda: other_member.poll(0) or other_member.assignment())
        consumer = harness.start_process("consumer")
        wait_until("the consumer to join", lambda: other_member.poll(0) or get_stored_offsets(db))

        assert get_assigned_partition_counts(consumer) == [0]
        assert_lag_is_reported(harness, consumer, api.wait_until_ready())

    assert_lag_ends(harness, consumer, api)


def test_lag_rises_while_broker_or_coordinator_is_unavailable(db, issuer, world_readable_directory, tmp_path):
    # One broker cannot create the offsets topic with this setting, so there is a coordinator only if the test does.
    with KafkaBroker(world_readable_directory / "kafka", {"offsets.topic.replication.factor": 3}) as broker:
        kafka_client = KafkaHelper(broker.wait_until_ready().bootstrap_servers)
        kafka_client.create_topics(SIGN_IN_TOPIC)
        kafka_client.admin.create_topics([NewTopic(OFFSETS_TOPIC, 1)])[OFFSETS_TOPIC].result()
        with closing(ServiceHarness(db, kafka_client, issuer, tmp_path)) as harness:
            api, consumer = harness.start_process("api"), harness.start_process("consumer")
            assert_lag_ends(harness, consumer.wait_until_ready(), api.wait_until_ready())

            broker.send_signal(signal.SIGSTOP)
            assert_lag_is_reported(harness, consumer, api)
            broker.send_signal(signal.SIGCONT)
            assert_lag_ends(harness, consumer, api)

            kafka_client.admin.delete_topics([OFFSETS_TOPIC])[OFFSETS_TOPIC].result()
            kafka_client.produce_messages(*build_guest_sign_ins(db, 1))
            assert_lag_is_reported(harness, consumer, api)
            kafka_client.admin.create_topics([NewTopic(OFFSETS_TOPIC, 1)])[OFFSETS_TOPIC].result()
            assert_lag_ends(harness, consumer, api)
            assert db.count_rows("sessions WHERE user_id IS NULL") == 0
