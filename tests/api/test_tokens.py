"""Verification of service tokens: claims, signing keys, caching and log redaction."""

import socket
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from scripts.stack.child import wait_until
from scripts.stack.identity import generate_uuid
from scripts.stack.issuer import SCOPE
from tests.support.constants import ANNA, LINK_PATH_TEMPLATE
from tests.support.tracker_client import get_refusal_reason

CLOCK_SKEW_LEEWAY_SECONDS = 30


@pytest.fixture(scope="module")
def api(shared_harness):
    """An API that allows two clients, and finds the JWKS through OpenID discovery."""
    return shared_harness.start_process_and_wait("api", UA_JWT_ALLOWED_CLIENTS="search, favorites", UA_JWT_JWKS_URL="")


def get_status_code(harness, api, token):
    return harness.get_link(api, generate_uuid(), token).status_code


def generate_rsa_key():
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def sign_token(issuer, key, algorithm, headers=None):
    return jwt.encode(issuer.build_claims(), jwt.Key.load(key, algorithm), algorithm, headers)


def publish_key_and_sign_token(issuer, private_key, algorithm, **jwk_overrides):
    """Add the public key to the issuer's JWKS under a new `kid`, and return a token signed with `private_key`."""
    key_id = generate_uuid()
    jwk = jwt.get_algorithm_by_name(algorithm).to_jwk(private_key.public_key(), as_dict=True)
    issuer.keys.append(jwk | {"kid": key_id} | jwk_overrides)
    return sign_token(issuer, private_key, algorithm, {"kid": key_id})


@pytest.mark.parametrize(
    ("claims", "expected_status_code"),
    [
        ({"scope": f"openid {SCOPE} email"}, 200),
        ({"scope": ["openid", SCOPE]}, 200),
        ({"scope": "openid", "scp": [SCOPE]}, 200),
        ({"scope": "openid", "roles": [SCOPE]}, 200),
        ({"scope": "openid", "permissions": [SCOPE]}, 200),
        ({"client_id": None, "azp": "search"}, 200),
        ({"client_id": None, "appid": "search"}, 200),
        ({"aud": ["other", "user-activity"]}, 200),
        pytest.param({"padding": "x" * 11_600}, 200, id="large token"),
        ({"scope": f"{SCOPE}s"}, 403),
        ({"scope": f"not-{SCOPE}"}, 403),
        ({"scope": {SCOPE: True}}, 403),
        ({"scope": 7}, 403),
        ({"client_id": "site", "azp": "favorites"}, 403),
        ({"client_id": None}, 403),
        ({"client_id": ["favorites\0"]}, 403),
        ({"exp": None}, 401),
        ({"exp": "never"}, 401),
        ({"exp": [1]}, 401),
        ({"iss": None}, 401),
        ({"aud": "user"}, 401),
        ({"aud": None}, 401),
    ],
    ids=str,
)
def test_api_authorizes_by_claims(shared_harness, api, claims, expected_status_code):
    token = shared_harness.issuer.issue_token(**claims)

    assert get_status_code(shared_harness, api, token) == expected_status_code


@pytest.mark.parametrize(("claim_name", "value"), [("auth_time", 1_700_000_000), ("sid", "session")])
def test_api_rejects_token_of_user_from_allowed_client_and_logs_claim(shared_harness, api, claim_name, value):
    token = shared_harness.issuer.issue_token(sub=ANNA, **{claim_name: value})

    response = shared_harness.get_link(api, generate_uuid(), token)

    assert response.status_code == 403
    assert f"claim {claim_name}" in get_refusal_reason(api, response)


@pytest.mark.parametrize(
    ("authorization", "expected_challenge"),
    [
        (None, "Bearer"),
        ("Basic YTpi", "Bearer"),
        ("Bearer malformed", 'Bearer error="invalid_token"'),
        ("Bearer {token_without_scope}", 'Bearer error="insufficient_scope"'),
    ],
)
def test_api_sends_challenge_of_rfc_6750(shared_harness, api, authorization, expected_challenge):
    token = shared_harness.issuer.issue_token(scope=None)
    headers = {"Authorization": authorization and authorization.format(token_without_scope=token)}

    response = api.send_request("GET", LINK_PATH_TEMPLATE.format(generate_uuid()), headers=headers)

    assert response.headers["WWW-Authenticate"] == expected_challenge


def test_api_rejects_prefix_of_issuer_url(shared_harness, api):
    token = shared_harness.issuer.issue_token(iss=shared_harness.issuer.url[:-1])

    assert get_status_code(shared_harness, api, token) == 401


