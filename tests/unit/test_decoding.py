"""Decoding of sign-in records in the formats that .NET producers write, and of malformed records."""

import json
import re
import time
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from consumer.decoding import decode_record
from consumer.telemetry import log_consumed
from sessions.guids import NIL_GUID
from tests.support.batches import build_record
from tests.support.constants import ANNA, BORIS, TRACEPARENT

MESSAGE_ID = "0198c1d2-7c1e-7a55-9f0e-3b1d2c4e5f6a"
ANONYMOUS_ID = "0198c1d2-7c1e-7a55-9f0e-3b1d2c4e5f6c"
CORRELATION_ID = "correlation-1"
TIMESTAMP = "2027-01-04T10:15:30.1234567+03:00"
SIGNED_IN_AT = datetime(2027, 1, 4, 7, 15, 30, 123456, UTC)

TRACING_FIELDS = {"CorrelationId": CORRELATION_ID, "traceparent": TRACEPARENT}
METADATA = {
    "MessageId": MESSAGE_ID,
    "CreatedAt": TIMESTAMP,
    "Version": 1,
    "EventType": "pin.identity.user-signed-in",
    **TRACING_FIELDS,
}
PAYLOAD = {"UserId": ANNA, "AnonymousId": ANONYMOUS_ID, "SignInMethod": "Sms"}
EVENT = METADATA | PAYLOAD
EVENT_JSON = json.dumps(EVENT).encode()
DOTNET_DEFAULT_VALUES = {
    "MessageId": NIL_GUID,
    "CreatedAt": "0001-01-01T00:00:00+00:00",
    "EventType": "",
    "CorrelationId": None,
}
CLOUDEVENTS_ATTRIBUTES = {"id": MESSAGE_ID, "time": TIMESTAMP, "type": "UserSignedIn"}


def build_headers(fields):
    return [(name, str(value).encode()) for name, value in fields.items()]


def rename_fields(fields, convert_name):
    return {convert_name(name): value for name, value in fields.items()}


def separate_words(pascal_case_name, separator):
    return re.sub("(?<=.)(?=[A-Z])", separator, pascal_case_name)


def build_event_with_guid_format(format_guid):
    return EVENT | {name: format_guid(EVENT[name]) for name in ("MessageId", "UserId", "AnonymousId")}


def build_json_with_raw_field(name, raw_value):
    """Append a field whose value `json.dumps` could not have written."""
    return EVENT_JSON.removesuffix(b"}") + b', "%b": %b}' % (name.encode(), raw_value)


def decode_event(**overrides):
    return decode_record(build_record(EVENT | overrides))


