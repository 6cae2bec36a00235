"""The sign-ins that a chaos run sends, and their expected results."""

import json
import random
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from threading import Event

from confluent_kafka import KafkaError, Message

from consumer.settings import SIGN_IN_TOPIC
from scripts.stack import external_client
from scripts.stack.identity import build_sign_in_event
from tests.chaos.ownership import Ownership

SIGN_INS_PER_SECOND = 2000
SIGN_INS_PER_RATE_CHECK = 100
FLUSH_POLL_INTERVAL_SECONDS = 1

AVERAGE_SIGN_INS_PER_DEVICE = 10
MAX_USERS_PER_DEVICE = 3
# Every tenth device starts without a session.
SESSIONLESS_DEVICE_INTERVAL = 10
# Some sign-ins go to a few hot devices, so that the two consumers contend for the same row locks.
HOT_DEVICE_COUNT = 20
HOT_DEVICE_FRACTION = 0.02
DUPLICATE_FRACTION = 0.01
SIGN_INS_PER_POISON_MESSAGE = 5000

# The sign-in times span this period before the run. The oldest ones are stale for a guest session that starts with it.
SIGN_IN_PERIOD = timedelta(minutes=5, seconds=30)
# A late sign-in is sent after up to this fraction of the whole load, and so after newer ones of its device.
LATE_FRACTION = 0.1
MAX_DELAY_FRACTION = 0.3


@dataclass(frozen=True, kw_only=True)
class _Record:
    key: str
    value: bytes


class SignInLoadGenerator:
    """Sends sign-ins whose `MessageId` values are the numbers in `range(sign_in_count)`, in order of sign-in time."""

    def __init__(self, seed: int, sign_in_count: int) -> None:
        self.sign_in_count = sign_in_count
        self.sent_count = 0
        self.acknowledged_count = 0  # Includes duplicates and poison messages.
        self.delivery_errors: list[KafkaError] = []
        self.expected_ownerships: dict[str, Ownership] = {}  # By anonymous id.
        self.poison_messages: set[bytes] = set()

        self._rng = random.Random(seed)
        self._first_sign_in_at = datetime.now(UTC) - SIGN_IN_PERIOD
        device_count = sign_in_count // AVERAGE_SIGN_INS_PER_DEVICE
        self.anonymous_ids = [self._generate_id() for _ in range(device_count)]
        # The device at index N has 1 to MAX_USERS_PER_DEVICE consecutive users, starting at index N.
        self._user_ids = [self._generate_id() for _ in range(device_count + MAX_USERS_PER_DEVICE - 1)]

    def list_devices_with_session(self) -> list[str]:
        return [value for index, value in enumerate(self.anonymous_ids) if index % SESSIONLESS_DEVICE_INTERVAL]

    def send_sign_ins(self, bootstrap_servers: str, stop_requested: Event) -> None:
        """Return when Kafka has acknowledged or rejected every record, or when `stop_requested` is set."""
        # 0 disables both limits, so that the producer buffers and retries for as long as the broker is unavailable.
        producer = external_client.create_producer(
            bootstrap_servers, message_timeout_ms=0, queue_buffering_max_messages=0
        )
        started_at = time.monotonic()
        for records in self._generate_in_sending_order():
            for record in records:
                producer.produce(SIGN_IN_TOPIC, value=record.value, key=record.key, on_delivery=self._on_delivery)
            if self.sent_count % SIGN_INS_PER_RATE_CHECK == 0:
                producer.poll(0)
                scheduled_at = started_at + self.sent_count / SIGN_INS_PER_SECOND
                time.sleep(max(0, scheduled_at - time.monotonic()))
            if stop_requested.is_set():
                return
            self.sent_count += 1

        while not stop_requested.is_set():
            pending_count = producer.flush(FLUSH_POLL_INTERVAL_SECONDS)
            if pending_count == 0:
                return

    def _on_delivery(self, error: KafkaError | None, _message: Message) -> None:
        if error:
            self.delivery_errors.append(error)
        else:
            self.acknowledged_count += 1

    def _generate_in_sending_order(self) -> Iterator[list[_Record]]:
        """Yield the records of each sign-in."""
        max_delay = int(self.sign_in_count * MAX_DELAY_FRACTION)
        late_records_by_due_number = defaultdict(list)
        for sign_in_number in range(self.sign_in_count):
            records = self._build_records(sign_in_number)
            if self._rng.random() < LATE_FRACTION:
                due_number = min(sign_in_number + self._rng.randrange(max_delay), self.sign_in_count - 1)
                late_records_by_due_number[due_number].append(records)
            else:
                yield records
            yield from late_records_by_due_number.pop(sign_in_number, ())

    def _build_records(self, sign_in_number: int) -> list[_Record]:
        """Return one sign-in, possibly followed by a duplicate and a poison message. Updates the expected results."""
        is_hot_device = self._rng.random() < HOT_DEVICE_FRACTION
        device_index = self._rng.randrange(HOT_DEVICE_COUNT if is_hot_device else len(self.anonymous_ids))
        anonymous_id = self.anonymous_ids[device_index]
        user_count = device_index % MAX_USERS_PER_DEVICE + 1
        user_id = self._user_ids[device_index + self._rng.randrange(user_count)]
        previous = self.expected_ownerships.get(anonymous_id)
        is_shared = previous is not None and (previous.is_shared or previous.owner_id != user_id)
        self.expected_ownerships[anonymous_id] = Ownership(owner_id=user_id, is_shared=is_shared)

        signed_in_at = self._first_sign_in_at + SIGN_IN_PERIOD * (sign_in_number / self.sign_in_count)
        sign_in = build_sign_in_event(anonymous_id, user_id, signed_in_at, MessageId=str(sign_in_number))
        sign_in_record = _Record(key=user_id, value=json.dumps(sign_in).encode())
        records = [sign_in_record]
        if self._rng.random() < DUPLICATE_FRACTION:
            records.append(sign_in_record)
        if sign_in_number % SIGN_INS_PER_POISON_MESSAGE == 0:
            poison_message = b"\xffpoison %d" % sign_in_number
            self.poison_messages.add(poison_message)
            records.append(_Record(key=user_id, value=poison_message))
        return records

    def _generate_id(self) -> str:
        return str(uuid.UUID(int=self._rng.getrandbits(128), version=4))
