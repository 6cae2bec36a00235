"""The Flask application of the link endpoint."""

from urllib.parse import parse_qsl

from flask import Flask, Response
from prometheus_client import Counter, Histogram
from werkzeug.routing import BaseConverter

from api.auth.tokens import TokenVerifier
from api.base_app import RequestState, build_json_response, create_base_app, instrument_view
from api.link.authorization import authorize_client
from api.link.batcher import LinkLookupBatcher
from api.problems import INVALID_DEVICE_ID_TITLE, UnavailableError, ValidationError
from api.server import render_metrics
from api.settings import ApiSettings
from runtime.settings import parse_csv
from runtime.telemetry.logs import log_event
from runtime.telemetry.tracing import get_trace_id
from sessions.guids import NIL_GUID, parse_guid
from sessions.queries import build_link_response

LINK_ROUTE = "/api/internal/user-activity/sessions/<unvalidated:raw_anonymous_id>/link"

_RESULT_LABELS = (
    "linked",
    "not_linked",
    "unauthenticated",
    "forbidden",
    "validation_failed",
    "unavailable",
    "internal",
)


class _UnvalidatedPathConverter(BaseConverter):
    """Matches any text, so that an invalid id is a 400 after the token check and not a 404 before it."""

    regex = "(?s:.*)"
    part_isolating = False


class _LookupMetrics:
    def __init__(self) -> None:
        counter = Counter("user_activity_session_link_lookup", "Lookups by result", ["result"], registry=None)
        self._counters_by_result = {result: counter.labels(result) for result in _RESULT_LABELS}
        self._duration = Histogram(
            "user_activity_session_link_lookup_duration_seconds", "Lookup latency", registry=None
        )

    def record_request(self, result: str, duration_seconds: float) -> None:
        self._counters_by_result.get(result, self._counters_by_result["internal"]).inc()
        self._duration.observe(duration_seconds)


def create_app(settings: ApiSettings) -> Flask:
    verifier = TokenVerifier(issuer=settings.jwt_issuer, audience=settings.jwt_audience, jwks_url=settings.jwt_jwks_url)
    allowed_clients = None if settings.jwt_allowed_clients == "any" else parse_csv(settings.jwt_allowed_clients)
    batcher = LinkLookupBatcher(settings.database_url)

    def get_readiness_errors() -> dict[str, str]:
        try:
            batcher.get_link(NIL_GUID)
        except UnavailableError as error:
            return {"postgresql": error.reason} | verifier.get_readiness_errors()
        return verifier.get_readiness_errors()

    app = create_base_app("api.link", get_readiness_errors)
    app.url_map.converters["unvalidated"] = _UnvalidatedPathConverter
    app.add_url_rule("/metrics", "get_metrics", lambda: render_metrics(get_readiness_errors))

    def get_link(state: RequestState, raw_anonymous_id: str) -> Response:
        authorize_client(verifier.get_claims(state.environ.get("HTTP_AUTHORIZATION", "")), allowed_clients)
        anonymous_id = parse_guid(raw_anonymous_id)
        if not anonymous_id:
            raise ValidationError(INVALID_DEVICE_ID_TITLE)
        requested_user_id = _parse_user_id_parameter(state.environ.get("QUERY_STRING", ""))

        with state.start_storage_span():
            link = batcher.get_link(anonymous_id)
        state.result = "linked" if link.user_id else "not_linked"
        body = build_link_response(anonymous_id, link, requested_user_id)
        log_event("info", "session-link resolved", **body, trace_id=get_trace_id(state.traceparent))
        return build_json_response(body)

    app.add_url_rule(LINK_ROUTE, "get_link", instrument_view(get_link, "GET link", _LookupMetrics().record_request))
    return app


def _parse_user_id_parameter(query_string: str) -> str | None:
    """Return `?userId=`. The name is case-insensitive, as it is in .NET."""
    parameters = parse_qsl(query_string, keep_blank_values=True)
    user_ids = {parse_guid(value) for name, value in parameters if name.lower() == "userid"}
    if None in user_ids or len(user_ids) > 1:
        raise ValidationError("Некорректный идентификатор пользователя")
    return user_ids.pop() if user_ids else None
