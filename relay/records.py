"""Outbox rows, and their encoding as a Kafka record batch."""

import time
from collections.abc import Sequence
from enum import StrEnum

import msgspec

# aiokafka's builder is compiled. kafka-python's takes 2.4 times as long, which adds a tenth to the time per row.
from aiokafka.record.default_records import DefaultRecordBatchBuilder

RECORD_FORMAT_VERSION = 2
# Upper bound on what a record adds to the size of its row: lengths, attributes, and timestamp and offset deltas.
RECORD_OVERHEAD_BYTES = 24

_UNLIMITED_BATCH_BYTES = 2**31 - 1
_headers_decoder = msgspec.json.Decoder(dict[str, str])


class Compression(StrEnum):
    NONE = "none"
    GZIP = "gzip"
    SNAPPY = "snappy"
    LZ4 = "lz4"
    ZSTD = "zstd"


_CODEC_IDS = {Compression.NONE: 0, Compression.GZIP: 1, Compression.SNAPPY: 2, Compression.LZ4: 3, Compression.ZSTD: 4}


class OutboxRecord(msgspec.Struct, gc=False):
    """A row as `read_oldest_rows` selects it."""

    id: int
    topic: str
    key: bytes | None
    payload: bytes  # Empty if `size` exceeds `MAX_ROW_BYTES`.
    headers_json: str
    size: int
    is_blocked: bool  # An earlier row with the same topic and key is held.

    def decode_headers(self) -> dict[str, str]:
        return _headers_decoder.decode(self.headers_json)


type RowsByTopic = dict[str, list[OutboxRecord]]


def build_record_batch(rows: Sequence[OutboxRecord], compression: Compression) -> bytes:
    """The batch is not compressed if that would enlarge it, so that the size estimate of its rows holds."""
    builder = DefaultRecordBatchBuilder(
        magic=RECORD_FORMAT_VERSION,
        compression_type=_CODEC_IDS[compression],
        is_transactional=False,
        producer_id=-1,
        producer_epoch=-1,
        base_sequence=-1,
        batch_size=_UNLIMITED_BATCH_BYTES,
    )
    timestamp_ms = time.time_ns() // 1_000_000
    for offset_delta, row in enumerate(rows):
        headers = [(name, text.encode()) for name, text in row.decode_headers().items()]
        builder.append(offset_delta, timestamp_ms, row.key, row.payload, headers)
    uncompressed_size = builder.size()
    batch = bytes(builder.build())
    return batch if len(batch) <= uncompressed_size else build_record_batch(rows, Compression.NONE)
