"""The parent of an exported span."""

from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from runtime.telemetry.otlp import _build_parent_context


@given(
    trace_id=st.integers(1, 2**128 - 1),
    span_id=st.integers(1, 2**64 - 1),
    flags=st.integers(0, 255),
    tracestate=st.sampled_from([None, "a=1", "a=1, b@c=2", "not a list"]),
)
def test_parent_context_equals_that_of_sdk_propagator(trace_id, span_id, flags, tracestate):
    traceparent = f"00-{trace_id:032x}-{span_id:016x}-{flags:02x}"
    expected = TraceContextTextMapPropagator().extract({"traceparent": traceparent, "tracestate": tracestate or ""})

    actual = _build_parent_context(traceparent, tracestate)

    assert get_current_span(actual).get_span_context() == get_current_span(expected).get_span_context()


def test_span_without_traceparent_has_no_parent():
    assert not get_current_span(_build_parent_context(None, None)).get_span_context().is_valid
