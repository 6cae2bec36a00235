"""Reads the user from a verified token, and rejects tokens that are not a user's access token."""

import time
from datetime import UTC, datetime
from typing import NamedTuple

from api.auth.tokens import LEEWAY_SECONDS, Claims
from api.problems import UnauthenticatedError
from sessions.guids import parse_guid


class AuthenticatedUser(NamedTuple):
    id: str
    has_auth_time: bool
    authenticated_at: datetime | None  # None if `auth_time` is absent or not usable.
    token_issued_at: datetime | None


def authenticate_user(claims: Claims, id_claim: str) -> AuthenticatedUser:
    """Raises `UnauthenticatedError` with the name of the deciding claim."""
    if name := _find_id_token_claim(claims):
        raise UnauthenticatedError(f"the claim {name} shows that this is an ID token and not an access token")
    if name := _find_service_account_claim(claims):
        raise UnauthenticatedError(f"the claim {name} shows that the token was issued to a service and not to a user")
    user_id = parse_guid(claims.get(id_claim))
    if not user_id:
        raise UnauthenticatedError(f"the claim {id_claim} (UA_USER_JWT_ID_CLAIM) is not a Guid")
    return AuthenticatedUser(
        id=user_id,
        has_auth_time=claims.get("auth_time") is not None,
        authenticated_at=_parse_time_claim(claims, "auth_time"),
        token_issued_at=_parse_time_claim(claims, "iat"),
    )


def _find_id_token_claim(claims: Claims) -> str | None:
    has_scope = "scope" in claims or "scp" in claims
    matches_by_claim = {
        "typ": claims.get("typ") == "ID",  # Keycloak.
        "token_use": claims.get("token_use") == "id",  # Amazon Cognito.
        "at_hash": "at_hash" in claims,
        "c_hash": "c_hash" in claims,
        "nonce": "nonce" in claims and not has_scope,  # Some issuers copy the nonce into access tokens too.
    }
    return _get_first_match(matches_by_claim)


def _find_service_account_claim(claims: Claims) -> str | None:
    subject = claims.get("sub")
    has_user_session = "auth_time" in claims or "sid" in claims
    has_service_account_name = str(claims.get("preferred_username")).startswith("service-account-")
    matches_by_claim = {
        "idtyp": claims.get("idtyp") == "app",  # Microsoft Entra ID, as an optional claim.
        "oid": subject is not None and claims.get("oid") == subject and not has_user_session and "scp" not in claims,
        "sub": subject is not None and subject in (claims.get("client_id"), claims.get("azp")),  # RFC 9068.
        "clientHost": "clientHost" in claims,  # Keycloak.
        "preferred_username": has_service_account_name and not has_user_session,  # Keycloak.
    }
    return _get_first_match(matches_by_claim)


def _get_first_match(matches_by_claim: dict[str, bool]) -> str | None:
    return next((name for name, matches in matches_by_claim.items() if matches), None)


def _parse_time_claim(claims: Claims, name: str) -> datetime | None:
    """A time in the future is not usable, because that token would supersede every later sign-in."""
    try:
        seconds = float(claims[name])
    except KeyError, TypeError, ValueError, OverflowError:
        return None
    return datetime.fromtimestamp(seconds, UTC) if 0 < seconds <= time.time() + LEEWAY_SECONDS else None
