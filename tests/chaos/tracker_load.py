"""The tracker requests that a chaos run sends, and their expected results."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from threading import Event

import requests

from scripts.stack.identity import generate_uuid
from scripts.stack.process import ServiceProcess
from scripts.stack.stack import LocalStack
from tests.chaos.ownership import Ownership

DEVICE_INTERVAL_SECONDS = 0.1
RETRY_INTERVAL_SECONDS = 0.2
RETRY_TIMEOUT_SECONDS = 90


@dataclass(frozen=True, kw_only=True)
class TrackerDevice:
    anonymous_id: str
    view_id: str
    expected_ownership: Ownership
    has_wrong_response: bool
    started_at: float  # Unix times.
    finished_at: float


class TrackerLoadGenerator:
    """Simulates browsers on new devices, and guests who start sessions on the devices that receive sign-ins."""

    def __init__(
        self, stack: LocalStack, trackers: Sequence[ServiceProcess], sign_in_anonymous_ids: Sequence[str], seed: int
    ) -> None:
        self.devices: list[TrackerDevice] = []
        self._stack = stack
        self._trackers = trackers
        self._sign_in_anonymous_ids = sign_in_anonymous_ids
        self._rng = random.Random(seed)

    def generate_requests(self, stop_requested: Event) -> None:
        while not stop_requested.is_set():
            self.devices.append(self._simulate_device())
            # This starts a session only if the device has no Active one.
            self._post_with_retry("start", self._rng.choice(self._sign_in_anonymous_ids), None, {})
            time.sleep(DEVICE_INTERVAL_SECONDS)

    def _simulate_device(self) -> TrackerDevice:
        """On a new device, a guest opens a view, two users sign in, and the first user's stale token is rejected."""
        started_at = time.time()
        anonymous_id = generate_uuid()
        view_id = generate_uuid()
        wrong_routes = []

        def post_and_check(route: str, token: str | None, expected_status: HTTPStatus, **body: str) -> None:
            if self._post_with_retry(route, anonymous_id, token, body) != expected_status:
                wrong_routes.append(route)

        post_and_check("track", None, HTTPStatus.NO_CONTENT, ViewId=view_id, PropertyObjectId=generate_uuid())

        first_token = self._stack.issue_token(generate_uuid())
        post_and_check("link", first_token, HTTPStatus.OK)
        post_and_check("heartbeat", first_token, HTTPStatus.NO_CONTENT, ViewId=view_id)

        second_user_id = generate_uuid()
        post_and_check("link", self._stack.issue_token(second_user_id), HTTPStatus.OK)
        post_and_check("link", first_token, HTTPStatus.CONFLICT)

        return TrackerDevice(
            anonymous_id=anonymous_id,
            view_id=view_id,
            expected_ownership=Ownership(owner_id=second_user_id, is_shared=True),
            has_wrong_response=bool(wrong_routes),
            started_at=started_at,
            finished_at=time.time(),
        )

    def _post_with_retry(self, route: str, anonymous_id: str, token: str | None, body: dict[str, str]) -> int:
        """Return the first status other than 503 from a random tracker, or 503 after `RETRY_TIMEOUT_SECONDS`."""
        path = f"/api/user-activity/sessions/{route}"
        headers = {"X-Anonymous-Id": anonymous_id}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            tracker = self._rng.choice(self._trackers)
            try:
                status = tracker.send_request("POST", path, json=body, headers=headers).status_code
            except requests.RequestException:
                status = HTTPStatus.SERVICE_UNAVAILABLE
            if status != HTTPStatus.SERVICE_UNAVAILABLE:
                return status
            time.sleep(RETRY_INTERVAL_SECONDS)
        return HTTPStatus.SERVICE_UNAVAILABLE
