"""docs/asyncapi.yaml against the official parser, and against the records that the real processes write."""

import subprocess
from http import HTTPStatus

import jsonschema
import pytest
import yaml

from consumer.messages import ErrorCode
from consumer.settings import DEAD_LETTER_TOPIC, SIGN_IN_TOPIC
from scripts.stack.identity import build_sign_in_event
from scripts.topics import ALL_TOPICS
from tests.support.constants import (
    ANNA,
    BORIS,
    REPOSITORY_ROOT,
    SESSION_ENDED_TOPIC,
    SESSION_LINKED_TOPIC,
    TRACEPARENT,
    VIEW_ENDED_TOPIC,
)
from tests.support.database import get_past_time
from tests.support.harness import wait_for_log_entries

DOCUMENT_PATH = REPOSITORY_ROOT / "docs/asyncapi.yaml"
DOCUMENT = yaml.safe_load(DOCUMENT_PATH.read_text())
PARSER_PACKAGE = "@asyncapi/parser@3.6.6"
PARSER_SCRIPT = """
const {Parser, fromFile} = require("@asyncapi/parser");
fromFile(new Parser(), process.argv[1]).parse().then(({document, diagnostics}) => {
    const problems = diagnostics.filter(({severity}) => severity <= 1);  // Errors and warnings.
    console.log(problems.length ? problems : `${document.channels().length} channels`);
});
"""


def get_message_spec(topic):
    (channel,) = [channel for channel in DOCUMENT["channels"].values() if channel["address"] == topic]
    (message_name,) = channel["messages"]
    return DOCUMENT["components"]["messages"][message_name]


def assert_matches_schema(value, schema, *, allow_other_fields=False):
    root_schema = schema | {"components": DOCUMENT["components"], "unevaluatedProperties": allow_other_fields}
    jsonschema.validate(value, root_schema, format_checker=jsonschema.FormatChecker())


def decode_headers(record):
    return {name: value.decode() for name, value in record.headers.items()}


@pytest.mark.tools
def test_official_parser_accepts_document(tmp_path):
    subprocess.run(["npm", "install", "--ignore-scripts", "--prefix", tmp_path, PARSER_PACKAGE], check=True)

    output = subprocess.check_output(["node", "--eval", PARSER_SCRIPT, DOCUMENT_PATH], cwd=tmp_path, text=True)

    assert output == f"{len(ALL_TOPICS)} channels\n"


def test_document_lists_every_dead_letter_code():
    header_schemas = get_message_spec(DEAD_LETTER_TOPIC)["headers"]["properties"]
    assert header_schemas["x-dlq-error-code"]["enum"] == list(ErrorCode)


def test_records_of_every_topic_match_their_schemas(harness, db, kafka_client, tracker_client):
    db.insert_view(db.insert_session(created_at=get_past_time(days=2), last_activity_at=get_past_time(hours=1)))
    db.insert_session(user_id=ANNA, created_at=get_past_time(days=2))
    closer = harness.start_process("closer")
    harness.start_consumer_and_relay()
    wait_for_log_entries(closer, "sessions-ended", count=2)
    assert tracker_client.track_view().status_code == HTTPStatus.NO_CONTENT
    sign_ins = [build_sign_in_event(tracker_client.anonymous_id, user_id) for user_id in (ANNA, BORIS)]
    headers = {"traceparent": TRACEPARENT, "tracestate": "vendor=1"}
    kafka_client.produce_messages(*sign_ins, partition=0, headers=headers)
    kafka_client.produce_messages(b"not JSON", headers=headers)
    kafka_client.wait_until_committed(len(sign_ins) + 1)
    assert tracker_client.post_route("sign-out", tracker_client.issue_token(BORIS)).ok

    records_by_topic = {topic: harness.wait_and_read_topic(topic) for topic in ALL_TOPICS}

    for sign_in in sign_ins:
        assert_matches_schema(sign_in, get_message_spec(SIGN_IN_TOPIC)["payload"])
    (dead_letter,) = records_by_topic[DEAD_LETTER_TOPIC]
    dead_letter_schema = get_message_spec(DEAD_LETTER_TOPIC)["headers"]
    assert_matches_schema(decode_headers(dead_letter), dead_letter_schema, allow_other_fields=True)
    for topic in (SESSION_LINKED_TOPIC, SESSION_ENDED_TOPIC, VIEW_ENDED_TOPIC):
        assert records_by_topic[topic], topic
        for record in records_by_topic[topic]:
            assert_matches_schema(record.json, get_message_spec(topic)["payload"])
            assert_matches_schema(decode_headers(record), get_message_spec(topic)["headers"])
            assert record.key.decode() == record.json["AggregateId"]
    reasons = {record.json["Reason"] for record in records_by_topic[SESSION_ENDED_TOPIC]}
    assert reasons == {"UserSwitched", "SignedOut", "Inactivity", "MaxDuration"}
