"""The queue of messages whose session is locked, on a simulated clock."""

import json
import math
from types import SimpleNamespace

import pytest

from consumer import deferred as deferred_module
from consumer.decoding import decode_record
from consumer.deferred import (
    MAX_DEFERRED_BYTES,
    MAX_DEFERRED_MESSAGES,
    MAX_RETRY_DELAY_SECONDS,
    MIN_RETRY_DELAY_SECONDS,
    WARNING_DELAY_SECONDS,
    DeferredMessages,
)
from consumer.messages import KafkaRecord

DEVICE_ID = "device"


@pytest.fixture
def deferred(monkeypatch):
    monkeypatch.setattr(deferred_module, "time", SimpleNamespace(monotonic=lambda: 0))
    return DeferredMessages()


def build_message(anonymous_id=DEVICE_ID, age_seconds=0, key=None):
    message = decode_record(KafkaRecord(topic="sign-ins", partition=0, offset=0, key=key, value=b"", headers=[]))
    message.anonymous_id = anonymous_id
    message.read_at_monotonic = -age_seconds
    return message


def test_pop_returns_messages_in_order_and_resets_queue(deferred):
    messages = [build_message(), build_message("other"), build_message(key=bytes(MAX_DEFERRED_BYTES))]
    for message in messages:
        deferred.add_message(message)
    assert deferred.has_device(DEVICE_ID)

    assert deferred.pop_messages() == messages
    assert not deferred.has_device(DEVICE_ID)
    assert not deferred.is_full
    assert deferred.get_seconds_until_retry() == math.inf


def test_message_without_device_blocks_no_other_message(deferred):
    deferred.add_message(build_message(None))
    assert not deferred.has_device(None)


@pytest.mark.parametrize(
    ("age_seconds", "expected_delay"), [(0, MIN_RETRY_DELAY_SECONDS), (1, 0.5), (60, MAX_RETRY_DELAY_SECONDS)]
)
def test_retry_delay_grows_with_message_age(deferred, age_seconds, expected_delay):
    deferred.add_message(build_message(age_seconds=age_seconds))
    assert deferred.get_seconds_until_retry() == expected_delay


@pytest.mark.parametrize(
    ("anonymous_id", "expected_delay"), [(DEVICE_ID, MAX_RETRY_DELAY_SECONDS), ("other", MIN_RETRY_DELAY_SECONDS)]
)
def test_new_message_shortens_retry_delay_only_for_another_device(deferred, anonymous_id, expected_delay):
    deferred.add_message(build_message(age_seconds=60))
    deferred.add_message(build_message(anonymous_id))
    assert deferred.get_seconds_until_retry() == expected_delay


def test_queue_is_full_at_message_limit(deferred):
    message = build_message()
    for _ in range(MAX_DEFERRED_MESSAGES - 1):
        deferred.add_message(message)
    assert not deferred.is_full
    deferred.add_message(message)
    assert deferred.is_full


def test_queue_is_full_at_byte_limit(deferred):
    deferred.add_message(build_message(key=bytes(MAX_DEFERRED_BYTES)))
    assert deferred.is_full


def test_warning_is_logged_once_per_device_after_delay(deferred, capsys):
    deferred.add_message(build_message("recent"))
    for _ in range(2):
        deferred.add_message(build_message(age_seconds=WARNING_DELAY_SECONDS + 1))
        deferred.pop_messages()

    entries = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(entry["event"], entry["AnonymousId"]) for entry in entries] == [("session-locked", DEVICE_ID)]
