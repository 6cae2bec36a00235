"""A batch is read in pages, and each page is read while the previous one is published."""

from relay.batch import MAX_BATCH_BYTES, MAX_BATCH_ROWS, MAX_PAGE_BYTES, MAX_PAGE_ROWS, MAX_TOPICS_PER_PAGE, PageReader
from relay.queries import find_pending_topics
from tests.support.in_process_relay import open_relay
from tests.support.outbox import assert_topic_has_rows_in_order, insert_numbered_rows

TOPIC = "orders"


def read_batch(db):
    """Return the rows of one batch."""
    rows = []
    with db.database.begin_transaction() as connection:
        reader = PageReader(connection, find_pending_topics(connection))
        while page := reader.read_page():
            rows += [row for topic_rows in page.values() for row in topic_rows]
    return rows


def test_backlog_gets_the_pages_that_other_topics_do_not_need(db):
    insert_numbered_rows(db, TOPIC, 2 * MAX_BATCH_ROWS)
    other_topics = [f"other{index}" for index in range(MAX_TOPICS_PER_PAGE + 10)]
    db.execute("INSERT INTO outbox (topic, payload) SELECT unnest(%s::text[]), ''", other_topics)

    rows = read_batch(db)

    assert {row.topic for row in rows} == {TOPIC, *other_topics}
    assert 2 * MAX_PAGE_ROWS < len(rows) <= MAX_BATCH_ROWS


def test_batch_exceeds_byte_limit_by_at_most_one_row(db):
    payload_bytes = MAX_PAGE_BYTES + MAX_PAGE_BYTES // 2
    for index in range(10):
        insert_numbered_rows(db, f"topic{index}", 2, payload_bytes=payload_bytes)

    rows = read_batch(db)

    assert sum(row.size for row in rows[:-1]) < MAX_BATCH_BYTES <= sum(row.size for row in rows)
    assert len({row.topic for row in rows}) == len(rows)  # A topic with large rows does not starve the others.


def test_later_page_omits_row_whose_predecessor_committed_after_first_page(db):
    insert_sql = "INSERT INTO outbox (topic, key, payload) VALUES (%s, 'key', %s)"
    with db.connect() as writer_connection, db.database.begin_transaction() as connection:
        writer_connection.execute(insert_sql, [TOPIC, b"first"])
        insert_numbered_rows(db, TOPIC, MAX_PAGE_ROWS + 1)
        reader = PageReader(connection, find_pending_topics(connection))
        reader.read_page()
        writer_connection.commit()
        db.execute(insert_sql, TOPIC, b"second")

        second_page = reader.read_page()

    assert [row.payload for row in second_page[TOPIC]] == [str(MAX_PAGE_ROWS).encode()]
    assert not reader.has_next_page
    assert [row.payload for row in read_batch(db) if row.key == b"key"] == [b"first", b"second"]


def test_rejected_row_ends_batch_and_blocks_its_key_in_the_page_that_was_read_ahead(db, kafka_client):
    kafka_client.create_topics(TOPIC, max_message_bytes=100_000)
    row_count = insert_numbered_rows(db, TOPIC, MAX_PAGE_ROWS + 10)
    db.insert_outbox_row(TOPIC, b"key", bytes(200_000))
    row_count = insert_numbered_rows(db, TOPIC, MAX_PAGE_ROWS, start=row_count)
    db.insert_outbox_row(TOPIC, b"key", b"blocked")

    with open_relay(db, kafka_client) as relay:
        relay.run_until("only held rows to remain", lambda: not db.count_rows("outbox WHERE NOT held"))

    assert db.count_rows("outbox") == 2
    assert_topic_has_rows_in_order(kafka_client, TOPIC, row_count)
