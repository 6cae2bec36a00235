"""Where messaging libraries put an event's type, id and payload, and which types count as sign-ins."""

import json
from base64 import b64encode
from datetime import UTC, datetime, timedelta

import pytest

from consumer.decoding import decode_record
from consumer.envelopes import MAX_WRAPPER_DEPTH
from consumer.telemetry import record_outcomes
from consumer.transaction import get_outcome_before_rule
from tests.support.batches import build_record
from tests.support.constants import ANNA, BORIS

MESSAGE_ID = "0198c1d2-7c1e-7a55-9f0e-3b1d2c4e5f6a"
ANONYMOUS_ID = "0198c1d2-7c1e-7a55-9f0e-3b1d2c4e5f6c"
PAYLOAD = {"UserId": ANNA, "AnonymousId": ANONYMOUS_ID, "OccurredAt": "2026-03-01T08:00:00Z"}
EVENT = PAYLOAD | {"MessageId": MESSAGE_ID}
EVENT_JSON = json.dumps(EVENT)


def decode_value(value, headers=()):
    encoded_headers = [(name, text.encode()) for name, text in dict(headers).items()]
    return decode_record(build_record(value, encoded_headers))


def assert_is_expected_sign_in(message):
    assert get_outcome_before_rule(message) is None
    assert (message.id, message.user_id, message.anonymous_id) == (MESSAGE_ID, ANNA, ANONYMOUS_ID)
    assert message.warnings == []


# Each function decodes EVENT with `event_type` in one location.
DECODERS_BY_TYPE_LOCATION = {
    "EventType field": lambda event_type: decode_value(EVENT | {"EventType": event_type}),
    "Metadata object": lambda event_type: decode_value({"Metadata": {"EventType": event_type}, "Payload": EVENT}),
    "messageType string": lambda event_type: decode_value({"messageType": event_type, "message": EVENT}),
    "MassTransit list": lambda event_type: decode_value({"messageType": [event_type], "message": EVENT}),
    "CloudEvents attribute": lambda event_type: decode_value({"specversion": "1.0", "type": event_type, "data": EVENT}),
    "CloudEvents header": lambda event_type: decode_value(EVENT, {"ce_type": event_type}),
    "Wolverine header": lambda event_type: decode_value(EVENT, {"message-type": event_type}),
    "x-message-type header": lambda event_type: decode_value(EVENT, {"X-Message-Type": event_type}),
    "CAP header": lambda event_type: decode_value(EVENT, {"cap-msg-type": event_type}),
    "inner wrapper": lambda event_type: decode_value({"data": {"messageType": event_type, "message": EVENT}}),
}


@pytest.mark.parametrize("location", DECODERS_BY_TYPE_LOCATION)
@pytest.mark.parametrize(
    "event_type",
    [
        "UserSignedIn",
        "urn:message:Identity.Contracts:CustomerSignedIn",
        "user.signed_in.v2",
        "3",
        "com.dapr.event.sent",
    ],
)
def test_sign_in_type_or_uninformative_type_is_sign_in(location, event_type):
    assert_is_expected_sign_in(DECODERS_BY_TYPE_LOCATION[location](event_type))


@pytest.mark.parametrize("location", DECODERS_BY_TYPE_LOCATION)
@pytest.mark.parametrize("event_type", ["Identity.Contracts.UserSignedOut", "SignInFailed", "вход"])
def test_other_type_is_skipped(location, event_type):
    message = DECODERS_BY_TYPE_LOCATION[location](event_type)
    assert get_outcome_before_rule(message) == "skipped-other-event"
    assert message.event_type == event_type


@pytest.mark.parametrize("number", [0, 1, -1, 2.0])
def test_json_number_as_type_counts_as_absent(number):
    assert_is_expected_sign_in(decode_value(EVENT | {"EventType": number}))


@pytest.mark.parametrize("uninformative_type", [1, "com.dapr.event.sent"])
def test_uninformative_type_does_not_hide_type_in_header(uninformative_type):
    message = decode_value(EVENT | {"EventType": uninformative_type}, {"cap-msg-type": "UserSignedOut"})
    assert get_outcome_before_rule(message) == "skipped-other-event"


def test_list_of_types_is_sign_in_if_any_type_is():
    types = ["urn:message:Identity:IUserEvent", "urn:message:Identity:UserSignedIn"]
    assert_is_expected_sign_in(decode_value({"messageType": types, "message": EVENT}))


