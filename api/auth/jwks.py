"""An issuer's signing keys. `jwt.PyJWKClient` is not used, because it drops its keys during an issuer outage."""

import json
import time
from contextlib import suppress
from itertools import product
from typing import Any

import gevent
import requests
from jwt import PyJWK, PyJWTError

from runtime.escaping import escape_unprintable
from runtime.http import configure_session, reject_downgrade
from runtime.telemetry.logs import log_event

REFRESH_INTERVAL_SECONDS = 300
MIN_REFRESH_INTERVAL_SECONDS = 5
FETCH_TIMEOUT_SECONDS = 10
UNKNOWN_KEY_TIMEOUT_SECONDS = 2
MAX_RESPONSE_BYTES = 1_000_000
CHUNK_BYTES = 1 << 16
MAX_LOGGED_ERROR_LENGTH = 500

_ALGORITHMS = [f"{scheme}{bits}" for scheme in ("RS", "PS", "ES") for bits in (256, 384, 512)] + ["EdDSA"]


class JwksCache:
    """Refreshes in the background. `keys` is replaced, never mutated, and only when the issuer's set has changed."""

    def __init__(self, issuer: str, jwks_url: str | None) -> None:
        self.keys: list[PyJWK] = []
        self._issuer = issuer
        self._jwks_url = jwks_url
        self._raw_keys: object = None
        self._last_fetch_failed = False
        self._fetch_greenlet: gevent.Greenlet[[], None] = gevent.spawn(self._fetch_jwks)
        self._fetched_at = time.monotonic()
        gevent.spawn(self._run_refresh_loop)

    def find_keys(self, key_id: object) -> list[PyJWK]:
        """Return the keys with `key_id`, or all keys if it is None. An unknown id triggers a refresh."""
        if not self._filter_by_key_id(key_id):
            self._start_refresh()
            self._fetch_greenlet.join(UNKNOWN_KEY_TIMEOUT_SECONDS)
        return self._filter_by_key_id(key_id)

    def _filter_by_key_id(self, key_id: object) -> list[PyJWK]:
        return [key for key in self.keys if key_id in (key.key_id, None)]

    def _run_refresh_loop(self) -> None:
        while True:
            time.sleep(1)
            is_expired = time.monotonic() - self._fetched_at >= REFRESH_INTERVAL_SECONDS
            if is_expired or self._last_fetch_failed or not self.keys:
                self._start_refresh()

    def _start_refresh(self) -> None:
        if self._fetch_greenlet.ready() and time.monotonic() - self._fetched_at >= MIN_REFRESH_INTERVAL_SECONDS:
            self._fetch_greenlet = gevent.spawn(self._fetch_jwks)
            self._fetched_at = time.monotonic()

    def _fetch_jwks(self) -> None:
        timeout_error = TimeoutError(f"request to the issuer timed out after {FETCH_TIMEOUT_SECONDS} s")
        try:
            with gevent.Timeout(FETCH_TIMEOUT_SECONDS, timeout_error):
                raw_keys = _fetch_json(self._jwks_url or self._discover_jwks_url())["keys"]
            if raw_keys != self._raw_keys:
                self.keys = _parse_signing_keys(raw_keys)
                self._raw_keys = raw_keys
                log_event("info", "signing-keys-loaded", count=len({key.key_id for key in self.keys}))
            self._last_fetch_failed = False
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            self._last_fetch_failed = True
            log_event(
                "warning", "signing-keys-unavailable", error=escape_unprintable(repr(error), MAX_LOGGED_ERROR_LENGTH)
            )

    def _discover_jwks_url(self) -> str:
        configuration = _fetch_json(f"{self._issuer.rstrip('/')}/.well-known/openid-configuration")
        if configuration["issuer"] != self._issuer:
            raise ValueError(f"the discovery document's issuer is {configuration['issuer']}, not {self._issuer}")
        jwks_url = str(configuration["jwks_uri"])
        reject_downgrade(self._issuer, jwks_url)
        return jwks_url


def _fetch_json(url: str) -> Any:
    with requests.Session() as session:
        configure_session(session)
        with session.get(url, timeout=FETCH_TIMEOUT_SECONDS, stream=True) as response:
            response.raise_for_status()
            body = b""
            for chunk in response.iter_content(CHUNK_BYTES):
                body += chunk
                if len(body) > MAX_RESPONSE_BYTES:
                    raise ValueError(f"the response from {url} exceeds {MAX_RESPONSE_BYTES} bytes")
    return json.loads(body)


def _parse_signing_keys(raw_keys: Any) -> list[PyJWK]:
    """Return one entry for each compatible pair of key and algorithm. A key without `alg` can suit several."""
    keys = []
    for jwk, algorithm in product(map(dict, raw_keys), _ALGORITHMS):
        is_signing_key = jwk.get("use", "sig") == "sig" and "verify" in jwk.get("key_ops", ["verify"])
        if is_signing_key and jwk.get("alg", algorithm) == algorithm:
            with suppress(PyJWTError, ValueError):  # The key's type does not suit the algorithm.
                keys.append(PyJWK(jwk, algorithm))
    return keys
