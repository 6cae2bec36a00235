"""Tokens for SASL/OAUTHBEARER, obtained with the client credentials grant."""

import threading
import time
from functools import cache
from typing import override

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.requests_client import OAuth2Session
from kafka.errors import KafkaConnectionError
from kafka.net.sasl.oauth import AbstractTokenProvider

from runtime.http import configure_session
from runtime.kafka.settings import KafkaSettings
from runtime.settings import parse_csv

TOKEN_REQUEST_TIMEOUT_SECONDS = 3
# kafka-python reauthenticates after 85% of a token's lifetime or more, and then needs a new token.
REUSE_FRACTION = 0.8


class _OAuthTokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._access_token = ""
        self._renew_at = 0.0
        self._lock = threading.Lock()
        self._session = OAuth2Session(
            settings.kafka_sasl_username,
            settings.kafka_sasl_password,
            scope=settings.kafka_oauth_scope,
            encode_client_credentials=True,  # RFC 6749, section 2.3.1.
            default_timeout=TOKEN_REQUEST_TIMEOUT_SECONDS,
        )
        configure_session(self._session)

    @override
    def token(self) -> str:
        """Return the cached token until shortly before it expires. One without `expires_in` is not reused."""
        with self._lock:
            if time.monotonic() >= self._renew_at:
                self._renew_token()
            return self._access_token

    @override
    def extensions(self) -> dict[str, str]:
        pairs = (item.split("=", 1) for item in parse_csv(self._settings.kafka_oauth_extensions))
        return {name.strip(): value.strip() for name, value in pairs}

    def _renew_token(self) -> None:
        """Raises `KafkaConnectionError`, because it can reach callers that retry only kafka-python's errors."""
        requested_at = time.monotonic()
        try:
            response = self._session.fetch_token(self._settings.kafka_oauth_token_url, grant_type="client_credentials")
            if not response or not response.get("access_token"):
                raise ValueError("the response has no access_token")
            lifetime_seconds = float(response.get("expires_in") or 0)
        except (AuthlibBaseError, OSError, TypeError, ValueError) as error:
            raise KafkaConnectionError(f"cannot get a token from UA_KAFKA_OAUTH_TOKEN_URL: {error}") from None
        self._access_token = str(response["access_token"])
        self._renew_at = requested_at + lifetime_seconds * REUSE_FRACTION


@cache
def get_token_provider(settings: KafkaSettings) -> AbstractTokenProvider:
    """Return the provider that all clients of this process share."""
    return _OAuthTokenProvider(settings)
