"""The consumer's acceptance criteria (AC1 to AC7), with a real consumer and relay, under both stale guards."""

from collections import defaultdict
from datetime import datetime, timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

from consumer.settings import SIGN_IN_TOPIC
from scripts.stack.identity import build_sign_in_event
from scripts.topics import ALL_TOPICS
from tests.support.constants import (
    ANNA,
    BORIS,
    SESSION_ENDED_TOPIC,
    SESSION_LINKED_EVENT_TYPE,
    SESSION_LINKED_TOPIC,
    STALE_GUARDS,
    TRACE_ID,
    TRACEPARENT,
    VIEW_ENDED_TOPIC,
)
from tests.support.database import get_past_time
from tests.support.harness import wait_for_outcomes

EVENT_TOPICS = (SESSION_LINKED_TOPIC, SESSION_ENDED_TOPIC, VIEW_ENDED_TOPIC)
LOGGED_SIGN_IN_FIELDS = ("MessageId", "AnonymousId", "UserId", "SessionId", "SignInMethod")


class Pipeline:
    """One test's access to the shared consumer and relay. It excludes the records and counts of earlier tests."""

    def __init__(self, harness, consumer):
        self.consumer = consumer
        self._harness = harness
        self._kafka_client = harness.kafka_client
        self._initial_metrics = self._get_metrics()
        self._initial_end_offsets = {topic: self._kafka_client.get_end_offsets(topic) for topic in EVENT_TOPICS}

    def send_sign_in(self, event, delivery_count=1, **produce_options):
        """Produce `event`, wait until the consumer has committed its offset, and return the logged outcomes."""
        self._kafka_client.produce_messages(*[event] * delivery_count, **produce_options)
        self._kafka_client.wait_until_committed(self._kafka_client.count_records(SIGN_IN_TOPIC))
        return wait_for_outcomes(self.consumer, event, delivery_count)

    def read_published_records(self):
        """Wait until the outbox is empty, and return the new records of each topic that has any."""
        self._harness.wait_until_outbox_empty()
        records_by_topic = {}
        for topic, initial_offsets in self._initial_end_offsets.items():
            if self._kafka_client.get_end_offsets(topic) != initial_offsets:
                records = self._kafka_client.read_topic(topic)
                records_by_topic[topic] = [
                    record for record in records if record.offset >= initial_offsets[record.partition]
                ]
        return records_by_topic

    def get_metric_increase(self, name):
        return self._get_metrics()[name] - self._initial_metrics[name]

    def _get_metrics(self):
        metrics = text_string_to_metric_families(self.consumer.send_request("GET", "/metrics").text)
        totals = defaultdict(float)
        for metric in metrics:
            for sample in metric.samples:
                totals[sample.name] += sample.value
        return dict(totals)


@pytest.fixture(scope="module")
def relay(shared_harness):
    shared_harness.kafka_client.create_topics(*ALL_TOPICS)
    return shared_harness.start_process("relay")


@pytest.fixture(scope="module", params=STALE_GUARDS)
def consumer(request, shared_harness, relay):
    consumer = shared_harness.start_process_and_wait("consumer", UA_STALE_GUARD=request.param)
    relay.wait_until_ready()
    yield consumer
    consumer.stop()  # It leaves the group, so the next consumer is assigned every partition.


@pytest.fixture
def pipeline(shared_harness, shared_db, consumer):
    return Pipeline(shared_harness, consumer)


def parse_event(record):
    """Return the JSON body of `record`, with each `*At` field parsed as a datetime."""
    return {
        name: datetime.fromisoformat(value) if name.endswith("At") else value for name, value in record.json.items()
    }


def test_ac1_sign_in_changes_nothing_without_active_session(shared_db, pipeline):
    ended_session = shared_db.insert_session(ended=True)

    outcomes = pipeline.send_sign_in(build_sign_in_event(ended_session.anonymous_id, ANNA))

    assert outcomes == ["skipped-no-active-session"]
    assert shared_db.get_sessions(ended_session.anonymous_id) == [ended_session]
    assert shared_db.count_rows("idempotency_keys") == 1
    assert pipeline.read_published_records() == {}


