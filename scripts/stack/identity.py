"""Sign-in events in the identity service's format. `python -m scripts.stack.identity` creates their topic."""

import json
import uuid
from datetime import UTC, datetime
from typing import Any

from consumer.settings import SIGN_IN_TOPIC
from runtime.kafka.settings import KafkaSettings
from runtime.settings import load_settings
from scripts.topics import create_topics

# The round-trip format of .NET, which has seven fractional digits.
_TIMESTAMP_FORMAT = "%Y-%m-%dT%H:%M:%S.%f0+00:00"


def generate_uuid() -> str:
    return str(uuid.uuid4())


def build_sign_in_event(
    anonymous_id: str | None, user_id: str, signed_in_at: datetime | None = None, **overrides: object
) -> dict[str, object]:
    """Return a valid event with a new `MessageId`. `overrides` replace or add JSON fields."""
    timestamp = (signed_in_at or datetime.now(UTC)).astimezone(UTC).strftime(_TIMESTAMP_FORMAT)
    return {
        "MessageId": generate_uuid(),
        "CreatedAt": timestamp,
        "Version": 1,
        "AggregateId": user_id,
        "AggregateType": "User",
        "UserId": user_id,
        "AnonymousId": anonymous_id,
        "OccurredAt": timestamp,
        "SignInMethod": "Sms",
        "SessionId": generate_uuid(),
        **overrides,
    }


def produce_sign_in_event(producer: Any, topic: str, event: dict[str, object], timeout_seconds: float) -> None:
    """Send `event` through a `KafkaProducer`, with `UserId` as the key, and wait for the acknowledgement."""
    future = producer.send(topic, key=str(event["UserId"]).encode(), value=json.dumps(event).encode())
    future.get(timeout_seconds)


if __name__ == "__main__":
    create_topics(load_settings(KafkaSettings), {SIGN_IN_TOPIC: {}})
