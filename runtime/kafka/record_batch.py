"""A replacement for kafka-python's record batch reader, which `apply_patches` installs."""

import gzip
import io
from collections.abc import Callable, Iterator
from typing import Any, override

import lz4.frame
import zstandard
from kafka.errors import CorruptRecordError
from kafka.record.default_records import DefaultRecordBatch
from kafka.record.util import decode_varint

READ_AHEAD_BYTES = 256 << 10
MAX_VARINT_BYTES = 10

# Snappy is absent, because it cannot expand its input more than about twentyfold.
_STREAM_OPENERS: dict[int, Callable[[io.BytesIO], Any]] = {
    DefaultRecordBatch.CODEC_GZIP: gzip.open,
    DefaultRecordBatch.CODEC_LZ4: lz4.frame.open,
    DefaultRecordBatch.CODEC_ZSTD: lambda source: zstandard.ZstdDecompressor().stream_reader(
        source, read_across_frames=True
    ),
}


class _LenientBytes(bytearray):
    """A buffer whose slices escape invalid UTF-8 when they are decoded."""

    @override
    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return _LenientBytes(item) if isinstance(index, slice) else item

    @override
    def decode(self, encoding: str = "utf-8", errors: str = "backslashreplace") -> str:
        return super().decode(encoding, errors)


class StreamingRecordBatch(DefaultRecordBatch):  # type: ignore[misc]
    """Fixes two faults of the original.

    It decompresses a whole batch at once, which can take a thousand times the batch's size in memory. And it raises on
    a header name that is not UTF-8, which brokers accept, and cannot read past that record.
    """

    _buffer: bytearray
    _pos: int

    def __iter__(self) -> Iterator[Any]:
        if self.compression_type in _STREAM_OPENERS:
            return self._iterate_streaming()
        super().__iter__()
        return iter(self._read_record, None)

    def _iterate_streaming(self) -> Iterator[Any]:
        compressed = io.BytesIO(self._buffer[self._pos :])
        self._buffer, self._pos = bytearray(), 0
        with _STREAM_OPENERS[self.compression_type](compressed) as stream:
            for _ in range(self._num_records):
                self._fill_buffer(stream, MAX_VARINT_BYTES)
                record_size, _ = decode_varint(self._buffer, self._pos)
                self._fill_buffer(stream, MAX_VARINT_BYTES + record_size)
                yield self._read_record()

    def _fill_buffer(self, stream: Any, min_bytes: int) -> None:
        if len(self._buffer) - self._pos < min_bytes:
            self._buffer = self._buffer[self._pos :] + stream.read(min_bytes + READ_AHEAD_BYTES)
            self._pos = 0

    def _read_record(self) -> Any:
        """Return None after the last record."""
        try:
            return next(self, None)
        except CorruptRecordError:
            # A failed read does not advance the position, so this reads the same record.
            self._buffer = _LenientBytes(self._buffer)
            return next(self, None)
