"""Validates and bounds the headers and body of a tracker request."""

import ipaddress
import json
import re

import gevent
from flask import request
from werkzeug.exceptions import RequestEntityTooLarge, RequestTimeout

from api.base_app import RequestState
from api.problems import INVALID_DEVICE_ID_TITLE, ValidationError
from api.tracker.authentication import AuthenticatedUser
from api.tracker.operations import TrackerRequest
from runtime.escaping import escape_unprintable
from runtime.telemetry.tracing import get_trace_id
from sessions.events import EventContext
from sessions.guids import parse_guid
from sessions.models import SignIn

MAX_BODY_BYTES = 1024
MAX_USER_AGENT_LENGTH = 512
BODY_READ_TIMEOUT_SECONDS = 10
TRACKER_LINK_MESSAGE_ID = "tracker"

_ADDRESS_WITH_PORT_PATTERN = re.compile(r"\[(?P<ipv6>.+)\](?::\d+)?|(?P<ipv4>[\d.]+):\d+")


def parse_tracker_request(user: AuthenticatedUser | None, state: RequestState, *, is_link: bool) -> TrackerRequest:
    """Read the request's headers. Raises `ValidationError`."""
    anonymous_id = parse_guid(state.environ.get("HTTP_X_ANONYMOUS_ID"))
    if not anonymous_id:
        raise ValidationError(INVALID_DEVICE_ID_TITLE)
    sign_in = None
    if user:
        # A site calls /link directly after a sign-in. On other routes, `iat` can be the time of a token refresh.
        is_dated_by_iat = is_link and not user.has_auth_time
        sign_in = SignIn(
            anonymous_id=anonymous_id,
            user_id=user.id,
            signed_in_at=user.token_issued_at if is_dated_by_iat else user.authenticated_at,
            message_id=TRACKER_LINK_MESSAGE_ID,
            is_from_token=True,
            token_issued_at=user.token_issued_at,
        )
    raw_user_agent = state.environ.get("HTTP_USER_AGENT", "").encode("latin-1")  # WSGI decodes headers as Latin-1.
    return TrackerRequest(
        anonymous_id=anonymous_id,
        sign_in=sign_in,
        user_agent=escape_unprintable(raw_user_agent, MAX_USER_AGENT_LENGTH) or None,
        ip_address=_parse_ip_address(state.environ.get("REMOTE_ADDR", "")),
        context=EventContext(
            correlation_id=get_trace_id(state.traceparent), traceparent=state.traceparent, tracestate=state.tracestate
        ),
    )


def read_body() -> bytes:
    """Raises `RequestEntityTooLarge` or `RequestTimeout`."""
    # Werkzeug truncates a chunked body at `max_content_length`. One extra byte reveals a body above the limit.
    request.max_content_length = MAX_BODY_BYTES + 1
    with gevent.Timeout(BODY_READ_TIMEOUT_SECONDS, RequestTimeout()):
        body = request.get_data()
    if len(body) > MAX_BODY_BYTES:
        raise RequestEntityTooLarge
    return body


def parse_body_fields(body: bytes) -> dict[str, object]:
    """Return the fields of a JSON object, with names in lower case and without underscores."""
    try:
        fields = json.loads(body.strip() or b"{}")
    except ValueError, RecursionError:
        fields = None
    if not isinstance(fields, dict):
        raise ValidationError("Тело запроса должно быть объектом JSON")
    return {name.lower().replace("_", ""): value for name, value in fields.items()}


def find_guid_field(fields: dict[str, object], name: str) -> str | None:
    """Return None if the field is absent or null."""
    return None if fields.get(name.lower()) is None else require_guid_field(fields, name)


def require_guid_field(fields: dict[str, object], name: str) -> str:
    guid = parse_guid(fields.get(name.lower()))
    if not guid:
        raise ValidationError(f"Некорректный {name}")
    return guid


def _parse_ip_address(address: str) -> str | None:
    if match := _ADDRESS_WITH_PORT_PATTERN.fullmatch(address):  # Some proxies append the port.
        address = match["ipv6"] or match["ipv4"]
    address_without_zone = address.partition("%")[0]
    try:
        return str(ipaddress.ip_address(address_without_zone))
    except ValueError:
        return None
