"""`/healthz`, `/readyz` and `/metrics` for the processes that are not web applications."""

import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any, NamedTuple, override

import msgspec
from prometheus_client import REGISTRY, MetricsHandler
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from runtime.errors import CommandError

CLIENT_TIMEOUT_SECONDS = 10

# Returns an error message for each failing component. An empty result means healthy.
type HealthCheck = Callable[[], dict[str, str]]


class HealthResponse(NamedTuple):
    body: bytes
    status: HTTPStatus


class BindError(CommandError):
    def __init__(self, host: str, port: int, error: OSError) -> None:
        super().__init__(f"cannot listen on {host}:{port} (UA_HOST, UA_PORT): {error.strerror}")


class ReadinessCollector(Collector):
    """Evaluates `is_ready` on each scrape. A `Gauge` would instead report one stored value per gunicorn worker."""

    def __init__(self, is_ready: Callable[[], bool]) -> None:
        self._is_ready = is_ready

    @override
    def collect(self) -> list[GaugeMetricFamily]:
        return [GaugeMetricFamily("user_activity_ready", "1 if /readyz succeeds, otherwise 0", int(self._is_ready()))]


def get_address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def build_health_response(errors: dict[str, str]) -> HealthResponse:
    body = msgspec.json.encode({"status": "failing" if errors else "ok", "problems": errors})
    return HealthResponse(body=body, status=HTTPStatus.SERVICE_UNAVAILABLE if errors else HTTPStatus.OK)


def start_health_server(host: str, port: int, *, check_liveness: HealthCheck, check_readiness: HealthCheck) -> None:
    """Serve the three paths from a daemon thread. Raises `BindError` if the address cannot be bound."""
    REGISTRY.register(ReadinessCollector(lambda: not check_readiness()))
    checks_by_path = {"/healthz": check_liveness, "/readyz": check_readiness}

    class Handler(MetricsHandler):
        timeout = CLIENT_TIMEOUT_SECONDS

        @override
        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
            elif path in checks_by_path:
                response = build_health_response(checks_by_path[path]())
                self.send_response(response.status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(response.body)
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

    class Server(ThreadingHTTPServer):
        address_family = get_address_family(host)

        @override
        def handle_error(self, *_: Any) -> None:
            """Ignore client disconnects. The default implementation prints the client's IP address."""

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise BindError(host, port, error) from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