RECORDS_BY_FORMAT = {
    "flat": build_record(EVENT),
    "camelCase": build_record(rename_fields(EVENT, lambda name: name[0].lower() + name[1:])),
    "snake_case": build_record(rename_fields(EVENT, lambda name: separate_words(name, "_").lower())),
    "UPPERCASE": build_record(rename_fields(EVENT, str.upper)),
    "indented with CRLF": build_record(json.dumps(EVENT, indent=2).replace("\n", "\r\n").encode() + b"\r\n"),
    "escaped plus sign": build_record(EVENT_JSON.replace(b"+", b"\\u002B")),
    "byte order mark": build_record(b"\xef\xbb\xbf" + EVENT_JSON),
    "Schema Registry prefix": build_record(b"\0\0\0\0{" + EVENT_JSON),
    "nested in Payload": build_record(METADATA | {"Payload": PAYLOAD}),
    "nested in data": build_record(METADATA | {"data": PAYLOAD}),
    "nested in Message": build_record(METADATA | {"Message": PAYLOAD}),
    "Metadata object": build_record({"Metadata": METADATA | {"UserId": BORIS}, "Payload": PAYLOAD}),
    "payload as JSON string": build_record(METADATA | {"Payload": json.dumps(PAYLOAD)}),
    "metadata in payload": build_record({"Message": EVENT, "UserId": BORIS}),
    "unrelated Message field": build_record(EVENT | {"Message": "welcome", "Data": [1]}),
    "metadata in headers": build_record(PAYLOAD, build_headers(METADATA)),
    "hyphenated headers": build_record(
        PAYLOAD, build_headers(rename_fields(METADATA, lambda name: separate_words(name, "-")))
    ),
    "CloudEvents binary mode": build_record(
        PAYLOAD, build_headers(rename_fields(CLOUDEVENTS_ATTRIBUTES, lambda name: f"ce_{name}") | TRACING_FIELDS)
    ),
    "CloudEvents structured mode": build_record(
        {"specversion": "1.0", **CLOUDEVENTS_ATTRIBUTES, **TRACING_FIELDS, "data": PAYLOAD}
    ),
    "body overrides headers": build_record(
        EVENT, build_headers({"MessageId": "other", "ce_type": "signed-out", "UserId": BORIS})
    ),
    "headers override .NET defaults": build_record(EVENT | DOTNET_DEFAULT_VALUES, build_headers(METADATA)),
    "duplicate, null and binary headers": build_record(
        PAYLOAD, [("MessageId", b"old"), *build_headers(METADATA), ("MessageId", None), ("x", b"\xff\0")]
    ),
    "time in OccurredAt": build_record(EVENT | {"CreatedAt": "0001-01-01T00:00:00", "OccurredAt": TIMESTAMP}),
    "Guid format D in uppercase": build_record(build_event_with_guid_format(str.upper)),
    "Guid format N": build_record(build_event_with_guid_format(lambda guid: guid.replace("-", ""))),
    "Guid format B": build_record(build_event_with_guid_format(lambda guid: f"{{{guid}}}")),
    "Guid format P": build_record(build_event_with_guid_format(lambda guid: f"({guid.upper()})")),
    "time with Z": build_record(EVENT | {"CreatedAt": "2027-01-04T07:15:30.1234569Z"}),
    "Version as string": build_record(EVENT | {"Version": "1", "SignInMethod": "pin_code"}),
    ".NET type name": build_record(EVENT | {"EventType": "Pin.Identity.UserSignedInKafkaEvent, Pin.Identity"}),
    "out-of-range numbers": build_record(build_json_with_raw_field("Extra", b"[1e999, NaN, %b]" % (b"9" * 5000))),
    "text in cp1251": build_record(build_json_with_raw_field("DeviceDisplayName", '"Ноутбук"'.encode("cp1251"))),
}


