"""An OTLP collector on loopback. It only counts spans, so that the cost of exporting them is what is measured."""

import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any, Self, override

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class SpanCollector(HTTPServer):
    """Serves for the duration of a `with` block."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _ExportHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.span_count = 0

    @override
    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    @override
    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _ExportHandler(BaseHTTPRequestHandler):
    server: SpanCollector

    def do_POST(self) -> None:
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        for resource_spans in request.resource_spans:
            self.server.span_count += sum(len(scope_spans.spans) for scope_spans in resource_spans.scope_spans)
        self.send_response(HTTPStatus.OK)
        self.end_headers()

    @override
    def log_message(self, *_: Any) -> None:
        """Requests are not logged."""
