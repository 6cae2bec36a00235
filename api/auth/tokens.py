"""Verifies bearer tokens. A verified token is cached until it expires or the issuer's keys change."""

import time
from functools import lru_cache
from typing import Any, NamedTuple

import jwt

from api.auth.jwks import JwksCache
from api.problems import UnauthenticatedError, UnavailableError
from runtime.escaping import escape_unprintable

LEEWAY_SECONDS = 30
MAX_TOKEN_BYTES = 16 * 1024
MAX_CACHED_TOKENS = 1024
MAX_REASON_LENGTH = 200
NO_KEYS_MESSAGE = "no signing keys have loaded"

type Claims = dict[str, Any]


class _VerifiedToken(NamedTuple):
    claims: Claims
    expires_at: float
    key: jwt.PyJWK


class TokenVerifier:
    def __init__(self, *, issuer: str, audience: str, jwks_url: str | None) -> None:
        self._issuer = issuer
        # Without an expected audience, PyJWT rejects a token that has one, which was issued for another service.
        self._audience = None if audience == "none" else audience
        self._jwks = JwksCache(issuer, jwks_url)
        self._verify_cached = lru_cache(maxsize=MAX_CACHED_TOKENS)(self._verify_token)

    def get_claims(self, authorization: str) -> Claims:
        """Verify an `Authorization` header. Raises `UnauthenticatedError`, or `UnavailableError` without keys."""
        token = self._verify_cached(authorization)
        if token.key not in self._jwks.keys:
            self._verify_cached.cache_clear()
            token = self._verify_cached(authorization)
        if time.time() >= token.expires_at:
            raise UnauthenticatedError("the token has expired")
        return token.claims

    def get_readiness_errors(self) -> dict[str, str]:
        return {} if self._jwks.keys else {"issuer": NO_KEYS_MESSAGE}

    def _verify_token(self, authorization: str) -> _VerifiedToken:
        token = _extract_bearer_token(authorization)
        try:
            return self._verify_with_matching_key(token)
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise UnauthenticatedError(
                escape_unprintable(f"{type(error).__name__}: {error}", MAX_REASON_LENGTH)
            ) from None

    def _verify_with_matching_key(self, token: str) -> _VerifiedToken:
        header = jwt.get_unverified_header(token)
        reason = "the issuer has no signing key with the token's kid and alg"
        for key in self._jwks.find_keys(header.get("kid")):
            if header.get("alg") != key.algorithm_name:
                continue
            try:
                claims = self._decode_token(token, key)
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError) as error:
                reason = str(error)  # A token without `kid` can still match another key.
            else:
                return _VerifiedToken(claims=claims, expires_at=float(claims["exp"]) + LEEWAY_SECONDS, key=key)
        if not self._jwks.keys:
            raise UnavailableError(NO_KEYS_MESSAGE)
        raise UnauthenticatedError(reason)

    def _decode_token(self, token: str, key: jwt.PyJWK) -> Claims:
        return jwt.decode(
            token,
            key,
            [key.algorithm_name],
            issuer=self._issuer,
            audience=self._audience,
            leeway=LEEWAY_SECONDS,
            options={"require": ["exp"], "verify_sub": False, "verify_jti": False},
        )


def _extract_bearer_token(authorization: str) -> str:
    scheme, _, credentials = authorization.partition(" ")
    token = credentials.strip()
    if scheme.lower() != "bearer" or not token:
        raise UnauthenticatedError("no bearer token", has_token=False)
    if len(token) > MAX_TOKEN_BYTES:
        raise UnauthenticatedError(f"the token is longer than {MAX_TOKEN_BYTES} bytes")
    return token
