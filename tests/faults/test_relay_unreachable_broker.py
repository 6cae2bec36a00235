"""A broker that does not respond, while the cluster still lists it as a leader."""

import signal

from relay import publisher
from scripts.stack.kafka import KafkaBroker
from tests.support.in_process_relay import open_relay
from tests.support.kafka import KafkaHelper
from tests.support.outbox import (
    assert_ordered_and_get_unique_numbers,
    assert_topic_has_rows_in_order,
    insert_numbered_rows,
)

UNAFFECTED_TOPIC = "orders"
AFFECTED_TOPIC = "payments"
HEALTHY_NODE_ID = 1
SUSPENDED_NODE_ID = 2
LONG_SESSION_CONFIG = {"broker.session.timeout.ms": 600_000}


def test_relay_waits_for_unreachable_broker_only_until_first_timeout(db, world_readable_directory, monkeypatch, capsys):
    monkeypatch.setattr(publisher, "METADATA_MAX_AGE_SECONDS", 0)  # Every batch also selects a broker for metadata.
    with (
        KafkaBroker(world_readable_directory / "first", LONG_SESSION_CONFIG) as first_broker,
        KafkaBroker(world_readable_directory / "second", controller_broker=first_broker) as second_broker,
    ):
        second_broker.wait_until_ready()
        kafka_client = KafkaHelper(first_broker.wait_until_ready().bootstrap_servers)
        kafka_client.create_topic_on_brokers(UNAFFECTED_TOPIC, [HEALTHY_NODE_ID])
        kafka_client.create_topic_on_brokers(AFFECTED_TOPIC, [HEALTHY_NODE_ID, SUSPENDED_NODE_ID])
        with open_relay(db, kafka_client) as relay:
            affected_count = insert_numbered_rows(db, AFFECTED_TOPIC, 100)
            relay.drain_topic(db, AFFECTED_TOPIC)

            second_broker.send_signal(signal.SIGSTOP)
            affected_count = insert_numbered_rows(db, AFFECTED_TOPIC, 100, start=affected_count)
            relay.run_until("the first timeout", lambda: not relay.brokers.is_reachable(SUSPENDED_NODE_ID))
            relay.brokers.awaited_node_ids.clear()

            unaffected_count = 0
            for _ in range(3):
                relay.run_until(
                    "the blocked topic to be retried", lambda: "unreachable leader" in capsys.readouterr().out
                )
                unaffected_count = insert_numbered_rows(db, UNAFFECTED_TOPIC, 100, start=unaffected_count)
                affected_count = insert_numbered_rows(db, AFFECTED_TOPIC, 100, start=affected_count)
                relay.drain_topic(db, UNAFFECTED_TOPIC)
            assert relay.brokers.awaited_node_ids == {HEALTHY_NODE_ID}

            second_broker.send_signal(signal.SIGCONT)
            relay.drain_topic(db, AFFECTED_TOPIC)

        assert_topic_has_rows_in_order(kafka_client, UNAFFECTED_TOPIC, unaffected_count)
        affected_records = kafka_client.read_topic(AFFECTED_TOPIC)
        assert assert_ordered_and_get_unique_numbers(affected_records) == set(range(affected_count))
