"""The relay's loop. One transaction takes the lock, reads the oldest rows, and deletes the acknowledged ones."""

import time
from contextlib import closing
from typing import NamedTuple

import psycopg
from kafka.errors import KafkaError

from relay import queries, telemetry
from relay.batch import BatchPublisher
from relay.brokers import BrokerConnections
from relay.delivery import TopicDelivery
from relay.duty_cycle import DutyCycleLimiter
from relay.held_rows import release_unblocked_rows
from relay.monitor import OutboxMonitor
from relay.publisher import Publisher
from relay.settings import RelaySettings
from runtime.escaping import escape_unprintable
from runtime.kafka.settings import KafkaSettings
from runtime.telemetry.logs import log_event
from runtime.worker import Worker
from sql.database import Database

MIN_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 5
MIN_POLL_INTERVAL_SECONDS = 0.001
MAX_POLL_INTERVAL_SECONDS = 0.1
POLL_INTERVAL_PER_IDLE_SECOND = 0.02
IDLE_THRESHOLD_SECONDS = 1
RELEASE_INTERVAL_SECONDS = 1
# With the monitor's share, an idle relay keeps the database busy for less than a tenth of the time.
MAX_POLL_BUSY_FRACTION = 0.05
MAX_RELEASE_BUSY_FRACTION = 0.01
MMAP_THRESHOLD_BYTES = 30 << 20


class TopicBackoff(NamedTuple):
    retry_at: float
    delay_seconds: float


class Relay:
    def __init__(self, database: Database, publisher: Publisher) -> None:
        self._database = database
        self._publisher = publisher
        self._batch_publisher = BatchPublisher(publisher)
        self._backoff_by_topic: dict[str, TopicBackoff] = {}
        self._last_publish_time = 0.0
        self._next_release_time = 0.0
        self._poll_duty_cycle = DutyCycleLimiter(MAX_POLL_BUSY_FRACTION)
        self._release_duty_cycle = DutyCycleLimiter(MAX_RELEASE_BUSY_FRACTION)

    def run_once(self) -> float | None:
        """Publish one batch, or wait for an interval that grows with the time since the last one."""
        if time.monotonic() >= self._next_release_time:
            self._release_unblocked_rows()
        if self.publish_batch():
            self._last_publish_time = time.monotonic()
            return None
        idle_seconds = time.monotonic() - self._last_publish_time
        interval_seconds = min(MAX_POLL_INTERVAL_SECONDS, idle_seconds * POLL_INTERVAL_PER_IDLE_SECOND)
        if idle_seconds > IDLE_THRESHOLD_SECONDS:
            interval_seconds = max(interval_seconds, self._poll_duty_cycle.get_delay_seconds())
        if interval_seconds > MAX_POLL_INTERVAL_SECONDS:
            return interval_seconds  # The worker waits, so that it can respond to a shutdown request.
        time.sleep(max(MIN_POLL_INTERVAL_SECONDS, interval_seconds))
        return None

    def publish_batch(self) -> bool:
        """Return whether any row was read."""
        last_ids_by_topic = self._find_ready_topics()
        if not last_ids_by_topic:
            return False
        with self._database.begin_transaction() as connection:
            if not queries.try_acquire_relay_lock(connection):
                self._last_publish_time = 0  # Another relay is active, so poll at the maximum interval.
                return False
            deliveries = self._batch_publisher.publish_batch(connection, last_ids_by_topic)
        for delivery in deliveries:
            self._record_delivery_result(delivery)
        return bool(deliveries)

    def _release_unblocked_rows(self) -> None:
        with self._database.begin_transaction() as connection, self._release_duty_cycle.measure_query():
            released_count = release_unblocked_rows(connection) if queries.try_acquire_relay_lock(connection) else 0
        if released_count:
            log_event("info", "held-rows-released", count=released_count)
        else:
            delay_seconds = max(RELEASE_INTERVAL_SECONDS, self._release_duty_cycle.get_delay_seconds())
            self._next_release_time = time.monotonic() + delay_seconds

    def _find_ready_topics(self) -> dict[str, int]:
        """Return the highest id of each topic that has rows, is not backing off, and has known partition leaders."""
        with self._database.use_connection() as connection, self._poll_duty_cycle.measure_query():
            last_ids_by_topic = queries.find_pending_topics(connection)
        self._backoff_by_topic = {
            topic: backoff for topic, backoff in self._backoff_by_topic.items() if topic in last_ids_by_topic
        }
        now = time.monotonic()
        delayed_topics = {topic for topic, backoff in self._backoff_by_topic.items() if backoff.retry_at > now}
        due_topics = [topic for topic in last_ids_by_topic if topic not in delayed_topics]
        errors_by_topic = self._publisher.refresh_leaders(due_topics)
        for topic, error in errors_by_topic.items():
            self._back_off_topic(topic, error)
        return {topic: last_ids_by_topic[topic] for topic in due_topics if topic not in errors_by_topic}

    def _record_delivery_result(self, delivery: TopicDelivery) -> None:
        telemetry.record_delivery(delivery)
        if delivery.retriable_error:
            self._back_off_topic(delivery.topic, delivery.retriable_error)
        elif self._backoff_by_topic.pop(delivery.topic, None):
            log_event("info", "topic-unblocked", topic=delivery.topic)

    def _back_off_topic(self, topic: str, error: str) -> None:
        previous = self._backoff_by_topic.get(topic)
        delay_seconds = min(MAX_BACKOFF_SECONDS, 2 * previous.delay_seconds) if previous else MIN_BACKOFF_SECONDS
        self._backoff_by_topic[topic] = TopicBackoff(
            retry_at=time.monotonic() + delay_seconds, delay_seconds=delay_seconds
        )
        log_event("warning", "topic-blocked", topic=topic, error=escape_unprintable(error), seconds=delay_seconds)


def _raise_malloc_mmap_threshold() -> None:
    """Make glibc reuse batch buffers instead of unmapping them, which costs a quarter of the relay's CPU time.

    glibc raises `M_MMAP_THRESHOLD` to the size of the largest mapped block that has been freed.
    """
    bytes(MMAP_THRESHOLD_BYTES)


def run_relay(settings: RelaySettings, kafka_settings: KafkaSettings) -> None:
    _raise_malloc_mmap_threshold()
    monitor = OutboxMonitor(Database(settings.database_url, "relay-probe", response_timeout_seconds=5))
    telemetry.register_outbox_gauges(monitor)
    brokers = BrokerConnections(kafka_settings)
    worker = Worker(
        "relay",
        settings,
        retriable_errors=(psycopg.Error, KafkaError),
        max_backoff_seconds=MAX_BACKOFF_SECONDS,
        on_idle=brokers.wait_idle,
    )
    worker.add_readiness_probe("postgresql", monitor.refresh_stats)
    worker.add_readiness_probe("kafka", BrokerConnections(kafka_settings).check_connection)
    with closing(brokers), closing(Database(settings.database_url, "relay")) as database:
        publisher = Publisher(brokers, kafka_settings.kafka_prefix, settings.kafka_compression)
        worker.run_process(Relay(database, publisher).run_once)
