"""The messages whose session another transaction has locked. They wait here while other devices proceed."""

import time

from consumer.messages import SignInMessage
from runtime.telemetry.logs import log_event

MAX_DEFERRED_MESSAGES = 10_000
MAX_DEFERRED_BYTES = 32 << 20
MIN_RETRY_DELAY_SECONDS = 0.01
MAX_RETRY_DELAY_SECONDS = 1
WARNING_DELAY_SECONDS = 2


class DeferredMessages:
    def __init__(self) -> None:
        self.messages: list[SignInMessage] = []
        self._anonymous_ids: set[str] = set()
        self._byte_count = 0
        self._retry_at = float("inf")
        self._reported_ids: set[str | None] = set()

    @property
    def is_full(self) -> bool:
        return len(self.messages) >= MAX_DEFERRED_MESSAGES or self._byte_count >= MAX_DEFERRED_BYTES

    def get_seconds_until_retry(self) -> float:
        """Return infinity if no message is deferred."""
        return max(0, self._retry_at - time.monotonic())

    def has_device(self, anonymous_id: str | None) -> bool:
        return anonymous_id in self._anonymous_ids

    def add_message(self, message: SignInMessage) -> None:
        """The retry delay grows with the message's age, because most locks last only milliseconds."""
        now = time.monotonic()
        age_seconds = now - message.read_at_monotonic
        if not self.has_device(message.anonymous_id):
            delay_seconds = min(MAX_RETRY_DELAY_SECONDS, max(MIN_RETRY_DELAY_SECONDS, age_seconds / 2))
            self._retry_at = min(self._retry_at, now + delay_seconds)
        if age_seconds > WARNING_DELAY_SECONDS and message.anonymous_id not in self._reported_ids:
            self._reported_ids.add(message.anonymous_id)
            log_event("warning", "session-locked", AnonymousId=message.anonymous_id, MessageId=message.id)
        if message.anonymous_id:
            self._anonymous_ids.add(message.anonymous_id)
        self.messages.append(message)
        self._byte_count += message.record_size

    def pop_messages(self) -> list[SignInMessage]:
        messages, self.messages = self.messages, []
        self._reported_ids &= {message.anonymous_id for message in messages}
        self._anonymous_ids = set()
        self._byte_count = 0
        self._retry_at = float("inf")
        return messages
