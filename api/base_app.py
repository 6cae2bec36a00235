"""What the two Flask applications share: instrumentation, error handling, health checks and the OpenAPI document."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus
from importlib.resources import files
from typing import Any, override
from wsgiref.types import WSGIEnvironment

import msgspec
from flask import Flask, Request, Response, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed
from werkzeug.routing import MapAdapter

from api.problems import InternalError, ProblemError
from runtime.errors import format_error
from runtime.escaping import escape_unprintable
from runtime.health import HealthCheck, build_health_response
from runtime.telemetry.logs import format_stack_frames, log_event
from runtime.telemetry.tracing import (
    generate_traceparent,
    get_trace_id,
    parse_traceparent,
    parse_tracestate,
    start_spans,
)


class RequestState(msgspec.Struct, kw_only=True, gc=False):
    """The state of a request to an instrumented view."""

    environ: WSGIEnvironment  # It is several times faster to read than Flask's `request`.
    traceparent: str
    tracestate: str | None
    result: str = "ok"  # The `result` label of the request metric. An error sets it to its code in lower case.

    def start_storage_span(self) -> AbstractContextManager[object]:
        return start_spans("storage", [self.traceparent], "CLIENT", tracestates=[self.tracestate])


type View = Callable[..., Response]
# Receives a finished request's result and its duration in seconds.
type RequestRecorder = Callable[[str, float], None]


class _Application(Flask):
    """Skips the per-request work for features that are not used: host matching and async views."""

    @override
    def create_url_adapter(self, request: Request | None) -> MapAdapter | None:
        if request is None:
            return None
        return self.url_map.bind(server_name="", path_info=request.path, default_method=request.method)

    @override
    def ensure_sync(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return func


def create_base_app(package: str, get_readiness_errors: HealthCheck) -> Flask:
    """Return an application that serves `/healthz`, `/readyz` and the `openapi.json` of `package`."""
    app = _Application(package, static_folder=None)
    app.url_map.merge_slashes = False
    app.register_error_handler(Exception, _handle_error)
    openapi_document = files(package).joinpath("openapi.json").read_bytes()

    @app.get("/openapi.json")
    def get_openapi_document() -> Response:
        return _build_response(openapi_document, HTTPStatus.OK)

    @app.get("/healthz")
    def get_liveness() -> Response:
        return _build_response(*build_health_response({}))

    @app.get("/readyz")
    def get_readiness() -> Response:
        return _build_response(*build_health_response(get_readiness_errors()))

    return app


def instrument_view(view: View, span_name: str, record_request: RequestRecorder) -> View:
    """Return a Flask view that traces and measures `view`. It passes a `RequestState` and the route's variables."""

    def run_view(**route_variables: str) -> Response:
        started_at = time.perf_counter()
        environ = request.environ
        parent = _get_caller_traceparent(environ)
        tracestate = parse_tracestate(environ.get("HTTP_TRACESTATE")) if parent else None
        state = RequestState(environ=environ, traceparent="", tracestate=tracestate)
        try:
            with start_spans(span_name, [parent], "SERVER", tracestates=[tracestate]) as (state.traceparent,):
                try:
                    return view(state, **route_variables)
                except (ProblemError, HTTPException) as error:
                    if _convert_to_problem(error).is_server_error:
                        raise  # Only a server error marks the span as failed.
                    return _handle_error(error, state)
        except Exception as error:
            return _handle_error(error, state)
        finally:
            record_request(state.result, time.perf_counter() - started_at)

    return run_view


def build_json_response(body: object) -> Response:
    return _build_response(msgspec.json.encode(body), HTTPStatus.OK)


def _build_response(body: bytes, status: HTTPStatus) -> Response:
    headers = [("Cache-Control", "no-store")]
    return Response(body, status, headers, content_type="application/json", direct_passthrough=True)


def _get_caller_traceparent(environ: WSGIEnvironment) -> str | None:
    return parse_traceparent(environ.get("HTTP_TRACEPARENT"))


def _handle_error(error: Exception, state: RequestState | None = None) -> Response:
    """Log the error, and convert it to a problem document."""
    problem = _convert_to_problem(error)
    if state:
        state.result = problem.code.lower()
        traceparent = state.traceparent
    else:
        traceparent = _get_caller_traceparent(request.environ) or generate_traceparent()
    trace_id = get_trace_id(traceparent)
    fields = {"status": problem.status, "code": problem.code, "reason": problem.reason, "trace_id": trace_id}
    if isinstance(problem, InternalError):
        fields["frames"] = format_stack_frames(error)
    log_event("error" if problem.is_server_error else "warning", "refused", **fields)
    return problem.build_response(trace_id)


def _convert_to_problem(error: Exception) -> ProblemError:
    if isinstance(error, ProblemError):
        return error
    if not isinstance(error, HTTPException) or error.code is None:
        return InternalError(escape_unprintable(format_error(error)))
    problem = ProblemError.from_http_status(error.code, error.name)
    if isinstance(error, MethodNotAllowed):
        problem.headers["Allow"] = ", ".join(error.valid_methods or ())
    return problem
