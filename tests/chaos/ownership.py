"""Compares the link endpoint's `IsOwner` and `IsShared` with what a chaos run sent."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from typing import NamedTuple

import msgspec

from runtime.errors import CommandError
from scripts.stack.process import HTTP_TIMEOUT_SECONDS, ServiceProcess
from tests.support.constants import LINK_PATH_TEMPLATE

CONNECTION_COUNT = 32
MAX_ATTEMPTS = 3


class Ownership(NamedTuple):
    owner_id: str
    is_shared: bool


class OwnershipErrors(NamedTuple):
    """The anonymous ids for which each response field was wrong."""

    is_owner: set[str]
    is_shared: set[str]


def find_ownership_errors(
    apis: Sequence[ServiceProcess], token: str, expected_by_anonymous_id: Mapping[str, Ownership]
) -> OwnershipErrors:
    """Ask about the expected owner of every device. Raises `CommandError` if a lookup fails."""
    errors = OwnershipErrors(is_owner=set(), is_shared=set())
    expected_items = list(expected_by_anonymous_id.items())

    def check_devices(connection_index: int) -> None:
        # `requests` would use several times the CPU time of the server.
        port = apis[connection_index % len(apis)].port
        with closing(HTTPConnection("127.0.0.1", port, timeout=HTTP_TIMEOUT_SECONDS)) as connection:
            for anonymous_id, expected in expected_items[connection_index::CONNECTION_COUNT]:
                link = _get_link(connection, token, anonymous_id, expected.owner_id)
                if link["IsOwner"] is not True:
                    errors.is_owner.add(anonymous_id)
                if link["IsShared"] is not expected.is_shared:
                    errors.is_shared.add(anonymous_id)

    with ThreadPoolExecutor(CONNECTION_COUNT) as executor:
        list(executor.map(check_devices, range(CONNECTION_COUNT)))
    return errors


def _get_link(connection: HTTPConnection, token: str, anonymous_id: str, user_id: str) -> dict[str, object]:
    path = f"{LINK_PATH_TEMPLATE.format(anonymous_id)}?userId={user_id}"
    for _ in range(MAX_ATTEMPTS):
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
        response = connection.getresponse()
        body = response.read()
        if response.status == HTTPStatus.OK:
            return msgspec.json.decode(body, type=dict[str, object])
    raise CommandError(f"GET {path} returned {response.status} in the last of {MAX_ATTEMPTS} attempts")
