"""The encoding of outbox rows, and the size of the produce requests that carry them."""

import json
import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kafka.record.default_records import DefaultRecordBatch

from relay.delivery import TopicDelivery, estimate_batch_bytes
from relay.publisher import MAX_REQUEST_BYTES, PartitionQueue, Publisher
from relay.records import Compression, OutboxRecord, build_record_batch

BATCH_HEADER_BYTES = 61
MAX_TOPIC_NAME_LENGTH = 249
# Does not compress, so a codec can only enlarge it.
RANDOM_BYTES = random.Random(1).randbytes(MAX_REQUEST_BYTES + 1000)


def build_row(key=None, payload=b"", headers=(), row_id=0):
    """Return a row with the `size` that `read_oldest_rows` selects. The JSON has the spacing of a `jsonb` value."""
    headers_json = json.dumps(dict(headers), ensure_ascii=False)
    size = len(key or b"") + len(payload) + len(headers_json.encode())
    return OutboxRecord(
        id=row_id, topic="orders", key=key, payload=payload, headers_json=headers_json, size=size, is_blocked=False
    )


ROWS = st.builds(
    build_row,
    key=st.none() | st.binary(),
    payload=st.binary(),
    headers=st.dictionaries(st.text(), st.text(), max_size=3),
)
PAYLOAD_SIZES = st.integers(0, len(RANDOM_BYTES)) | st.integers(MAX_REQUEST_BYTES - 1000, len(RANDOM_BYTES))


def encode_request(request, api_version):
    request.API_VERSION = api_version
    request.with_header(correlation_id=1, client_id="user-activity")
    return request.encode(header=True, framed=True)


@given(rows=st.lists(ROWS, min_size=1, max_size=4), compression=st.sampled_from(Compression))
def test_record_batch_decodes_to_its_rows(rows, compression):
    batch = DefaultRecordBatch(build_record_batch(rows, compression))
    assert batch.validate_crc()
    decoded = [(record.key, record.value, {name: text.decode() for name, text in record.headers}) for record in batch]
    assert decoded == [(row.key, row.payload, row.decode_headers()) for row in rows]


@pytest.mark.parametrize("compression", Compression)
def test_record_batch_uses_codec_unless_it_enlarges_batch(compression):
    compressible_batch = DefaultRecordBatch(build_record_batch([build_row(payload=bytes(1000))], compression))
    random_batch = DefaultRecordBatch(build_record_batch([build_row(payload=RANDOM_BYTES[:1000])], compression))
    assert compressible_batch.compression_type == getattr(DefaultRecordBatch, f"CODEC_{compression.name}")
    assert random_batch.compression_type == DefaultRecordBatch.CODEC_NONE


@given(rows=st.lists(ROWS, min_size=1, max_size=4), compression=st.sampled_from(Compression))
@example(rows=[build_row()] * 10_000, compression=Compression.NONE)
@example(
    rows=[build_row(bytes(2 << 20), bytes(2 << 20), {"я" * (1 << 20): "v" * (2 << 20)})], compression=Compression.NONE
)
@example(rows=[build_row(headers={f"{index:9000}": "v" * 9000 for index in range(100)})], compression=Compression.NONE)
def test_size_estimate_is_an_upper_bound_of_encoded_records(rows, compression):
    assert len(build_record_batch(rows, compression)) - BATCH_HEADER_BYTES <= estimate_batch_bytes(rows)


@pytest.mark.parametrize("api_version", [3, 9])
@settings(max_examples=30)
@given(
    payload_sizes=st.lists(PAYLOAD_SIZES, max_size=4),
    small_row_count=st.sampled_from([1, 500]),
    topic_count=st.sampled_from([1, 3, 200]),
    partition_count=st.integers(1, 3),
    compression=st.sampled_from([Compression.NONE, Compression.SNAPPY, Compression.LZ4]),
)
def test_produce_request_exceeds_limit_only_for_a_single_row(
    api_version, payload_sizes, small_row_count, topic_count, partition_count, compression
):
    sizes = payload_sizes + [2000] * small_row_count
    rows = [build_row(payload=RANDOM_BYTES[:size], row_id=row_id) for row_id, size in enumerate(sizes)]
    deliveries = [
        TopicDelivery(f"{index:0{MAX_TOPIC_NAME_LENGTH}}", rows[index::topic_count], partition_count)
        for index in range(topic_count)
    ]
    queues = [
        PartitionQueue(delivery, partition)
        for delivery in deliveries
        for partition in delivery.list_pending_partitions()
    ]
    publisher = Publisher(brokers=None, topic_prefix="", compression=compression)

    sent_ids = []
    while batches := publisher._collect_batches(
        [queue for queue in queues if queue.delivery.has_rows(queue.partition)]
    ):
        request_ids = [row.id for batch in batches for row in batch.rows]
        if len(request_ids) > 1:
            assert len(encode_request(publisher._build_produce_request(batches), api_version)) <= MAX_REQUEST_BYTES
        sent_ids += request_ids
    assert sorted(sent_ids) == list(range(len(rows)))
