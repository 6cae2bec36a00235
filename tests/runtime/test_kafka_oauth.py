"""Tokens for OAUTHBEARER, from a token endpoint whose certificate a private authority issued."""

import time
from unittest import mock
from urllib.parse import unquote_plus

import pytest
from flask import Flask, request
from kafka.errors import KafkaConnectionError
from kafka.net.sasl.oauth import SaslMechanismOAuth

from runtime.errors import ConfigurationError
from runtime.kafka import oauth
from runtime.kafka.settings import KafkaSettings
from runtime.settings import load_settings
from tests.support.private_authority import create_certificate_files
from tests.support.wsgi import serve_app

CLIENT_ID = "relay:1"
CLIENT_SECRET = "ab+cd"
LIFETIME_SECONDS = 1000
TRUST_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")


class TokenEndpoint:
    """Decodes the client's credentials as RFC 6749, section 2.3.1 requires, and numbers its tokens."""

    def __init__(self, authority_path):
        self.authority_path = authority_path
        self.response_overrides = {}
        self.request_forms = []
        self.url = None  # Set while it is served.
        self.app = Flask(__name__)
        self.app.add_url_rule("/token", "token", self._handle_token_request, methods=["POST"])

    def _handle_token_request(self):
        credentials = (unquote_plus(request.authorization.username), unquote_plus(request.authorization.password))
        if credentials != (CLIENT_ID, CLIENT_SECRET):
            return {"error": "invalid_client"}, 401
        self.request_forms.append(request.form.to_dict())
        response = {"access_token": f"token-{len(self.request_forms)}", "expires_in": LIFETIME_SECONDS}
        return {name: value for name, value in (response | self.response_overrides).items() if value is not None}


@pytest.fixture
def untrusted_endpoint(tmp_path, monkeypatch):
    for variable in (*TRUST_VARIABLES, "CURL_CA_BUNDLE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("no_proxy", "*")
    certificate_files = create_certificate_files(tmp_path)
    endpoint = TokenEndpoint(certificate_files.authority_path)
    with serve_app(endpoint.app, certificate_files) as url:
        endpoint.url = f"{url}/token"
        yield endpoint
    oauth.get_token_provider.cache_clear()


@pytest.fixture
def endpoint(untrusted_endpoint, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(untrusted_endpoint.authority_path))
    return untrusted_endpoint


def get_provider(token_url, **overrides):
    fields = {
        "kafka_bootstrap_servers": "127.0.0.1:1",
        "kafka_security_protocol": "SASL_PLAINTEXT",
        "kafka_sasl_mechanism": "OAUTHBEARER",
        "kafka_sasl_username": CLIENT_ID,
        "kafka_sasl_password": CLIENT_SECRET,
        "kafka_oauth_token_url": token_url,
    }
    return oauth.get_token_provider(KafkaSettings(**fields | overrides))


def get_token_after(provider, elapsed_seconds):
    with mock.patch.object(oauth, "time") as clock:
        clock.monotonic.return_value = time.monotonic() + elapsed_seconds
        return provider.token()


def test_token_request_has_form_encoded_credentials_and_scope(endpoint):
    assert get_provider(endpoint.url, kafka_oauth_scope="kafka write").token() == "token-1"
    assert endpoint.request_forms == [{"grant_type": "client_credentials", "scope": "kafka write"}]


def test_token_is_shared_by_clients_with_equal_settings(endpoint):
    assert get_provider(endpoint.url).token() == get_provider(endpoint.url).token()


def test_token_is_reused_until_shortly_before_it_expires(endpoint):
    provider = get_provider(endpoint.url)
    provider.token()
    assert get_token_after(provider, 0.7 * LIFETIME_SECONDS) == "token-1"
    assert get_token_after(provider, 0.85 * LIFETIME_SECONDS) == "token-2"  # kafka-python's earliest reauthentication.


def test_token_is_not_reused_without_expires_in(endpoint):
    endpoint.response_overrides = {"expires_in": None}
    provider = get_provider(endpoint.url)
    assert [provider.token(), provider.token()] == ["token-1", "token-2"]


def test_token_request_raises_kafka_error_when_secret_is_rejected(endpoint):
    with pytest.raises(KafkaConnectionError, match="UA_KAFKA_OAUTH_TOKEN_URL: invalid_client"):
        get_provider(endpoint.url, kafka_sasl_password="ab cd").token()


def test_token_request_raises_kafka_error_when_response_has_no_token(endpoint):
    endpoint.response_overrides = {"access_token": None}
    with pytest.raises(KafkaConnectionError, match="no access_token"):
        get_provider(endpoint.url).token()


@pytest.mark.parametrize("variable", TRUST_VARIABLES)
def test_private_authority_is_trusted_through_variable(untrusted_endpoint, monkeypatch, variable):
    monkeypatch.setenv(variable, str(untrusted_endpoint.authority_path))
    assert get_provider(untrusted_endpoint.url).token() == "token-1"


def test_token_request_fails_when_authority_is_not_trusted(untrusted_endpoint):
    with pytest.raises(KafkaConnectionError, match="certificate verify failed"):
        get_provider(untrusted_endpoint.url).token()


def test_token_request_fails_when_host_name_differs(endpoint):
    with pytest.raises(KafkaConnectionError, match="Hostname mismatch"):
        get_provider(endpoint.url.replace("127.0.0.1", "localhost")).token()


@pytest.mark.parametrize(
    ("extensions", "expected_suffix"),
    [("", b""), ("logicalCluster=lkc-1, identityPoolId = a=b", b"\x01logicalCluster=lkc-1\x01identityPoolId=a=b")],
)
def test_sasl_message_has_configured_extensions(endpoint, extensions, expected_suffix):
    provider = get_provider(endpoint.url, kafka_oauth_extensions=extensions)
    message = SaslMechanismOAuth(sasl_oauth_token_provider=provider).auth_bytes()
    assert message == b"n,,\x01auth=Bearer token-1" + expected_suffix + b"\x01\x01"


@pytest.mark.parametrize("extensions", ["name", "name=", "=value", "auth=value", "a=b,c", "a_b=c", "a=b\x01c=d"])
def test_settings_reject_malformed_extensions(extensions):
    environment = {"UA_KAFKA_BOOTSTRAP_SERVERS": "127.0.0.1:1", "UA_KAFKA_OAUTH_EXTENSIONS": extensions}
    with mock.patch.dict("os.environ", environment), pytest.raises(ConfigurationError, match="OAUTH_EXTENSIONS"):
        load_settings(KafkaSettings)
