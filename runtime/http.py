"""The trust and redirect policy of outgoing HTTP requests."""

from typing import Any, override
from urllib.parse import urljoin, urlsplit

import requests
from requests.adapters import HTTPAdapter

from runtime.tls import create_client_context


class _SystemTrustAdapter(HTTPAdapter):
    """Adds the system's trust store to the authorities of requests, which are certifi's or `REQUESTS_CA_BUNDLE`."""

    def __init__(self) -> None:
        super().__init__()
        self._ssl_context = create_client_context()

    @override
    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host_parameters, pool_options = super().build_connection_pool_key_attributes(*arguments, **options)
        return host_parameters, {**pool_options, "ssl_context": self._ssl_context}


def configure_session(session: requests.Session) -> None:
    session.mount("https://", _SystemTrustAdapter())
    session.hooks["response"].append(_check_redirect)


def reject_downgrade(source_url: str, target_url: str) -> None:
    """Raises `ValueError` if an https URL leads to one that is not https."""
    if urlsplit(source_url).scheme == "https" and urlsplit(target_url).scheme != "https":
        raise ValueError(f"{source_url} leads to {target_url}, which is not https")


def _check_redirect(response: requests.Response, **_: Any) -> None:
    if response.is_redirect:
        response.close()  # requests would otherwise read the body, without a size limit.
        reject_downgrade(response.url, urljoin(response.url, response.headers["Location"]))