def test_api_accepts_token_within_clock_skew_leeway(shared_harness, api):
    token = shared_harness.issuer.issue_token(exp=time.time() - 5, nbf=time.time() + 20)

    assert get_status_code(shared_harness, api, token) == 200


def test_api_rejects_expired_token_and_logs_reason(shared_harness, api):
    token = shared_harness.issuer.issue_token(exp=time.time() - CLOCK_SKEW_LEEWAY_SECONDS - 5)

    assert get_status_code(shared_harness, api, token) == 401
    assert "expired" in api.get_log_entries("refused")[-1]["reason"]


def test_api_rejects_token_before_nbf(shared_harness, api):
    token = shared_harness.issuer.issue_token(nbf=time.time() + 300)

    assert get_status_code(shared_harness, api, token) == 401


def test_api_rejects_cached_token_after_expiry(shared_harness, api):
    leeway_ends_at = int(time.time()) + 4
    token = shared_harness.issuer.issue_token(exp=leeway_ends_at - CLOCK_SKEW_LEEWAY_SECONDS)
    assert get_status_code(shared_harness, api, token) == 200

    wait_until("the token to expire", lambda: time.time() > leeway_ends_at)

    assert get_status_code(shared_harness, api, token) == 401


def test_api_logs_neither_token_nor_client_address(shared_harness, shared_api):
    token = shared_harness.issuer.issue_token()
    assert get_status_code(shared_harness, shared_api, token) == 200
    assert get_status_code(shared_harness, shared_api, f"{token}x") == 401
    with socket.create_connection(("127.0.0.1", shared_api.port)) as client:
        # The header has no colon, so gunicorn rejects the request.
        client.sendall(f"GET / HTTP/1.1\r\nAuthorization Bearer {token}\r\n\r\n".encode())
        assert b" 400 " in client.recv(100)

    # The `started` entry contains the server's own address.
    log_text = str([entry for entry in shared_api.get_log_entries() if entry["event"] != "started"])
    assert "Invalid HTTP request" in log_text
    assert token[-40:] not in log_text
    assert "127.0.0.1" not in log_text


def test_api_accepts_only_asymmetric_signing_keys_of_issuer(harness, issuer):
    signing_key = generate_rsa_key()
    other_key = generate_rsa_key()
    default_key_header = {"kid": issuer.keys[0]["kid"]}
    issuer.keys += [{"kty": "oct", "kid": "symmetric", "k": "c2VjcmV0" * 8}, {"kty": "RSA", "kid": "incomplete"}, {}]
    valid_tokens = {
        "PS256": publish_key_and_sign_token(issuer, signing_key, "PS256"),
        "RS512": publish_key_and_sign_token(issuer, signing_key, "RS512", alg="RS512"),
        "ES384": publish_key_and_sign_token(issuer, ec.generate_private_key(ec.SECP384R1()), "ES384"),
        "EdDSA": publish_key_and_sign_token(issuer, ed25519.Ed25519PrivateKey.generate(), "EdDSA"),
        "no kid": sign_token(issuer, signing_key, "RS256"),
    }
    invalid_tokens = {
        "key for encryption": publish_key_and_sign_token(issuer, other_key, "RS256", use="enc"),
        "key with encryption algorithm": publish_key_and_sign_token(issuer, other_key, "RS256", alg="RSA-OAEP"),
        "key with another algorithm": publish_key_and_sign_token(issuer, signing_key, "PS256", alg="RS256"),
        "kid of another key": sign_token(issuer, other_key, "RS256", default_key_header),
        "unsigned": jwt.encode(issuer.build_claims(), None, "none", default_key_header),
        "symmetric key": sign_token(issuer, "secret" * 8, "HS256", {"kid": "symmetric"}),
        "malformed": "a.b.c",
        "not ASCII": "é",
    }

    api = harness.start_process_and_wait("api")

    for description, token in valid_tokens.items():
        assert get_status_code(harness, api, token) == 200, description
    for description, token in invalid_tokens.items():
        assert get_status_code(harness, api, token) == 401, description


def test_api_supports_audience_none_and_allowed_clients_any(harness, issuer):
    api = harness.start_process_and_wait("api", UA_JWT_AUDIENCE="none", UA_JWT_ALLOWED_CLIENTS="any")

    assert get_status_code(harness, api, issuer.issue_token(aud=None, client_id=None)) == 200
    assert get_status_code(harness, api, issuer.issue_token(aud="another-service")) == 401