def test_ac2_sign_in_links_guest_session_and_publishes_event(shared_db, pipeline):
    guest_session = shared_db.insert_session()
    event = build_sign_in_event(guest_session.anonymous_id, ANNA, get_past_time(seconds=30))
    sent_at = shared_db.fetch_value("SELECT now()")

    outcomes = pipeline.send_sign_in(event, headers={"CorrelationId": "order-7", "traceparent": TRACEPARENT})

    assert outcomes == ["linked"]
    (session,) = shared_db.get_sessions(guest_session.anonymous_id)
    assert session.id == guest_session.id
    assert session.user_id == ANNA
    assert session.status == "Active"
    assert sent_at < session.linked_at < shared_db.fetch_value("SELECT now()")
    assert shared_db.fetch_value("SELECT key FROM idempotency_keys") == f"user-activity-sign-in:{event['MessageId']}"

    records_by_topic = pipeline.read_published_records()
    assert records_by_topic.keys() == {SESSION_LINKED_TOPIC}
    (record,) = records_by_topic[SESSION_LINKED_TOPIC]
    assert record.key == session.id.encode()
    assert parse_event(record) == {
        "MessageId": record.headers["MessageId"].decode(),
        "EventType": SESSION_LINKED_EVENT_TYPE,
        "CreatedAt": session.linked_at,
        "Version": 1,
        "AggregateType": "Session",
        "AggregateId": session.id,
        "SessionId": session.id,
        "AnonymousId": guest_session.anonymous_id,
        "UserId": ANNA,
        "LinkedAt": session.linked_at,
    }
    assert record.json["LinkedAt"].endswith("Z")
    assert record.json["MessageId"] != event["MessageId"]
    assert record.headers["EventType"] == SESSION_LINKED_EVENT_TYPE.encode()
    assert record.headers["CorrelationId"] == b"order-7"
    assert record.headers["traceparent"].startswith(f"00-{TRACE_ID}-".encode())

    logged_fields = {name: event[name] for name in LOGGED_SIGN_IN_FIELDS}
    log_entries = pipeline.consumer.get_log_entries(**logged_fields, trace_id=TRACE_ID)
    assert [entry["event"] for entry in log_entries] == ["consumed", "linked"]
    assert pipeline.get_metric_increase("user_activity_sessions_linked_total") == 1
    assert pipeline.get_metric_increase("user_activity_signin_consume_duration_ms_count") == 1
    assert pipeline.get_metric_increase("user_activity_signin_retries_total") == 0


def test_ac3_sign_in_keeps_link_when_user_is_unchanged(shared_db, pipeline):
    linked_session = shared_db.insert_session(user_id=ANNA)

    outcomes = pipeline.send_sign_in(build_sign_in_event(linked_session.anonymous_id, ANNA))

    assert outcomes == ["skipped-already-linked"]
    (session,) = shared_db.get_sessions(linked_session.anonymous_id)
    assert session._replace(last_sign_in_at=None) == linked_session
    assert pipeline.read_published_records() == {}


