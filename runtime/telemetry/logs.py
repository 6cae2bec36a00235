"""JSON lines on standard output."""

import logging
import sys
import threading
import traceback
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, override

import msgspec

from runtime.escaping import escape_unprintable

MAX_LIBRARY_MESSAGE_LENGTH = 1000

_encoder = msgspec.json.Encoder()
# Unlike a wait for the lock inside `sys.stdout`, a wait for this one lets signal handlers run.
_output_lock = threading.Lock()


def write_log_entries(entries: Sequence[dict[str, Any]]) -> None:
    """Write entries that have `timestamp`, `level` and `event`. The caller must escape untrusted values."""
    lines = _encoder.encode_lines(entries)
    with _output_lock:
        sys.stdout.buffer.write(lines)
        sys.stdout.buffer.flush()


def log_event(level: str, event: str, **fields: Any) -> None:
    write_log_entries([{"timestamp": datetime.now(UTC), "level": level, "event": event, **fields}])


def format_stack_frames(error: BaseException) -> list[str]:
    """Return the traceback without the error's message, which can contain personal data."""
    return [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in traceback.extract_tb(error.__traceback__)]


class JsonLogHandler(logging.Handler):
    """Writes records of the standard `logging` module as `library` events."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        message = escape_unprintable(record.getMessage(), MAX_LIBRARY_MESSAGE_LENGTH)
        fields: dict[str, Any] = {"logger": record.name, "message": message}
        if record.exc_info and (error := record.exc_info[1]):
            fields |= {"error": type(error).__name__, "frames": format_stack_frames(error)}
        log_event(record.levelname.lower(), "library", **fields)


def configure_library_logging() -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[JsonLogHandler()], force=True)
    logging.captureWarnings(True)
