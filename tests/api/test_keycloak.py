"""Both web apps with the tokens of a real Keycloak. The realm and the settings are those of docs/deployment.md."""

import re

import pytest

from scripts.stack.identity import generate_uuid
from scripts.stack.issuer import SCOPE
from tests.support.constants import REPOSITORY_ROOT
from tests.support.keycloak import PASSWORD, REDIRECT_URI, KeycloakServer
from tests.support.tracker_client import TrackerClient, get_refusal_reason

START_TIMEOUT_SECONDS = 600

pytestmark = [pytest.mark.tools, pytest.mark.timeout(START_TIMEOUT_SECONDS + 240)]

# Matches a setting and its value in the first column of issuers, which is Keycloak's.
SETTING_ROW_PATTERN = re.compile(r"^\| `(UA_\w*JWT_\w+)` \| `([^`]+)`", re.MULTILINE)
FAVORITES_CLIENT = "favorites"
SITE_CLIENT = "site"
# Its ID tokens have our audience too, so only their kind distinguishes them from access tokens.
ID_TOKEN_AUDIENCE_CLIENT = "site-with-id-token-audience"


def create_client(keycloak, client_id, *, add_to_id_token=False, **representation):
    """Create a client with the Audience mapper, and return its id."""
    mapper = {
        "name": "user-activity",
        "protocol": "openid-connect",
        "protocolMapper": "oidc-audience-mapper",
        "config": {
            "included.custom.audience": "user-activity",
            "access.token.claim": "true",
            "id.token.claim": str(add_to_id_token).lower(),
        },
    }
    return keycloak.create_resource(
        "clients", clientId=client_id, redirectUris=[REDIRECT_URI], protocolMappers=[mapper], **representation
    )


@pytest.fixture(scope="module")
def keycloak(tmp_path_factory):
    with KeycloakServer(tmp_path_factory.mktemp("keycloak")) as keycloak:
        keycloak.wait_until_ready(START_TIMEOUT_SECONDS)
        keycloak.create_realm()
        scope_uuid = keycloak.create_resource(
            "client-scopes", name=SCOPE, protocol="openid-connect", attributes={"include.in.token.scope": "true"}
        )
        favorites_uuid = create_client(keycloak, FAVORITES_CLIENT, secret=PASSWORD, serviceAccountsEnabled=True)
        keycloak.add_default_scope(favorites_uuid, scope_uuid)
        create_client(keycloak, SITE_CLIENT, publicClient=True, directAccessGrantsEnabled=True)
        create_client(keycloak, ID_TOKEN_AUDIENCE_CLIENT, publicClient=True, add_to_id_token=True)
        yield keycloak


@pytest.fixture(scope="module")
def anna_id(keycloak):
    return keycloak.create_user("anna")


@pytest.fixture(scope="module")
def tokens(keycloak, anna_id):
    """Tokens by kind."""
    site_tokens = keycloak.sign_in(SITE_CLIENT, "anna")
    return {
        "service": keycloak.request_tokens(FAVORITES_CLIENT, "client_credentials")["access_token"],
        "user": site_tokens["access_token"],
        "user of favorites client": keycloak.sign_in(FAVORITES_CLIENT, "anna")["access_token"],
        "ID": site_tokens["id_token"],
        "ID with our audience": keycloak.sign_in(ID_TOKEN_AUDIENCE_CLIENT, "anna")["id_token"],
        "refresh": site_tokens["refresh_token"],
    }


@pytest.fixture(scope="module")
def documented_settings(keycloak):
    rows = SETTING_ROW_PATTERN.findall((REPOSITORY_ROOT / "docs/deployment.md").read_text())
    settings = {name: value.replace("https://HOST/realms/REALM", keycloak.issuer_url) for name, value in rows}
    return settings | {"UA_JWT_JWKS_URL": ""}  # The harness sets it, which would disable discovery.


@pytest.fixture(scope="module")
def api(shared_harness, documented_settings):
    return shared_harness.start_process_and_wait("api", **documented_settings)


@pytest.fixture(scope="module")
def tracker(shared_harness, documented_settings):
    return shared_harness.start_process_and_wait("tracker", **documented_settings)


@pytest.fixture
def client(tracker, shared_db):
    return TrackerClient(tracker, issuer=None)


def test_api_reports_user_whose_access_token_linked_session(shared_harness, api, client, tokens, anna_id):
    assert client.post_route("link", tokens["user"]).json() == {"Outcome": "linked"}

    link = shared_harness.get_link(api, client.anonymous_id, tokens["service"]).json()

    assert link["UserId"] == anna_id


@pytest.mark.parametrize(
    ("kind", "expected_status_code", "expected_reason"),
    [
        ("user", 403, "claim auth_time"),
        ("user of favorites client", 403, "claim auth_time"),
        ("ID", 401, "InvalidAudienceError"),
        ("ID with our audience", 403, "claim auth_time"),
        ("refresh", 401, "no signing key"),
    ],
)
def test_api_rejects_token_of_user(shared_harness, api, tokens, kind, expected_status_code, expected_reason):
    response = shared_harness.get_link(api, generate_uuid(), tokens[kind])

    assert response.status_code == expected_status_code
    assert expected_reason in get_refusal_reason(api, response)


@pytest.mark.parametrize(
    ("kind", "expected_reason"),
    [
        ("service", "issued to a service"),
        ("ID", "InvalidAudienceError"),
        ("ID with our audience", "is an ID token"),
        ("refresh", "no signing key"),
    ],
)
def test_tracker_rejects_token_that_is_not_access_token_of_user(client, tokens, kind, expected_reason):
    response = client.post_route("link", tokens[kind])

    assert response.status_code == 401
    assert expected_reason in get_refusal_reason(client.tracker, response)


def test_tracker_rejects_refreshed_token_after_sign_out(keycloak, client, tokens):
    assert client.post_route("link", tokens["user"]).status_code == 200
    assert client.post_route("sign-out", tokens["user"]).status_code == 204

    refreshed_tokens = keycloak.request_tokens(SITE_CLIENT, "refresh_token", refresh_token=tokens["refresh"])

    assert client.post_route("heartbeat", refreshed_tokens["access_token"]).status_code == 409


def test_password_grant_token_switches_user_only_on_link(keycloak, client, shared_db, anna_id):
    shared_db.insert_session(client.anonymous_id, anna_id)
    keycloak.create_user("boris")
    token = keycloak.request_tokens(SITE_CLIENT, "password", username="boris", password=PASSWORD)["access_token"]

    assert "no usable auth_time" in get_refusal_reason(client.tracker, client.post_route("start", token))
    assert client.post_route("link", token).json() == {"Outcome": "user-switched"}