def test_ac4_sign_in_replaces_session_of_another_user(shared_db, pipeline):
    started_at = get_past_time(days=2)
    duration = timedelta(days=1, hours=1, minutes=2, seconds=5.5)
    session = shared_db.insert_session(user_id=ANNA, created_at=started_at, last_activity_at=started_at + duration)
    view = shared_db.insert_view(session, created_at=started_at, last_activity_at=started_at + timedelta(seconds=90))
    clock_skewed_view = shared_db.insert_view(
        session, created_at=started_at, last_activity_at=started_at - timedelta(seconds=5)
    )
    ended_view = shared_db.insert_view(
        session, status="Inactive", ended_at=get_past_time(minutes=2), duration=timedelta()
    )

    outcomes = pipeline.send_sign_in(build_sign_in_event(session.anonymous_id, BORIS))

    assert outcomes == ["user-switched"]
    ended_session, successor = shared_db.get_sessions(session.anonymous_id)
    ended_at = ended_session.ended_at
    assert ended_session.user_id == ANNA
    assert ended_session.status == "Inactive"
    assert ended_session.duration == duration
    assert successor.user_id == BORIS
    assert successor.status == "Active"
    assert successor.created_at == ended_at
    assert successor.last_activity_at == ended_at
    assert successor.linked_at == ended_at
    assert successor.device_user_agent == session.device_user_agent
    assert successor.device_ip_address == session.device_ip_address
    assert shared_db.count_rows("property_object_views WHERE status = 'Inactive' AND ended_at = %s", ended_at) == 2
    assert shared_db.execute("SELECT * FROM property_object_views WHERE id = %s", ended_view.id) == [ended_view]
    assert pipeline.get_metric_increase("user_activity_sessions_user_switched_total") == 1

    records_by_topic = pipeline.read_published_records()
    assert records_by_topic.keys() == {SESSION_ENDED_TOPIC, VIEW_ENDED_TOPIC}
    common_fields = {
        "Version": 1,
        "SessionId": session.id,
        "AnonymousId": session.anonymous_id,
        "UserId": ANNA,
        "StartedAt": started_at,
        "EndedAt": ended_at,
    }
    (session_ended_record,) = records_by_topic[SESSION_ENDED_TOPIC]
    expected_fields = {
        **common_fields,
        "AggregateId": session.id,
        "Duration": "1.01:02:05.5000000",
        "Reason": "UserSwitched",
    }
    assert parse_event(session_ended_record).items() >= expected_fields.items()

    assert len(records_by_topic[VIEW_ENDED_TOPIC]) == 2
    events_by_view_id = {record.key.decode(): parse_event(record) for record in records_by_topic[VIEW_ENDED_TOPIC]}
    for active_view, expected_duration in [(view, "00:01:30"), (clock_skewed_view, "00:00:00")]:
        expected_fields = {
            **common_fields,
            "AggregateType": "PropertyObjectView",
            "AggregateId": active_view.id,
            "ViewId": active_view.id,
            "PropertyObjectId": active_view.property_object_id,
            "Duration": expected_duration,
        }
        assert events_by_view_id[active_view.id].items() >= expected_fields.items()


def test_ac5_sign_in_is_stale_when_not_later_than_link(shared_db, pipeline):
    session = shared_db.insert_session(user_id=ANNA)

    outcomes = pipeline.send_sign_in(build_sign_in_event(session.anonymous_id, BORIS, session.linked_at))

    assert outcomes == ["skipped-stale"]
    assert shared_db.get_sessions(session.anonymous_id) == [session]
    assert pipeline.read_published_records() == {}
    assert pipeline.get_metric_increase("user_activity_signin_stale_total") == 1


def test_ac6_sign_in_changes_nothing_without_anonymous_id(shared_db, pipeline):
    guest_session = shared_db.insert_session()
    event = build_sign_in_event(None, ANNA)
    del event["AnonymousId"]

    outcomes = pipeline.send_sign_in(event)

    assert outcomes == ["skipped-no-correlation"]
    assert shared_db.get_sessions(guest_session.anonymous_id) == [guest_session]
    assert pipeline.read_published_records() == {}
    assert pipeline.get_metric_increase("user_activity_signin_no_correlation_total") == 1


def test_ac7_redelivered_sign_in_is_skipped_as_duplicate(shared_db, pipeline):
    event = build_sign_in_event(shared_db.insert_session().anonymous_id, ANNA)

    outcomes = pipeline.send_sign_in(event, delivery_count=2)

    assert outcomes == ["linked", "skipped-duplicate"]
    records_by_topic = pipeline.read_published_records()
    assert records_by_topic.keys() == {SESSION_LINKED_TOPIC}
    assert len(records_by_topic[SESSION_LINKED_TOPIC]) == 1
    assert pipeline.get_metric_increase("user_activity_signin_duplicates_total") == 1
