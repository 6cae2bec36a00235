"""Trace propagation. A span is identified by its W3C `traceparent`, so propagation needs no exporter."""

import os
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Literal

from runtime.errors import ConfigurationError

if TYPE_CHECKING:
    from runtime.telemetry.otlp import SpanExporter

type SpanKindName = Literal["INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER"]

# Version, trace id, parent span id and flags.
_TRACEPARENT_PATTERN = re.compile(r"(?!ff)[0-9a-f]{2}-((?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})")
_TRACESTATE_PATTERN = re.compile(r"[\x20-\x7e]{1,512}")
_TRACE_ID_SLICE = slice(3, 35)

_exporter: SpanExporter | None = None


def is_export_enabled() -> bool:
    """Return whether the standard `OTEL_*` settings name a collector and leave exporting on."""
    is_sdk_disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    is_exporter_disabled = os.environ.get("OTEL_TRACES_EXPORTER") == "none"
    return bool(_get_otlp_setting("ENDPOINT")) and not is_sdk_disabled and not is_exporter_disabled


def validate_otlp_settings() -> None:
    """Raises `ConfigurationError` if exporting is enabled with an unsupported protocol."""
    if is_export_enabled() and _get_otlp_setting("PROTOCOL") not in ("", "http/protobuf"):
        raise ConfigurationError(
            "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which collectors serve on port 4318"
        )


def configure_tracing(process_name: str) -> None:
    """Start the exporter if it is enabled. OpenTelemetry is not imported otherwise."""
    global _exporter
    validate_otlp_settings()
    if is_export_enabled():
        from runtime.telemetry.otlp import SpanExporter

        _exporter = SpanExporter(process_name)


def is_exporting() -> bool:
    return _exporter is not None


def parse_traceparent(value: object) -> str | None:
    """Return `value` as a version 00 `traceparent`, or None if it is not valid."""
    if not isinstance(value, str):
        return None
    match = _TRACEPARENT_PATTERN.match(value.strip().lower())
    return f"00-{match[1]}" if match else None


def parse_tracestate(value: object) -> str | None:
    """Return `value` if it is printable ASCII of up to 512 characters. Its entries are opaque to this service."""
    text = value.strip() if isinstance(value, str) else ""
    return text if _TRACESTATE_PATTERN.fullmatch(text) else None


def get_trace_id(traceparent: str) -> str:
    return traceparent[_TRACE_ID_SLICE]


def generate_traceparent() -> str:
    digits = random.randbytes(24).hex()
    return f"00-{digits[:32]}-{digits[32:]}-01"


def start_spans(
    name: str,
    parents: Sequence[str | None],
    kind: SpanKindName = "INTERNAL",
    attributes: Iterable[Mapping[str, str]] = (),
    tracestates: Iterable[str | None] = (),
) -> AbstractContextManager[list[str]]:
    """Start one span under each parent, or in a new trace where the parent is None.

    The context manager yields the `traceparent` of each span.
    `attributes` and `tracestates` have one item per parent, and are iterated only when exporting.
    """
    if _exporter:
        return _exporter.start_spans(name, parents, kind, attributes, tracestates)
    return nullcontext([parent or generate_traceparent() for parent in parents])


def _get_otlp_setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
