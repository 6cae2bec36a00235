"""Publishes one batch: the rows that one transaction reads, sends to Kafka and deletes.

A large batch is read in pages. While Kafka appends one page, a second thread deletes it and reads the next. That work
is kept only if every row of the page was acknowledged, so no row is sent before an earlier one has its result.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from relay import queries
from relay.delivery import TopicDelivery
from relay.publisher import Publisher
from relay.queries import IdRange
from relay.records import RowsByTopic
from runtime.escaping import escape_unprintable
from sql.connection import Connection

MAX_BATCH_ROWS = 10_000
MAX_BATCH_BYTES = 8 << 20
MAX_PAGE_COUNT = 4
MAX_PAGE_ROWS = MAX_BATCH_ROWS // MAX_PAGE_COUNT
MAX_PAGE_BYTES = MAX_BATCH_BYTES // MAX_PAGE_COUNT
MAX_TOPICS_PER_PAGE = 250
# Together with one request timeout, this stays under the 30 s after which PostgreSQL ends an idle transaction.
PUBLISH_TIME_LIMIT_SECONDS = 5


class PageReader:
    """Reads the pages of one batch, while the caller holds the relay lock.

    A topic's first page starts at its lowest id, which requires scanning the index entries of deleted rows. A later
    page continues after the previous one, so it skips a lower id that has committed since. The next row of that key
    must then be skipped too. It was written after that commit, so its id is above the topic's in `last_ids_by_topic`.
    """

    def __init__(self, connection: Connection, last_ids_by_topic: dict[str, int]) -> None:
        """`last_ids_by_topic` must be read before the first page."""
        self._connection = connection
        self._last_ids_by_topic = last_ids_by_topic
        self._unread_ranges = [IdRange(topic) for topic in last_ids_by_topic]
        random.shuffle(self._unread_ranges)  # A fixed order could starve the last topics.
        self._remaining_pages = MAX_PAGE_COUNT
        self._remaining_bytes = MAX_BATCH_BYTES

    @property
    def has_next_page(self) -> bool:
        return bool(self._unread_ranges) and self._remaining_pages > 0 and self._remaining_bytes > 0

    def read_page(self) -> RowsByTopic:
        """Give the next topics equal shares of a page. Those that have more rows go to the end of the queue."""
        if not self.has_next_page:
            return {}
        ranges = self._unread_ranges[:MAX_TOPICS_PER_PAGE]
        del self._unread_ranges[:MAX_TOPICS_PER_PAGE]
        max_bytes = min(MAX_PAGE_BYTES, self._remaining_bytes)
        page = queries.read_oldest_rows(
            self._connection, ranges, max_rows_per_range=MAX_PAGE_ROWS // len(ranges), max_bytes=max_bytes
        )
        byte_count = sum([row.size for rows in page.values() for row in rows])
        self._remaining_pages -= 1
        self._remaining_bytes -= byte_count
        if byte_count >= max_bytes:
            self._unread_ranges += [id_range for id_range in ranges if id_range.topic not in page]
        for topic, rows in page.items():
            last_id = self._last_ids_by_topic[topic]
            if rows[-1].id < last_id:
                self._unread_ranges.append(IdRange(topic=topic, min_id=rows[-1].id + 1, max_id=last_id))
        return page


class BatchPublisher:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._database_executor = ThreadPoolExecutor(1)

    def publish_batch(self, connection: Connection, last_ids_by_topic: dict[str, int]) -> list[TopicDelivery]:
        """Return a result for each topic of each page. The caller must hold the relay lock, and then commit."""
        reader = PageReader(connection, last_ids_by_topic)
        page = reader.read_page()
        deadline = time.monotonic() + PUBLISH_TIME_LIMIT_SECONDS
        if not reader.has_next_page:
            deliveries = self._publisher.publish_rows(page, deadline)
            _store_results(connection, deliveries)
            return deliveries

        all_deliveries = []
        while page:
            future = self._database_executor.submit(_delete_page_and_read_next, connection, page, reader)
            try:
                deliveries = self._publisher.publish_rows(page, deadline)
            finally:
                next_page = future.result()
            all_deliveries += deliveries
            if sum(len(delivery.published) for delivery in deliveries) < _count_rows(page):
                connection.execute("ROLLBACK TO before_page")
                _store_results(connection, deliveries)
                break
            page = next_page
        return all_deliveries


def _delete_page_and_read_next(connection: Connection, page: RowsByTopic, reader: PageReader) -> RowsByTopic:
    connection.execute("SAVEPOINT before_page")
    queries.delete_rows(connection, page)
    return reader.read_page()


def _store_results(connection: Connection, deliveries: list[TopicDelivery]) -> None:
    queries.delete_rows(connection, {delivery.topic: delivery.published for delivery in deliveries})
    queries.hold_rows(connection, {delivery.topic: delivery.held for delivery in deliveries})
    for delivery in deliveries:
        for error, rows in delivery.parked.items():
            queries.park_rows(connection, {delivery.topic: rows}, escape_unprintable(error))


def _count_rows(page: RowsByTopic) -> int:
    return sum(map(len, page.values()))
