"""The settings of the two web applications."""

import re
from typing import Annotated

import msgspec

from runtime.errors import ConfigurationError
from runtime.settings import HttpUrl, Port, PositiveInt, ProcessSettings, parse_csv
from sessions.models import StaleGuard

REQUEST_TIMEOUT_SECONDS = 2.7  # The contract requires a 503 within 3 s.


class WebSettings(ProcessSettings, frozen=True, kw_only=True):
    workers: Annotated[int, msgspec.Meta(ge=1, le=256)] = 2


class ApiSettings(WebSettings, frozen=True, kw_only=True):
    port: Port = 8080
    jwt_issuer: str
    jwt_audience: str
    jwt_allowed_clients: str
    jwt_jwks_url: HttpUrl | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_issuer("UA_JWT", self.jwt_issuer, self.jwt_jwks_url)
        if not parse_csv(self.jwt_allowed_clients):
            raise ConfigurationError("UA_JWT_ALLOWED_CLIENTS names no client")


class TrackerSettings(WebSettings, frozen=True, kw_only=True):
    port: Port = 8083
    metrics_port: Port | None = None
    user_jwt_issuer: str
    user_jwt_audience: str
    user_jwt_jwks_url: HttpUrl | None = None
    user_jwt_id_claim: str = "sub"
    sessions_per_minute: PositiveInt = 3000
    cors_origins: str = ""
    trusted_proxy_hops: Annotated[int, msgspec.Meta(ge=0, le=20)] = 0
    stale_guard: StaleGuard = StaleGuard.SIGN_IN_TIME

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_issuer("UA_USER_JWT", self.user_jwt_issuer, self.user_jwt_jwks_url)
        if self.metrics_port == self.port:
            raise ConfigurationError("UA_METRICS_PORT must differ from UA_PORT, which is public")
        for origin in parse_csv(self.cors_origins):
            if not re.fullmatch(r"[a-z]+://[a-z0-9.:\[\]-]+", origin):
                raise ConfigurationError(
                    f"UA_CORS_ORIGINS has {origin}: write it as browsers do, such as https://example.com"
                )


def _validate_issuer(prefix: str, issuer: str, jwks_url: str | None) -> None:
    if not jwks_url and not issuer.startswith(("http://", "https://")):
        raise ConfigurationError(
            f"{prefix}_ISSUER is not a URL, so its keys cannot be discovered: set {prefix}_JWKS_URL"
        )
