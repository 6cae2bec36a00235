"""How signing keys are fetched from an https issuer with a private certificate authority."""

import threading

import pytest
from flask import Flask, Response, redirect

from scripts.stack.identity import generate_uuid
from tests.support.harness import wait_for_log_entries
from tests.support.private_authority import create_certificate_files
from tests.support.wsgi import serve_app

MAX_RESPONSE_BYTES = 1_000_000
TRUST_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")


@pytest.fixture(scope="module")
def certificate_files(tmp_path_factory):
    """The certificate has no Authority Key Identifier, which Python requires by default."""
    return create_certificate_files(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def https_url(shared_harness, certificate_files):
    """The URL of a server with one issuer per path segment, which names its behavior."""
    app = Flask(__name__)
    http_jwks_url = f"{shared_harness.issuer.url}/jwks"
    is_finished = threading.Event()

    def stream_unfinished_body():
        yield b" "
        is_finished.wait()

    @app.get("/<behavior>/.well-known/openid-configuration")
    def get_discovery_document(behavior):
        document = {"issuer": f"{url}/{behavior}", "jwks_uri": f"{url}/{behavior}/jwks"}
        overrides_by_behavior = {
            "other-issuer": {"issuer": f"{url}/valid"},
            "http-jwks-uri": {"jwks_uri": http_jwks_url},
            "large-discovery": {"padding": "x" * MAX_RESPONSE_BYTES},
        }
        return document | overrides_by_behavior.get(behavior, {})

    @app.get("/<behavior>/jwks")
    def get_jwks(behavior):
        match behavior:
            case "https-redirect":
                return Response(stream_unfinished_body(), 302, {"Location": "/valid/jwks"})
            case "http-redirect":
                return redirect(http_jwks_url)
            case "large-jwks":
                return {"keys": shared_harness.issuer.keys, "padding": "x" * MAX_RESPONSE_BYTES}
        return {"keys": shared_harness.issuer.keys}

    with serve_app(app, certificate_files) as url:
        yield url
        is_finished.set()


@pytest.fixture
def start_api(shared_harness, certificate_files):
    """Return a function that starts an API, which trusts the authority only through `trust_variable`."""
    processes = []

    def start_api(issuer_url, trust_variable="SSL_CERT_FILE"):
        settings = {trust_variable: str(certificate_files.authority_path)} if trust_variable else {}
        processes.append(shared_harness.start_process("api", UA_JWT_ISSUER=issuer_url, UA_JWT_JWKS_URL="", **settings))
        return processes[-1]

    yield start_api
    for process in processes:
        process.stop(process.abort_signal)


def assert_keys_rejected(api, expected_error):
    entry, *_ = wait_for_log_entries(api, "signing-keys-unavailable")
    assert expected_error in entry["error"]
    assert not api.is_ready()


@pytest.mark.parametrize("trust_variable", TRUST_VARIABLES)
def test_api_trusts_private_authority(shared_harness, start_api, https_url, trust_variable):
    issuer_url = f"{https_url}/valid"

    api = start_api(issuer_url, trust_variable).wait_until_ready()

    assert shared_harness.get_link(api, generate_uuid(), shared_harness.issuer.issue_token(iss=issuer_url)).ok


def test_api_rejects_unknown_authority(start_api, https_url):
    assert_keys_rejected(start_api(f"{https_url}/valid", trust_variable=None), "unable to get local issuer certificate")


def test_api_rejects_certificate_of_other_host_name(start_api, https_url):
    assert_keys_rejected(start_api(f"{https_url}/valid".replace("127.0.0.1", "localhost")), "Hostname mismatch")


def test_api_follows_https_redirect_without_reading_its_body(start_api, https_url):
    api = start_api(f"{https_url}/https-redirect")

    assert api.wait_until_ready(timeout_seconds=30)


@pytest.mark.parametrize(
    ("behavior", "expected_error"),
    [
        ("other-issuer", "the discovery document's issuer is"),
        ("http-jwks-uri", "is not https"),
        ("http-redirect", "is not https"),
        ("large-discovery", f"openid-configuration exceeds {MAX_RESPONSE_BYTES} bytes"),
        ("large-jwks", f"jwks exceeds {MAX_RESPONSE_BYTES} bytes"),
    ],
)
def test_api_rejects_invalid_discovery_response(start_api, https_url, behavior, expected_error):
    assert_keys_rejected(start_api(f"{https_url}/{behavior}"), expected_error)
