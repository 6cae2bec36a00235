"""Scenarios that trigger the kafka-python faults for which `runtime.kafka.patches` has a workaround.

The patches apply to a whole process, so each scenario runs in a new interpreter and prints its result as JSON:

    python -m tests.runtime.kafka_scenarios patched|unpatched FUNCTION [ARGUMENT]...
"""

import json
import logging
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from logging.handlers import BufferingHandler

from kafka import KafkaAdminClient, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.consumer.fetcher import Fetcher
from kafka.errors import Cancelled, KafkaError
from kafka.net import KafkaNetClient
from kafka.protocol.consumer import IsolationLevel
from kafka.protocol.metadata import ApiVersionsResponse
from kafka.record import MemoryRecords, MemoryRecordsBuilder
from kafka.record.default_records import DefaultRecordBatchBuilder

from runtime.kafka.patches import apply_patches, capture_bootstrap_errors

COMPILE_DELAY_SECONDS = 0.3
BOOTSTRAP_TIMEOUT_MS = 500
POLL_TIMEOUT_MS = 30_000
REJOIN_POLL_TIMEOUT_MS = 3000
LARGE_VALUE_BYTES = 900_000
LARGE_RECORD_COUNT = 40


class InvalidUtf8HeaderName(str):
    """A header name that kafka-python encodes as invalid UTF-8. librdkafka's Python binding cannot write one."""

    def encode(self, *_):
        return b"\xff\0\xed\xa0\x80"


def decode_responses_concurrently():
    """Decode a response on two threads whose decoder compilations overlap. Return each thread's result."""
    encoded = ApiVersionsResponse(version=3, error_code=0, api_keys=[], throttle_time_ms=7).encode()
    schema = ApiVersionsResponse._struct
    emit_decoder = schema.emit_decode_from

    def emit_decoder_slowly(*arguments, **options):
        time.sleep(COMPILE_DELAY_SECONDS)
        emit_decoder(*arguments, **options)

    def decode_after_delay(delay_seconds):
        time.sleep(delay_seconds)
        try:
            response = ApiVersionsResponse.decode(encoded, version=3)
            return "decoded" if response.throttle_time_ms == 7 else "incorrect value"
        except Exception as error:
            return type(error).__name__

    schema.emit_decode_from = emit_decoder_slowly
    with ThreadPoolExecutor(2) as executor:
        return list(executor.map(decode_after_delay, [0, COMPILE_DELAY_SECONDS / 2]))


def read_batch_with_invalid_header_name():
    """Read three records, of which the second has the invalid name. Return their values, and the error if any."""
    builder = MemoryRecordsBuilder(magic=2, compression_type=0, batch_size=1024)
    builder.append(timestamp=0, key=None, value=b"first")
    builder.append(timestamp=0, key=None, value=b"second", headers=[(InvalidUtf8HeaderName(), b"v")])
    builder.append(timestamp=0, key=None, value=b"third")
    builder.close()
    values = []
    try:
        for record in MemoryRecords(bytes(builder.buffer())).next_batch():
            values.append(record.value.decode())
    except KafkaError as error:
        return {"values": values, "error": type(error).__name__}
    return {"values": values, "error": None}


def measure_peak_bytes_of_compressed_batch(codec):
    """Return the peak memory allocation while the records of one large batch are read and dropped."""
    compression_type = getattr(DefaultRecordBatchBuilder, f"CODEC_{codec.upper()}")
    builder = MemoryRecordsBuilder(magic=2, compression_type=compression_type, batch_size=1 << 30)
    for _ in range(LARGE_RECORD_COUNT):
        builder.append(timestamp=0, key=None, value=bytes(LARGE_VALUE_BYTES))
    builder.close()
    batch = MemoryRecords(bytes(builder.buffer())).next_batch()
    tracemalloc.start()
    assert [len(record.value) for record in batch] == [LARGE_VALUE_BYTES] * LARGE_RECORD_COUNT
    _current_bytes, peak_bytes = tracemalloc.get_traced_memory()
    return peak_bytes


class _ControlBatchBuilder(DefaultRecordBatchBuilder):
    def _get_attributes(self, *arguments):
        return super()._get_attributes(*arguments) | self.CONTROL_MASK


