"""Outbox rows whose payload is a sequence number, and assertions about the records that the relay publishes."""


def insert_numbered_rows(db, topic, count, key_count=50, start=0, payload_bytes=0):
    """Insert `count` rows numbered from `start`, and return the next unused number.

    Spaces pad each payload to at least `payload_bytes`.
    """
    next_number = start + count
    db.execute(
        "INSERT INTO outbox (topic, key, payload) "
        "SELECT %s, (n %% %s)::text::bytea, format('%%*s', %s::int, n)::bytea "
        "FROM generate_series(%s::int, %s::int) n",
        topic,
        key_count,
        payload_bytes,
        start,
        next_number - 1,
    )
    return next_number


def assert_ordered_and_get_unique_numbers(records):
    """Assert the relay's guarantees for order and duplicates, and return the set of published numbers."""
    assert_duplicates_identical(records)
    assert_ordered_per_key(records)
    return {int(record.value) for record in records}


def assert_duplicates_identical(records):
    """Assert that records with the same number have the same partition, key and headers."""
    originals = {}
    for record in records:
        original = originals.setdefault(record.value, record)
        if original is not record:
            assert record._replace(offset=original.offset) == original


def assert_ordered_per_key(records):
    """Assert that the numbers of each key increase, ignoring duplicates."""
    seen_numbers = set()
    last_number_by_key = {}
    for record in records:
        number = int(record.value)
        if number in seen_numbers:
            continue
        last_number = last_number_by_key.get(record.key, -1)
        assert number > last_number, f"row {number} of key {record.key} was published after row {last_number}"
        seen_numbers.add(number)
        last_number_by_key[record.key] = number


def assert_topic_has_rows_in_order(kafka_client, topic, row_count):
    """Assert that `topic` has rows 0 to `row_count - 1` once each, in order per key."""
    records = kafka_client.read_topic(topic)
    assert assert_ordered_and_get_unique_numbers(records) == set(range(row_count))
    assert len(records) == row_count
