"""The relay's delivery state for one topic, with a simulated broker."""

from hypothesis import given
from hypothesis import strategies as st
from kafka.partitioner import murmur2

from relay.delivery import TopicDelivery, estimate_batch_bytes
from relay.queries import MAX_ROW_BYTES
from relay.records import OutboxRecord

REJECTION_ERROR = "InvalidRecordError"
UNLIMITED_BYTES = 1 << 40


def build_row(row_id, key=None, size=1, is_blocked=False):
    return OutboxRecord(
        id=row_id, topic="orders", key=key, payload=b"", headers_json="{}", size=size, is_blocked=is_blocked
    )


def get_ids(rows):
    return [row.id for row in rows]


def get_parked_ids(delivery):
    return [row.id for rows in delivery.parked.values() for row in rows]


def pop_batches(delivery, max_bytes=UNLIMITED_BYTES):
    """Return the next batch of each partition that has one."""
    partitions = delivery.list_pending_partitions()
    batches = {
        partition: delivery.pop_batch(partition, max_bytes, allow_oversized_row=True) for partition in partitions
    }
    return {partition: rows for partition, rows in batches.items() if rows}


def deliver_rows(rows, rejected_ids=frozenset(), partition_count=1, max_bytes=UNLIMITED_BYTES):
    """Return the final state. The broker rejects every batch that contains one of `rejected_ids`."""
    delivery = TopicDelivery("topic", rows, partition_count)
    while batches := pop_batches(delivery, max_bytes):
        for partition, batch in batches.items():
            if rejected_ids.isdisjoint(get_ids(batch)):
                delivery.mark_acknowledged(batch)
            else:
                delivery.mark_rejected(partition, batch, REJECTION_ERROR)
    return delivery


@given(key=st.binary(), partition_count=st.integers(1, 100))
def test_partition_of_key_matches_java_partitioner(key, partition_count):
    (partition,) = TopicDelivery("topic", [build_row(1, key)], partition_count).list_pending_partitions()
    assert partition == (murmur2(key) & 0x7FFFFFFF) % partition_count


def test_rows_without_key_are_distributed_by_id():
    batches = pop_batches(TopicDelivery("topic", [build_row(row_id) for row_id in range(4)], partition_count=2))
    assert {partition: get_ids(rows) for partition, rows in batches.items()} == {0: [0, 2], 1: [1, 3]}


def test_rejected_row_is_parked_and_holds_only_later_rows_of_its_key():
    rows = [build_row(1, b"a"), build_row(2, b"a"), build_row(3, b"b"), build_row(4, b"a")]
    delivery = deliver_rows(rows, rejected_ids={2})
    assert get_ids(delivery.published) == [1, 3]
    assert get_ids(delivery.parked[REJECTION_ERROR]) == [2]
    assert get_ids(delivery.held) == [4]
    assert delivery.retriable_error is None


def test_parked_row_without_key_holds_no_other_row():
    delivery = deliver_rows([build_row(1), build_row(2)], rejected_ids={1})
    assert get_ids(delivery.published) == [2]
    assert delivery.held == []


def test_row_blocked_by_previously_parked_row_is_held():
    delivery = deliver_rows([build_row(1, b"a", is_blocked=True), build_row(2, b"b")])
    assert get_ids(delivery.held) == [1]
    assert get_ids(delivery.published) == [2]


def test_oversized_row_is_parked_without_being_sent():
    delivery = deliver_rows([build_row(1, size=MAX_ROW_BYTES + 1), build_row(2, size=MAX_ROW_BYTES)], max_bytes=1)
    assert get_ids(delivery.published) == [2]
    assert get_parked_ids(delivery) == [1]
    (error,) = delivery.parked
    assert f"exceeds the maximum of {MAX_ROW_BYTES} bytes" in error


def test_batch_ends_at_last_row_within_max_bytes():
    rows = [build_row(row_id) for row_id in range(3)]
    delivery = TopicDelivery("topic", rows, partition_count=1)
    assert delivery.pop_batch(0, estimate_batch_bytes(rows[:2]), allow_oversized_row=True) == rows[:2]
    assert delivery.pop_batch(0, UNLIMITED_BYTES, allow_oversized_row=True) == rows[2:]


def test_row_above_max_bytes_is_returned_alone_and_only_when_allowed():
    rows = [build_row(1, size=1000), build_row(2)]
    delivery = TopicDelivery("topic", rows, partition_count=1)
    assert delivery.pop_batch(0, 500, allow_oversized_row=False) == []
    assert delivery.pop_batch(0, 500, allow_oversized_row=True) == rows[:1]


def test_reject_all_rows_parks_first_row_of_each_key_and_holds_the_others():
    rows = [build_row(1, b"a"), build_row(2, b"a"), build_row(3), build_row(4)]
    delivery = TopicDelivery("topic", rows, partition_count=1)
    delivery.reject_all_rows(REJECTION_ERROR)
    assert get_parked_ids(delivery) == [1, 3, 4]
    assert get_ids(delivery.held) == [2]


def test_retriable_failure_stops_only_its_partition():
    delivery = TopicDelivery("topic", [build_row(row_id) for row_id in range(4)], partition_count=2)
    for partition, rows in pop_batches(delivery).items():
        delivery.mark_rejected(partition, rows, REJECTION_ERROR)  # Each partition now has two batches of one row.
    pop_batches(delivery)
    delivery.mark_retriable_failure(0, "NotLeaderForPartitionError")
    assert delivery.list_pending_partitions() == [1]
    assert delivery.retriable_error == "NotLeaderForPartitionError"
    assert get_parked_ids(delivery) == []


@given(
    keys=st.lists(st.sampled_from([b"a", b"b", b"c"]), max_size=20),
    rejected_ids=st.sets(st.integers(0, 19), max_size=4),
    partition_count=st.integers(1, 3),
    max_bytes=st.integers(0, 600),
)
def test_each_key_is_published_in_order_until_its_first_rejected_row(keys, rejected_ids, partition_count, max_bytes):
    rows = [build_row(row_id, key) for row_id, key in enumerate(keys)]
    delivery = deliver_rows(rows, rejected_ids, partition_count, max_bytes)
    for key in set(keys):
        ids = [row.id for row in rows if row.key == key]
        rejected_index = next((index for index, row_id in enumerate(ids) if row_id in rejected_ids), len(ids))
        assert [row.id for row in delivery.published if row.key == key] == ids[:rejected_index]
        assert [row_id for row_id in get_parked_ids(delivery) if row_id in ids] == ids[rejected_index:][:1]
        assert [row.id for row in delivery.held if row.key == key] == ids[rejected_index + 1 :]