@pytest.mark.parametrize("value", [None, b"", b"ping", b"\x08\x96\x01", b"[]"])
def test_other_type_is_skipped_even_if_value_is_not_json_object(value):
    assert get_outcome_before_rule(decode_value(value, {"message-type": "health-probe"})) == "skipped-other-event"
    assert get_outcome_before_rule(decode_value(value, {"message-type": "UserSignedIn"})) == "failed"


def test_other_type_is_logged_as_warning_with_escaped_type(capsys):
    message = decode_value(EVENT | {"EventType": "SignedOut\x1b[2J"})
    record_outcomes([message], [get_outcome_before_rule(message)])
    entry = json.loads(capsys.readouterr().out)
    assert entry["level"] == "warning"
    assert entry["EventType"] == r"SignedOut\x1b[2J"


@pytest.mark.parametrize("header_name", ["id", "Id", "x-message-id", "cap-msg-id", "message-id", "ce_id"])
def test_message_id_is_read_from_header(header_name):
    assert_is_expected_sign_in(decode_value(PAYLOAD, {header_name: MESSAGE_ID}))


def test_message_id_in_body_takes_precedence_over_id_header():
    assert_is_expected_sign_in(decode_value(EVENT, {"id": "17"}))


def test_id_field_of_body_is_not_message_id():
    """It can be the user's id, which would make every later sign-in of the user a duplicate."""
    assert decode_value(PAYLOAD | {"Id": ANNA}).id.startswith("sha256:")


VALUES_BY_WRAPPING = {
    "JSON string": json.dumps(EVENT_JSON).encode(),
    "JSON string of a JSON string": json.dumps(json.dumps(EVENT_JSON)).encode(),
    "JSON string of an envelope": json.dumps(json.dumps({"Payload": EVENT_JSON})).encode(),
    "Kafka Connect schema and string payload": {"schema": {"type": "string"}, "payload": EVENT_JSON},
    "record": {"record": EVENT},
    "data_base64": {"specversion": "1.0", "data_base64": b64encode(EVENT_JSON.encode()).decode()},
    "wrapper in a wrapper": {"data": {"message": EVENT}},
    "string wrapper in a wrapper": {"payload": json.dumps({"Data": EVENT_JSON})},
    "CloudEvent in a wrapper": {"payload": {"specversion": "1.0", "id": MESSAGE_ID, "data": PAYLOAD}},
    "outer user and inner payload": {"UserId": BORIS, "data": {"UserId": BORIS, "message": EVENT}},
}


@pytest.mark.parametrize("wrapping", VALUES_BY_WRAPPING)
def test_wrapped_payload_decodes_to_same_sign_in(wrapping):
    assert_is_expected_sign_in(decode_value(VALUES_BY_WRAPPING[wrapping]))


def test_payload_deeper_than_limit_is_dead_letter():
    value = EVENT
    for _ in range(MAX_WRAPPER_DEPTH):
        value = {"data": value}
    assert_is_expected_sign_in(decode_value(value))
    assert decode_value({"data": value}).error.code == "invalid-user-id"


@pytest.mark.parametrize(
    ("value", "expected_code"),
    [
        (b'"text"', "not-an-object"),
        (b'"{broken"', "invalid-json"),
        (f"{EVENT_JSON} {{}}".encode(), "invalid-json"),
        ({"data_base64": "é="}, "invalid-user-id"),
    ],
)
def test_invalid_wrapped_payload_is_dead_letter(value, expected_code):
    assert decode_value(value).error.code == expected_code


def test_renamed_anonymous_id_is_reported_with_field_names_and_no_values():
    message = decode_value({"UserId": ANNA, "DeviceId": ANONYMOUS_ID, "OccurredAt": PAYLOAD["OccurredAt"]})
    assert message.skip_reason == "AnonymousId is absent; the fields are userid, deviceid, occurredat"


@pytest.mark.parametrize(("seconds_ahead", "expected_warning_count"), [(30, 0), (120, 1)])
def test_time_over_one_minute_in_future_is_warning(seconds_ahead, expected_warning_count):
    timestamp = datetime.now(UTC) + timedelta(seconds=seconds_ahead)
    message = decode_value(EVENT | {"OccurredAt": timestamp.isoformat()})
    assert message.signed_in_at == timestamp
    assert len(message.warnings) == expected_warning_count
