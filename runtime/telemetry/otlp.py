"""Span export to an OTLP collector from a background thread. Spans are dropped if the collector is too slow."""

import atexit
import gc
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import override

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import (
    NonRecordingSpan,
    Span,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    TraceState,
    set_span_in_context,
)

FLUSH_TIMEOUT_SECONDS = 2
MAX_QUEUED_SPANS = 10_000  # Enough for one full batch of the consumer or the relay.
# With the default threshold, the garbage collector scans a batch's open spans repeatedly.
GC_THRESHOLD_OBJECTS = 20_000


class _IdentityHashedResource(Resource):
    """The encoder hashes the resource once per span, and `Resource` serializes itself to JSON for each hash."""

    @override
    def __hash__(self) -> int:
        return id(self)


class SpanExporter:
    def __init__(self, process_name: str) -> None:
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD_OBJECTS)
        os.environ.setdefault("OTEL_SERVICE_NAME", f"user-activity-{process_name}")
        os.environ.setdefault("OTEL_BSP_MAX_QUEUE_SIZE", str(MAX_QUEUED_SPANS))
        # The SDK's own exit handler would wait 30 s for an unresponsive collector.
        self._provider = TracerProvider(
            resource=_IdentityHashedResource(Resource.create().attributes), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("user-activity")
        self._exit_requested = threading.Event()
        # The thread starts here because no thread can start during interpreter shutdown.
        self._flush_thread = threading.Thread(target=self._flush_on_exit, daemon=True)
        self._flush_thread.start()
        atexit.register(self._request_flush)

    @contextmanager
    def start_spans(
        self,
        name: str,
        parents: Sequence[str | None],
        kind: str,
        attributes: Iterable[Mapping[str, str]],
        tracestates: Iterable[str | None],
    ) -> Iterator[list[str]]:
        spans = []
        for parent, span_attributes, tracestate in zip_longest(parents, attributes, tracestates):
            parent_context = _build_parent_context(parent, tracestate)
            spans.append(self._tracer.start_span(name, parent_context, SpanKind[kind], span_attributes))
        try:
            yield [_format_traceparent(span) for span in spans]
        except Exception as error:
            for span in spans:
                span.set_status(StatusCode.ERROR, type(error).__name__)  # The message can contain personal data.
            raise
        finally:
            for span in spans:
                span.end()

    def _flush_on_exit(self) -> None:
        self._exit_requested.wait()
        self._provider.shutdown()

    def _request_flush(self) -> None:
        self._exit_requested.set()
        self._flush_thread.join(FLUSH_TIMEOUT_SECONDS)


def _build_parent_context(traceparent: str | None, tracestate: str | None) -> Context:
    """`traceparent` is already validated, which takes most of the time of the SDK's propagator."""
    if traceparent is None:
        return Context()
    _version, trace_id, span_id, flags = traceparent.split("-")
    span_context = SpanContext(
        trace_id=int(trace_id, 16),
        span_id=int(span_id, 16),
        is_remote=True,
        trace_flags=TraceFlags(int(flags, 16)),
        trace_state=TraceState.from_header([tracestate]) if tracestate else None,
    )
    return set_span_in_context(NonRecordingSpan(span_context), Context())


def _format_traceparent(span: Span) -> str:
    context = span.get_span_context()
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
