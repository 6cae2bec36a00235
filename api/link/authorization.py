"""Decides whether a verified token may call the link endpoint."""

from api.auth.tokens import Claims
from api.problems import ForbiddenError
from runtime.escaping import escape_unprintable

READ_LINK_SCOPE = "user-activity.sessions.read-link"
MAX_LOGGED_CLIENT_LENGTH = 100

_USER_TOKEN_CLAIMS = ("auth_time", "sid")
_SCOPE_CLAIMS = ("scope", "scp", "roles", "permissions")


def authorize_client(claims: Claims, allowed_clients: list[str] | None) -> None:
    """Raises `ForbiddenError` unless this is an allowed client's own token with the scope. None allows any client."""
    for name in _USER_TOKEN_CLAIMS:
        if name in claims:
            raise ForbiddenError(f"the token has the claim {name}, so it was issued to a user and not to a service")
    if not any(_contains_scope(claims.get(name)) for name in _SCOPE_CLAIMS):
        raise ForbiddenError(f"the token lacks the scope {READ_LINK_SCOPE}")
    client_id = claims.get("client_id") or claims.get("azp") or claims.get("appid")
    if allowed_clients is not None and client_id not in allowed_clients:
        client_label = escape_unprintable(str(client_id), MAX_LOGGED_CLIENT_LENGTH)
        raise ForbiddenError(f"the client {client_label} is not in UA_JWT_ALLOWED_CLIENTS")


def _contains_scope(claim: object) -> bool:
    scopes = claim.split(" ") if isinstance(claim, str) else claim
    return isinstance(scopes, list) and READ_LINK_SCOPE in scopes
