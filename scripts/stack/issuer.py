"""A token issuer for development. It does not authenticate its callers.

Usage: python -m scripts.stack.issuer HOST PORT [URL]
"""

import sys
import time
import uuid
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa
from flask import Flask, request
from jwt.algorithms import RSAAlgorithm
from werkzeug.serving import make_server

AUDIENCE = "user-activity"
CLIENT = "favorites"
SCOPE = "user-activity.sessions.read-link"
LIFETIME_SECONDS = 7 * 24 * 3600

_ALGORITHM = "RS256"


class FakeTokenIssuer:
    """Serves OpenID discovery, a JWKS and a token endpoint once `server.serve_forever()` is called."""

    def __init__(self, host: str, port: int, url: str | None = None) -> None:
        """`url` is the issuer's URL as its clients see it, if that differs from `host` and `port`."""
        self.url = url or f"http://{host}:{port}"
        self.keys: list[dict[str, Any]] = []
        self.rotate_key()
        self.app = Flask(__name__)
        self.app.add_url_rule("/.well-known/openid-configuration", "discovery", self._get_discovery_document)
        self.app.add_url_rule("/jwks", "jwks", self._get_jwks)
        self.app.add_url_rule("/token", "token", self._handle_token_request, methods=["POST"])
        self.server = make_server(host, port, self.app, threaded=True)

    def rotate_key(self) -> None:
        """Sign subsequent tokens with a new key. The previous keys stay in the JWKS."""
        self._private_key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
        self._key_id = uuid.uuid4().hex
        public_jwk = RSAAlgorithm.to_jwk(self._private_key.public_key(), as_dict=True)
        self.keys.append(public_jwk | {"kid": self._key_id})

    def build_claims(self, **overrides: Any) -> dict[str, Any]:
        """Return the favorites service's claims with `overrides` applied. An override of None removes the claim."""
        issued_at = int(time.time())
        claims = {
            "iss": self.url,
            "aud": AUDIENCE,
            "iat": issued_at,
            "exp": issued_at + LIFETIME_SECONDS,
            "sub": CLIENT,
            "client_id": CLIENT,
            "scope": SCOPE,
            **overrides,
        }
        return {name: value for name, value in claims.items() if value is not None}

    def issue_token(self, **overrides: Any) -> str:
        """Return a signed JWT with the claims of `build_claims(**overrides)`."""
        signing_key = jwt.Key.load(self._private_key, _ALGORITHM)
        return jwt.encode(self.build_claims(**overrides), signing_key, _ALGORITHM, {"kid": self._key_id})

    def _get_discovery_document(self) -> dict[str, str]:
        return {"issuer": self.url, "jwks_uri": f"{self.url}/jwks", "token_endpoint": f"{self.url}/token"}

    def _get_jwks(self) -> dict[str, Any]:
        return {"keys": self.keys}

    def _handle_token_request(self) -> dict[str, Any]:
        """Issue the favorites service's token or, given the form field `sub`, that of a user who signs in now."""
        if user_id := request.form.get("sub"):
            token = self.issue_token(sub=user_id, auth_time=time.time(), client_id="site", scope=None)
        else:
            token = self.issue_token()
        return {"access_token": token, "token_type": "Bearer", "expires_in": LIFETIME_SECONDS}


if __name__ == "__main__":
    host, port, *optional_url = sys.argv[1:]
    FakeTokenIssuer(host, int(port), *optional_url).server.serve_forever()