@pytest.fixture(autouse=True)
def non_utc_local_time_zone(monkeypatch):
    """Make the tests fail if a timestamp without an offset is read as local time."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize("format_name", RECORDS_BY_FORMAT)
def test_supported_format_decodes_to_same_sign_in(format_name):
    message = decode_record(RECORDS_BY_FORMAT[format_name])
    assert message.error is None
    assert message.warnings == []
    assert message.is_sign_in
    assert message.id == MESSAGE_ID
    assert message.user_id == ANNA
    assert message.anonymous_id == ANONYMOUS_ID
    assert message.signed_in_at == SIGNED_IN_AT
    assert message.correlation_id == CORRELATION_ID
    assert message.traceparent == TRACEPARENT


@pytest.mark.parametrize(
    ("fraction", "expected_microsecond"),
    [
        ("", 0),
        (".9", 900000),
        (".98", 980000),
        (".987", 987000),
        (".9876", 987600),
        (".98765", 987650),
        (".987654", 987654),
        (".9876543", 987654),
    ],
)
def test_timestamp_accepts_any_number_of_fractional_digits(fraction, expected_microsecond):
    message = decode_event(CreatedAt=f"2027-01-04T07:15:30{fraction}Z")
    assert message.signed_in_at == SIGNED_IN_AT.replace(microsecond=expected_microsecond)


def test_timestamp_without_offset_is_utc_and_warning():
    message = decode_event(CreatedAt="2027-01-04 07:15:30.123456")
    assert message.signed_in_at == SIGNED_IN_AT
    (warning,) = message.warnings
    assert "no UTC offset" in warning


@pytest.mark.parametrize("name", ["SignInMethod", "SessionId", "CorrelationId", "traceparent", "Version", "Other"])
@pytest.mark.parametrize(
    "raw_value", [b'"\\u0000"', b'"\\ud800"', b'"\xed\xa0\x80\x1b"', b'{"a": [1]}', b"true", b"1e999"]
)
def test_invalid_optional_field_fails_neither_decoding_nor_logging(name, raw_value, capsys):
    message = decode_record(build_record(build_json_with_raw_field(name, raw_value)))
    assert message.error is None
    assert message.user_id == ANNA
    assert message.signed_in_at == SIGNED_IN_AT
    log_consumed([message])
    for line in capsys.readouterr().out.splitlines():
        assert line.isprintable()
        assert json.loads(line)


INVALID_GUIDS = [
    NIL_GUID,
    "",
    None,
    7,
    [ANNA],
    "1_" + "0" * 30,  # `uuid.UUID` accepts this value and the next.
    f"urn:uuid:{ANNA}",
    f"{{{ANNA})",
    f"{ANNA}\n",
    "\0",
]


@pytest.mark.parametrize("value", INVALID_GUIDS)
def test_invalid_user_id_is_error(value):
    assert decode_event(UserId=value).error.code == "invalid-user-id"


@pytest.mark.parametrize("value", INVALID_GUIDS)
def test_invalid_anonymous_id_is_ignored(value):
    message = decode_event(AnonymousId=value)
    assert message.error is None
    assert message.anonymous_id is None


@pytest.mark.parametrize(
    "value", ["2027-01-04", "2027-02-30T00:00:00", "9999-12-31T23:59:59-10:00", 1799000000, "\ud800"]
)
def test_invalid_timestamp_is_error(value):
    assert decode_event(CreatedAt=value).error.code == "invalid-time"


@pytest.mark.parametrize("value", [None, "", " ", NIL_GUID, "x" * 201, "a\0", "\ud800", {}])
def test_message_id_is_derived_from_record_value_when_invalid(value):
    message = decode_event(MessageId=value, Extra=1)
    assert message.error is None
    assert len(message.warnings) == 1
    assert decode_event(MessageId=value, Extra=1).id == message.id
    assert decode_event(MessageId=value, Extra=2).id != message.id


def test_message_id_can_be_any_printable_text():
    assert decode_event(MessageId="заказ 7").id == "заказ 7"


@pytest.mark.parametrize(("name", "value"), [("Version", 2), ("Version", 0), ("SignInMethod", "Passkey")])
def test_unknown_version_or_sign_in_method_is_warning(name, value):
    message = decode_event(**{name: value})
    assert message.error is None
    (warning,) = message.warnings
    assert name in warning


def test_other_event_type_requires_no_user_id():
    message = decode_record(build_record({"EventType": "pin.identity.user-signed-out"}))
    assert message.error is None
    assert not message.is_sign_in


def test_excessively_nested_json_is_error():
    depth = 400_000  # The record is still below the default size limit of a broker.
    message = decode_record(build_record(build_json_with_raw_field("Extra", b"[" * depth + b"]" * depth)))
    assert "too deeply" in message.error.reason


def replace_byte(index, replacement):
    return EVENT_JSON[:index] + replacement + EVENT_JSON[index + 1 :]


envelope_field_names = ["Payload", "Metadata", "data_base64", "messageType", "specversion", "id", "time"]
field_names = st.sampled_from([*EVENT, "OccurredAt", "SessionId", *envelope_field_names])
strings = st.text(st.characters(exclude_categories=())) | st.sampled_from([MESSAGE_ID, TIMESTAMP, TRACEPARENT])
json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | strings,
    lambda children: st.lists(children) | st.dictionaries(field_names, children),
    max_leaves=10,
)
corrupted_json = st.builds(replace_byte, st.integers(0, len(EVENT_JSON)), st.binary())
modified_events = st.dictionaries(field_names, json_values).map(lambda overrides: EVENT | overrides)


@settings(max_examples=300)
@given(
    value=st.none() | st.binary() | corrupted_json | modified_events,
    headers=st.lists(st.tuples(field_names, st.none() | st.binary())),
)
def test_any_record_decodes_to_error_or_complete_message_with_printable_text(value, headers):
    message = decode_record(build_record(value, headers))
    logged_texts = [message.id, message.correlation_id, message.session_id, message.sign_in_method, *message.warnings]
    logged_texts += [message.event_type, message.skip_reason]
    if message.error:
        logged_texts += [message.error.code, message.error.reason]
    elif message.is_sign_in:
        assert message.user_id is not None
        assert message.signed_in_at is not None
    for text in filter(None, logged_texts):
        assert text.isprintable()
