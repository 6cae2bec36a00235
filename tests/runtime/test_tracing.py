"""Span export, observed by an OTLP collector on loopback."""

import socket
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from flask import Flask, request
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from scripts.stack.identity import build_sign_in_event
from tests.support.constants import ANNA, SESSION_LINKED_TOPIC, TRACE_ID, TRACEPARENT
from tests.support.wsgi import serve_app


class ExportedSpan(NamedTuple):
    service_name: str
    name: str
    trace_id: str
    span_id: str
    parent_span_id: str


def parse_spans(request_body):
    for resource_spans in ExportTraceServiceRequest.FromString(request_body).resource_spans:
        attributes = {attribute.key: attribute.value.string_value for attribute in resource_spans.resource.attributes}
        for scope_spans in resource_spans.scope_spans:
            for span in scope_spans.spans:
                yield ExportedSpan(
                    service_name=attributes["service.name"],
                    name=span.name,
                    trace_id=span.trace_id.hex(),
                    span_id=span.span_id.hex(),
                    parent_span_id=span.parent_span_id.hex(),
                )


def get_span_id(traceparent):
    _version, _trace_id, span_id, _flags = traceparent.split("-")
    return span_id


@pytest.fixture
def collector():
    """The `url` of an HTTP server, and the `spans` that it has received."""
    app = Flask(__name__)
    spans = []

    @app.post("/v1/traces")
    def receive_spans():
        spans.extend(parse_spans(request.get_data()))
        return ""

    with serve_app(app) as url:
        yield SimpleNamespace(url=url, spans=spans)


def run_traced_sign_in_and_lookup(harness, collector_url):
    """Link a device and look it up, then stop the processes, which flushes their spans. Return the processes."""
    settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector_url}
    headers = {"traceparent": TRACEPARENT}
    api = harness.start_process("api", **settings)
    processes = [*harness.start_consumer_and_relay(**settings), api.wait_until_ready()]
    (anonymous_id,) = harness.db.insert_guest_sessions(1)
    harness.kafka_client.produce_messages(build_sign_in_event(anonymous_id, ANNA), headers=headers)
    harness.kafka_client.read_topic(SESSION_LINKED_TOPIC, min_record_count=1)
    assert harness.get_link(api, anonymous_id, headers=headers).json()["UserId"] == ANNA
    for process in processes:
        assert process.stop() == 0, process.name
    return processes


def test_trace_propagates_through_consumer_relay_and_api(harness, kafka_client, collector):
    run_traced_sign_in_and_lookup(harness, collector.url)
    assert {span.trace_id for span in collector.spans} == {TRACE_ID}

    names_by_span_id = {span.span_id: span.name for span in collector.spans} | {get_span_id(TRACEPARENT): "caller"}
    edges = [f"{span.service_name}: {names_by_span_id[span.parent_span_id]} > {span.name}" for span in collector.spans]
    assert sorted(edges) == [
        "user-activity-api: GET link > storage",
        "user-activity-api: caller > GET link",
        "user-activity-consumer: caller > consume",
        "user-activity-consumer: consume > process",
        "user-activity-consumer: process > storage",
        "user-activity-relay: process > publish",
    ]
    (record,) = kafka_client.read_topic(SESSION_LINKED_TOPIC)
    published_span_id = get_span_id(record.headers["traceparent"].decode())
    assert names_by_span_id[published_span_id] == "process"


def test_unresponsive_collector_blocks_neither_processing_nor_shutdown(harness):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_collector:
        _, port = unresponsive_collector.getsockname()
        processes = run_traced_sign_in_and_lookup(harness, f"http://127.0.0.1:{port}")
    for process in processes:
        assert process.get_log_entries("retrying", "stuck", "refused") == []


@pytest.mark.parametrize("process_name", ["relay", "api"])
def test_process_rejects_grpc_protocol(harness, collector, process_name):
    completed_process = harness.run_command(
        process_name,
        OTEL_EXPORTER_OTLP_ENDPOINT=collector.url,
        OTEL_EXPORTER_OTLP_PROTOCOL="grpc",
    )
    assert completed_process.returncode == 2
    assert "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf" in completed_process.stderr
