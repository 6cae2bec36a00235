"""A Keycloak server in development mode, and a client of its admin and OpenID endpoints."""

import html
import os
import re
import secrets
import tarfile
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from scripts.stack.child import ChildProcess, reserve_free_port
from scripts.stack.process import create_http_session
from scripts.stack.programs import find_java, resolve_classpath

REALM = "site"
PASSWORD = secrets.token_hex(16)  # Of the administrator, the users and the clients.
REDIRECT_URI = "http://127.0.0.1/callback"  # It is never requested.
HTTP_TIMEOUT_SECONDS = 60

_POM_PATH = Path(__file__).with_suffix(".xml")


class KeycloakServer(ChildProcess):
    def __init__(self, directory):
        """Extract the distribution into `directory`, because Keycloak writes to its installation."""
        (archive_path,) = Path(resolve_classpath(_POM_PATH)).parent.glob("*.tar.gz")
        with tarfile.open(archive_path) as archive:
            archive.extractall(directory)
        (script_path,) = directory.glob("*/bin/kc.sh")
        port = reserve_free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.issuer_url = f"{self.url}/realms/{REALM}"
        environment = os.environ | {
            "JAVA": str(find_java()),
            "JAVA_OPTS_APPEND": "-XX:TieredStopAtLevel=1",
            "KC_BOOTSTRAP_ADMIN_USERNAME": "admin",
            "KC_BOOTSTRAP_ADMIN_PASSWORD": PASSWORD,
        }
        command = [script_path, "start-dev", "--cache=local", "--http-host=127.0.0.1", f"--http-port={port}"]
        super().__init__("Keycloak", command, directory / "keycloak.log", env=environment)

    def is_ready(self):
        try:
            return _send_request("GET", f"{self.url}/realms/master").ok
        except OSError:
            return False

    def create_realm(self):
        self._send_admin_request("POST", "", {"realm": REALM, "enabled": True})

    def create_resource(self, path, **representation):
        """Create a resource of the realm, such as one of `clients`, and return its id."""
        response = self._send_admin_request("POST", f"/{REALM}/{path}", representation)
        return response.headers["Location"].rpartition("/")[2]

    def add_default_scope(self, client_uuid, scope_uuid):
        self._send_admin_request("PUT", f"/{REALM}/clients/{client_uuid}/default-client-scopes/{scope_uuid}")

    def create_user(self, username):
        """Return the user's id. The profile is complete, so that signing in needs only the password form."""
        return self.create_resource(
            "users",
            username=username,
            enabled=True,
            firstName=username,
            lastName=username,
            email=f"{username}@example.com",
            credentials=[{"type": "password", "value": PASSWORD}],
        )

    def request_tokens(self, client_id, grant_type, *, realm=REALM, **parameters):
        """Return the token endpoint's response as a dict. A public client's secret is ignored."""
        form = {"client_id": client_id, "client_secret": PASSWORD, "grant_type": grant_type, **parameters}
        response = _send_request("POST", f"{self.url}/realms/{realm}/protocol/openid-connect/token", data=form)
        assert response.ok, response.text
        return response.json()

    def sign_in(self, client_id, username):
        """Run the authorization code flow as a browser does, and return the token endpoint's response."""
        query = {"client_id": client_id, "response_type": "code", "scope": "openid", "redirect_uri": REDIRECT_URI}
        page = _send_request("GET", f"{self.issuer_url}/protocol/openid-connect/auth", params=query)
        form_url = html.unescape(re.search(r'action="([^"]+)"', page.text)[1])
        # The cookies are copied, because requests does not send a `Secure` cookie over http.
        redirect = _send_request(
            "POST", form_url, data={"username": username, "password": PASSWORD}, cookies=page.cookies.get_dict()
        )
        (code,) = parse_qs(urlsplit(redirect.headers["Location"]).query)["code"]
        return self.request_tokens(client_id, "authorization_code", code=code, redirect_uri=REDIRECT_URI)

    def _send_admin_request(self, method, path, body=None):
        tokens = self.request_tokens("admin-cli", "password", realm="master", username="admin", password=PASSWORD)
        headers = {"Authorization": f"Bearer {tokens['access_token']}"}
        response = _send_request(method, f"{self.url}/admin/realms{path}", headers=headers, json=body)
        assert response.ok, response.text
        return response


def _send_request(method, url, **options):
    with create_http_session() as session:
        return session.request(method, url, timeout=HTTP_TIMEOUT_SECONDS, allow_redirects=False, **options)
