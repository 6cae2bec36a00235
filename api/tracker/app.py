"""The tracker's Flask application. It is public, so no response reveals a device's user."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from importlib.resources import files

from flask import Flask, Response, abort, request
from prometheus_client import Counter, Histogram
from werkzeug.middleware.proxy_fix import ProxyFix

from api.auth.tokens import TokenVerifier
from api.base_app import RequestState, build_json_response, create_base_app, instrument_view
from api.problems import ProblemError, UnauthenticatedError, UnavailableError
from api.server import render_metrics
from api.settings import TrackerSettings
from api.tracker.authentication import authenticate_user
from api.tracker.operations import RequestRejectedError, TrackerOperations, TrackerRequest
from api.tracker.parsing import find_guid_field, parse_body_fields, parse_tracker_request, read_body, require_guid_field
from api.tracker.pool import DatabaseLease, DatabasePool
from api.tracker.rate_limit import SessionRateLimiter
from runtime.settings import parse_csv
from runtime.telemetry.logs import log_event
from runtime.telemetry.tracing import get_trace_id
from sessions.guids import NIL_GUID
from sessions.models import Outcome, Rejection, RejectionCode

ROUTE_PREFIX = "/api/user-activity/sessions/"

_REJECTION_RESPONSES = {
    RejectionCode.USER_MISMATCH: (HTTPStatus.CONFLICT, "Устройство связано с другим пользователем"),
    RejectionCode.SESSION_OWNED: (HTTPStatus.CONFLICT, "Сессия принадлежит вошедшему пользователю"),
    RejectionCode.TOO_MANY_VIEWS: (HTTPStatus.TOO_MANY_REQUESTS, "Слишком много просмотров в сессии"),
}
_LOGGED_OUTCOMES = (Outcome.SESSION_STARTED, Outcome.LINKED, Outcome.USER_SWITCHED, Outcome.SIGNED_OUT)
_CORS_HEADERS = {
    "Access-Control-Allow-Methods": "POST",
    "Access-Control-Allow-Headers": "Authorization, Content-Type, X-Anonymous-Id, traceparent, tracestate",
    "Access-Control-Expose-Headers": "Retry-After",
    "Access-Control-Max-Age": "7200",
}
# The module is public. If its import depended on UA_CORS_ORIGINS, a wrong setting would break the site's own script.
_CLIENT_MODULE_HEADERS = {"Access-Control-Allow-Origin": "*", "Cache-Control": "public, max-age=300"}

type Operation = Callable[[DatabaseLease, TrackerRequest], Outcome | None]


class TrackerViews:
    """One Flask view per route, and the dependencies that they share."""

    def __init__(self, settings: TrackerSettings) -> None:
        self._settings = settings
        self._verifier = TokenVerifier(
            issuer=settings.user_jwt_issuer, audience=settings.user_jwt_audience, jwks_url=settings.user_jwt_jwks_url
        )
        self._pool = DatabasePool(settings.database_url)
        self._operations = TrackerOperations(settings.stale_guard, SessionRateLimiter(settings.sessions_per_minute))

    def start_session(self, state: RequestState) -> Response:
        self._run_operation(state, self._operations.start_session, self._parse_request(state))
        return Response(status=HTTPStatus.NO_CONTENT)

    def track_view(self, state: RequestState) -> Response:
        tracker_request = self._parse_request(state)
        fields = parse_body_fields(request.get_data())
        view_id = require_guid_field(fields, "ViewId")
        property_object_id = require_guid_field(fields, "PropertyObjectId")
        operation = partial(self._operations.track_view, view_id=view_id, property_object_id=property_object_id)
        self._run_operation(state, operation, tracker_request)
        return Response(status=HTTPStatus.NO_CONTENT)

    def record_heartbeat(self, state: RequestState) -> Response:
        tracker_request = self._parse_request(state)
        view_id = find_guid_field(parse_body_fields(request.get_data()), "ViewId")
        self._run_operation(state, partial(self._operations.record_heartbeat, view_id=view_id), tracker_request)
        return Response(status=HTTPStatus.NO_CONTENT)

    def link_session(self, state: RequestState) -> Response:
        tracker_request = self._parse_request(state, token_required=True, is_link=True)
        outcome = self._run_operation(state, self._operations.link_session, tracker_request)
        return build_json_response({"Outcome": outcome})

    def sign_out(self, state: RequestState) -> Response:
        self._run_operation(state, self._operations.sign_out, self._parse_request(state, token_required=True))
        return Response(status=HTTPStatus.NO_CONTENT)

    def get_metrics(self) -> Response:
        # The port is read from the socket, because a client can forge the Host header.
        if request.environ["gunicorn.socket"].getsockname()[1] != self._settings.metrics_port:
            abort(HTTPStatus.NOT_FOUND)
        return render_metrics(self.get_readiness_errors)

    def get_readiness_errors(self) -> dict[str, str]:
        try:
            self._pool.run_operation(NIL_GUID, lambda lease: lease.database.check_readiness())
        except UnavailableError:
            return {"postgresql": "unavailable"} | self._verifier.get_readiness_errors()  # The cause is not public.
        return self._verifier.get_readiness_errors()

    def _parse_request(
        self, state: RequestState, *, token_required: bool = False, is_link: bool = False
    ) -> TrackerRequest:
        read_body()  # Applies the size and time limits. `request.get_data` then returns the cached body.
        authorization = state.environ.get("HTTP_AUTHORIZATION")
        user = None
        if token_required or authorization is not None:
            user = authenticate_user(self._verifier.get_claims(authorization or ""), self._settings.user_jwt_id_claim)
        return parse_tracker_request(user, state, is_link=is_link)

    def _run_operation(
        self, state: RequestState, operation: Operation, tracker_request: TrackerRequest
    ) -> Outcome | None:
        try:
            with state.start_storage_span():
                outcome = self._pool.run_operation(
                    tracker_request.anonymous_id, lambda lease: operation(lease, tracker_request)
                )
        except RequestRejectedError as error:
            raise _convert_rejection(error.rejection, tracker_request.anonymous_id) from None
        if outcome:
            state.result = outcome
        if outcome in _LOGGED_OUTCOMES:
            user_id = tracker_request.sign_in.user_id if tracker_request.sign_in else None
            trace_id = get_trace_id(state.traceparent)
            log_event("info", outcome, AnonymousId=tracker_request.anonymous_id, UserId=user_id, trace_id=trace_id)
        return outcome


def _convert_rejection(rejection: Rejection, anonymous_id: str) -> ProblemError:
    reason = f"device {anonymous_id}: {rejection.reason}"
    if rejection.code is RejectionCode.USER_ERASED:
        return UnauthenticatedError(reason)
    status, title = _REJECTION_RESPONSES[rejection.code]
    return ProblemError(status=status, code=rejection.code, title=title, reason=reason)


def create_app(settings: TrackerSettings) -> Flask:
    views = TrackerViews(settings)
    views_by_route = {
        "start": views.start_session,
        "track": views.track_view,
        "heartbeat": views.record_heartbeat,
        "link": views.link_session,
        "sign-out": views.sign_out,
    }
    allowed_origins = parse_csv(settings.cors_origins)
    request_counter = Counter(
        "user_activity_tracker_requests", "Requests by result", ["route", "result"], registry=None
    )
    request_duration = Histogram("user_activity_tracker_duration_seconds", "Request latency", registry=None)

    def record_request(route: str, result: str, duration_seconds: float) -> None:
        request_counter.labels(route, result).inc()
        request_duration.observe(duration_seconds)

    app = create_base_app("api.tracker", views.get_readiness_errors)
    app.wsgi_app = ProxyFix(app.wsgi_app, x_for=settings.trusted_proxy_hops, x_proto=0)  # type: ignore[method-assign]
    app.add_url_rule("/metrics", view_func=views.get_metrics)
    for route, view in views_by_route.items():
        instrumented_view = instrument_view(view, f"POST {route}", partial(record_request, route))
        app.add_url_rule(ROUTE_PREFIX + route, endpoint=route, view_func=instrumented_view, methods=["POST"])

    client_module = files("api.tracker").joinpath("client.js").read_bytes()

    @app.get("/client.js")
    def get_client_module() -> Response:
        return Response(client_module, headers=_CLIENT_MODULE_HEADERS, content_type="text/javascript; charset=utf-8")

    @app.after_request
    def add_cors_headers(response: Response) -> Response:
        response.headers["Vary"] = "Origin"
        origin = request.environ.get("HTTP_ORIGIN", "")
        if origin in allowed_origins:
            response.headers.update(_CORS_HEADERS | {"Access-Control-Allow-Origin": origin})
        return response

    return app
