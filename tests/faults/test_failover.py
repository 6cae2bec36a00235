"""The promotion of an asynchronous standby that lacks the latest commits."""

import signal

from consumer.settings import SIGN_IN_TOPIC
from scripts.stack.identity import build_sign_in_event
from tests.support.constants import ANNA, BORIS
from tests.support.harness import wait_for_log_entries, wait_for_outcomes
from tests.support.proxy import build_multi_host_url


def test_consumer_applies_lost_sign_in_again_without_restart_or_new_record_after_failover(
    harness_with_dedicated_postgres, postgres_server, postgres_standby, kafka_client
):
    harness = harness_with_dedicated_postgres
    harness.settings["UA_DATABASE_URL"] = build_multi_host_url(postgres_server.url, postgres_standby.url)
    kafka_client.create_topics(SIGN_IN_TOPIC, partitions=1)
    api = harness.start_process("api")
    consumer = harness.start_process("consumer")
    anonymous_id = harness.db.insert_session().anonymous_id
    replicated_sign_in = build_sign_in_event(anonymous_id, ANNA)
    kafka_client.produce_messages(replicated_sign_in)
    wait_for_outcomes(consumer, replicated_sign_in)

    postgres_standby.stop_replication()
    lost_sign_in = build_sign_in_event(anonymous_id, BORIS)
    kafka_client.produce_messages(lost_sign_in)
    kafka_client.wait_until_committed(2)
    api.wait_until_ready()
    postgres_server.stop(signal.SIGQUIT)
    assert harness.get_link(api, anonymous_id).status_code == 503  # The standby would report the previous owner.
    postgres_standby.promote_to_primary()

    (rewind_entry,) = wait_for_log_entries(consumer, "offsets-rewound", timeout_seconds=30)
    assert rewind_entry["offset"] == 1
    assert wait_for_outcomes(consumer, lost_sign_in, count=2) == ["user-switched", "user-switched"]
    assert wait_for_outcomes(consumer, replicated_sign_in) == ["linked"]
    link = harness.get_link(api, anonymous_id, userId=BORIS).json()
    assert link["IsOwner"] is True
    assert link["IsShared"] is True
