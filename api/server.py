"""Runs a Flask application on gunicorn. With gevent workers, a slow or idle client costs a socket, not a thread."""

import gc
import logging
import os
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Any, override

import gevent
from flask import Flask, Response
from gunicorn import util
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger
from gunicorn.workers.base import Worker
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest, multiprocess

from api.auth.tokens import MAX_TOKEN_BYTES
from api.problems import ProblemError
from api.settings import WebSettings
from api.worker import SingleWriteWorker
from runtime.health import BindError, HealthCheck, ReadinessCollector, get_address_family
from runtime.shutdown import TERMINATION_SIGNALS, enforce_shutdown_timeout
from runtime.telemetry.logs import configure_library_logging, log_event
from runtime.telemetry.tracing import configure_tracing, generate_traceparent, get_trace_id, validate_otlp_settings

LISTEN_BACKLOG = 2048
READINESS_METRIC_TIMEOUT_SECONDS = 0.5

_WORKER_STOP_SIGNALS = (*TERMINATION_SIGNALS, signal.SIGQUIT)


class _Logger(Logger):
    @override
    def setup(self, cfg: Any) -> None:
        self.error_log.propagate = True
        self.error_log.addFilter(_redact_invalid_request)

    @override
    def access(self, *_: Any, **__: Any) -> None:
        """The applications write their own log entries."""


def run_server(
    name: str, settings: WebSettings, create_app: Callable[[], Flask], extra_ports: Sequence[int] = ()
) -> None:
    """Serve until SIGTERM or SIGINT. Each worker calls `create_app` after the fork."""
    validate_otlp_settings()  # An invalid setting fails once here, and not in every worker.
    options = {
        "bind": [_bind_socket(settings.host, port) for port in (settings.port, *extra_ports)],
        "workers": settings.workers,
        "worker_class": SingleWriteWorker,
        "worker_connections": 10_000,
        "keepalive": 75,  # Longer than the idle timeout of .NET and most proxies, so that they close first.
        "graceful_timeout": 5,
        "limit_request_field_size": MAX_TOKEN_BYTES + 1024,
        "forwarded_allow_ips": "",  # Nothing depends on the scheme or path prefix that a proxy reports.
        "post_worker_init": _finish_worker_start,
        "when_ready": lambda arbiter: enforce_shutdown_timeout(lambda: arbiter.kill_workers(signal.SIGKILL)),
        "logger_class": _Logger,
        "control_socket_disable": True,
    }

    class Server(BaseApplication):
        @override
        def load_config(self) -> None:
            for option_name, value in options.items():
                self.cfg.set(option_name, value)

        @override
        def load(self) -> Any:
            configure_tracing(name)
            return create_app()

    # A new worker has the master's handlers until it installs its own. It would lose a stop signal, and be killed.
    os.register_at_fork(before=_block_stop_signals, after_in_parent=_unblock_stop_signals)
    util.write_error = _write_problem_response
    enforce_shutdown_timeout()  # gunicorn replaces the signal handlers, so `when_ready` repeats this.
    configure_library_logging()
    log_event("info", "started", process=name, host=settings.host, port=settings.port)
    Server().run()


def render_metrics(check_readiness: HealthCheck) -> Response:
    """Return the metrics of all workers, summed. A slow readiness check counts as failed, and does not delay them."""
    readiness_check = gevent.spawn(check_readiness)
    readiness_check.join(READINESS_METRIC_TIMEOUT_SECONDS)
    registry = CollectorRegistry()
    registry.register(ReadinessCollector(lambda: readiness_check.successful() and not readiness_check.value))
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return Response(generate_latest(registry), content_type=CONTENT_TYPE_PLAIN_0_0_4)


def _block_stop_signals() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _WORKER_STOP_SIGNALS)


def _unblock_stop_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _WORKER_STOP_SIGNALS)


def _finish_worker_start(worker: Worker) -> None:
    # gunicorn reads 20 settings per request through `Config.__getattr__`, which is slow. Attributes take precedence.
    vars(worker.cfg).update({name: setting.get() for name, setting in worker.cfg.settings.items()})
    gc.freeze()
    _unblock_stop_signals()


def _bind_socket(host: str, port: int) -> str:
    """Return a gunicorn address. gunicorn itself would retry a port that is in use for 5 s, and not name the cause."""
    try:
        listener = socket.create_server((host, port), family=get_address_family(host), backlog=LISTEN_BACKLOG)
    except OSError as error:
        raise BindError(host, port, error) from None
    return f"fd://{listener.detach()}"


def _redact_invalid_request(record: logging.LogRecord) -> bool:
    """gunicorn logs the client's IP address and the header that it could not parse, which can be a token."""
    if str(record.msg).startswith("Invalid request"):
        record.msg = "Invalid HTTP request"
        record.args = None
    return True


def _write_problem_response(sock: socket.socket, status_int: int, reason: str, mesg: str) -> None:
    """Replaces gunicorn's response to a request that it cannot parse, which is HTML that echoes the request."""
    response = ProblemError.from_http_status(status_int, reason).build_response(get_trace_id(generate_traceparent()))
    head = f"HTTP/1.1 {status_int} {reason}\r\nConnection: close\r\n{response.headers}"
    util.write_nonblock(sock, head.encode() + response.get_data())
