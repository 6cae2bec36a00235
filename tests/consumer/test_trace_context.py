"""The trace context of a sign-in reaches the events that it causes."""

from scripts.stack.identity import build_sign_in_event
from tests.support.constants import ANNA, BORIS, SESSION_ENDED_TOPIC, SESSION_LINKED_TOPIC, TRACE_ID, TRACEPARENT

TRACESTATE = "vendor=opaque,other=1"


def test_tracestate_reaches_outgoing_events_only_with_traceparent(harness, db, kafka_client):
    harness.start_consumer_and_relay()
    anonymous_id = db.insert_session().anonymous_id
    traced_events = [build_sign_in_event(anonymous_id, user_id) for user_id in (BORIS, ANNA)]
    untraced_event = build_sign_in_event(db.insert_session().anonymous_id, ANNA)

    kafka_client.produce_messages(
        *traced_events, partition=0, headers={"traceparent": TRACEPARENT, "tracestate": TRACESTATE}
    )
    kafka_client.produce_messages(untraced_event, headers={"tracestate": TRACESTATE})

    linked_records = {record.json["UserId"]: record for record in kafka_client.read_topic(SESSION_LINKED_TOPIC, 2)}
    (ended_record,) = kafka_client.read_topic(SESSION_ENDED_TOPIC, min_record_count=1)
    for record in (linked_records[BORIS], ended_record):
        assert TRACE_ID in record.headers["traceparent"].decode()
        assert record.headers["tracestate"] == TRACESTATE.encode()
    assert "tracestate" not in linked_records[ANNA].headers
