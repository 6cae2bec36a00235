"""An HTTP client that calls the tracker as one device."""

import time

from scripts.stack.identity import generate_uuid

ACTIVITY_ROUTES = ["start", "track", "heartbeat"]
SESSION_ROUTES = [*ACTIVITY_ROUTES, "link"]  # The routes that start a session if the device has none.
ALL_ROUTES = [*SESSION_ROUTES, "sign-out"]


def build_view_body():
    """Return the JSON fields of a new view."""
    return {"ViewId": generate_uuid(), "PropertyObjectId": generate_uuid()}


def get_refusal_reason(process, response):
    """Return the `reason` that `process` logged for the problem document in `response`."""
    (entry,) = process.get_log_entries("refused", trace_id=response.json()["traceId"])
    return entry["reason"]


def snapshot_tables(db):
    """Return the rows of every table that the tracker can write."""
    tables = ("sessions", "property_object_views", "sign_outs", "outbox")
    return {table: db.execute(f"SELECT * FROM {table} ORDER BY {table}") for table in tables}


class TrackerClient:
    def __init__(self, tracker, issuer, anonymous_id=None):
        self.tracker = tracker
        self.issuer = issuer
        self.anonymous_id = anonymous_id or generate_uuid()

    def issue_token(self, user_id, seconds_ago=0, **claim_overrides):
        """Return the access token of a user who signed in `seconds_ago` seconds ago."""
        claims = {"sub": user_id, "auth_time": time.time() - seconds_ago} | claim_overrides
        return self.issuer.issue_token(**claims)

    def post_route(self, route, token=None, headers=(), data=None, **json_fields):
        """Return the response to a POST with the raw body `data`, or with `json_fields` as a JSON object."""
        request_headers = {"X-Anonymous-Id": self.anonymous_id}
        if token:
            request_headers["Authorization"] = f"Bearer {token}"
        request_headers.update(headers)
        path = f"/api/user-activity/sessions/{route}"
        return self.tracker.send_request("POST", path, headers=request_headers, data=data, json=json_fields or None)

    def track_view(self, token=None, view_id=None):
        """Return the response to a view of a new property object."""
        return self.post_route("track", token, ViewId=view_id or generate_uuid(), PropertyObjectId=generate_uuid())

    def link_session(self, token):
        """Return the outcome of a `link` request, which must succeed."""
        response = self.post_route("link", token)
        assert response.status_code == 200, response.text
        return response.json()["Outcome"]