def read_empty_control_batch():
    """Read a transaction marker whose record was removed, as compaction does. Return the error, if any."""
    builder = _ControlBatchBuilder(
        magic=2,
        compression_type=0,
        is_transactional=True,
        producer_id=1,
        producer_epoch=0,
        base_sequence=0,
        batch_size=1024,
    )
    records = MemoryRecords(bytes(builder.build()))
    try:
        Fetcher.PartitionRecords(
            0, TopicPartition("topic", 0), records, isolation_level=IsolationLevel.READ_COMMITTED
        ).take()
    except RuntimeError as error:
        return str(error)
    return None


def count_records_per_poll(bootstrap_servers, topic):
    """Read the `LARGE_RECORD_COUNT` records of partition 0, and return the number that each poll returned."""
    partition = TopicPartition(topic, 0)
    record_counts = []
    with closing(KafkaConsumer(bootstrap_servers=bootstrap_servers, auto_offset_reset="earliest")) as consumer:
        consumer.assign([partition])
        while sum(record_counts) < LARGE_RECORD_COUNT:
            record_counts.append(len(consumer.poll(POLL_TIMEOUT_MS)[partition]))
    return record_counts


def get_leader_epoch_after_empty_fetch(bootstrap_servers, topic):
    """Seek past the only record of partition 0 with leader epoch 0, and return the epoch after a fetch."""
    partition = TopicPartition(topic, 0)
    with closing(KafkaConsumer(bootstrap_servers=bootstrap_servers, fetch_max_wait_ms=10)) as consumer:
        consumer.assign([partition])
        consumer._subscription.seek(partition, OffsetAndMetadata(1, "", 0))
        while consumer.highwater(partition) is None:
            consumer.poll(10)
        return consumer._subscription.assignment[partition].position.leader_epoch


def count_assigned_partitions_after_interrupted_join(bootstrap_servers, topic):
    """Add a second partition to `topic`, and let the poll that starts the resulting join time out."""
    with (
        closing(
            KafkaConsumer(bootstrap_servers=bootstrap_servers, group_id=topic, enable_auto_commit=False)
        ) as consumer,
        closing(KafkaAdminClient(bootstrap_servers=bootstrap_servers)) as admin,
    ):
        consumer.subscribe([topic])
        consumer.partitions_for_topic(topic)
        while not consumer.assignment():
            consumer.poll(1000)
        admin.create_partitions({topic: 2})
        while len(consumer.partitions_for_topic(topic)) < 2:
            consumer.topics()  # This refreshes the metadata.
        consumer.poll(0)
        while consumer._coordinator._join_task and not consumer._coordinator._join_task.is_done:
            time.sleep(0.01)
        consumer.poll(REJOIN_POLL_TIMEOUT_MS)
        return len(consumer.assignment())


def bootstrap_from_closed_port(address):
    """Return the raised error, and the causes that `capture_bootstrap_errors` collected."""
    client = KafkaNetClient(bootstrap_servers=address)
    with capture_bootstrap_errors() as captured_errors:
        try:
            client.check_version(timeout_ms=BOOTSTRAP_TIMEOUT_MS)
        except KafkaError as error:
            return {"raised": repr(error), "captured": [repr(cause) for cause in captured_errors]}
        finally:
            client.close()
    raise AssertionError(f"the bootstrap from {address} succeeded")


def close_connection_with_requests_in_flight(bootstrap_servers):
    """Return the errors that kafka-python logs for a cancelled Metadata request and FindCoordinator request."""
    consumer = KafkaConsumer(bootstrap_servers=bootstrap_servers, group_id="never-joined", enable_auto_commit=False)
    manager = consumer._client._manager
    handler = BufferingHandler(capacity=1000)
    handler.setLevel(logging.ERROR)
    logging.getLogger("kafka").addHandler(handler)

    async def send_requests_and_close():
        node_id = manager.least_loaded_node()
        await manager.get_connection(node_id)
        futures = [
            manager.call_soon(manager.cluster.refresh_metadata, node_id),
            manager.call_soon(consumer._coordinator._send_group_coordinator_request),
        ]
        # The event loop runs its tasks in order, so the connection closes before either response is read.
        manager.call_soon(manager.close, node_id)
        for future in futures:
            with suppress(Cancelled):
                await future

    manager.run(send_requests_and_close)
    consumer.close()
    return [{"logger": record.name, "message": record.getMessage()} for record in handler.buffer]


if __name__ == "__main__":
    mode, function_name, *arguments = sys.argv[1:]
    if mode == "patched":
        apply_patches()
    print(json.dumps(globals()[function_name](*arguments)))
