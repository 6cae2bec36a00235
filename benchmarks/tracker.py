"""Throughput of each route of the tracker. It has no peer."""

from functools import partial

from benchmarks import wrk
from benchmarks.dataset import GROUP_COUNT, GUEST_GROUPS, SessionDataset
from benchmarks.results import RUN_COUNT, BenchmarkResults
from benchmarks.verification import assert_equal
from scripts.stack.identity import generate_uuid

WARM_UP_SECONDS = 1
DURATION_SECONDS = 2
UNLIMITED_SESSIONS_PER_MINUTE = "10000000"  # All requests come from one address.

_REQUEST_TEMPLATE = (
    'wrk.format("POST", "/api/user-activity/sessions/{route}",'
    ' {{["X-Anonymous-Id"] = {device}, Authorization = wrk.headers.Authorization}}, {body})'
)
_VIEW_BODY = """string.format('{"ViewId": "%s", "PropertyObjectId": "%s"}', random_id(), random_id())"""


def benchmark_tracker(dataset: SessionDataset, results: BenchmarkResults) -> None:
    """`heartbeat` and `track` use existing guest sessions, `link` and `sign-out` new devices, and `start` both."""
    environment = dataset.environment
    random_index = wrk.build_random_number_expression(dataset.session_count // GROUP_COUNT)
    user_token = environment.stack.issue_token(generate_uuid())
    tracker = environment.create_process("tracker", UA_SESSIONS_PER_MINUTE=UNLIMITED_SESSIONS_PER_MINUTE)

    def measure_rate(
        route: str,
        *,
        device: str = "anonymous_id",
        body: str = '"{}"',
        token: str | None = None,
        seconds: int = DURATION_SECONDS,
    ) -> float:
        wrk_result = wrk.run_wrk(
            tracker,
            duration_seconds=seconds,
            request_expression=_REQUEST_TEMPLATE.format(route=route, device=device, body=body),
            device_number_expression=f"{random_index} * {GROUP_COUNT} + {GUEST_GROUPS.start}",
            token=token,
        )
        return wrk_result.requests_per_second

    add_sample = partial(results.add_sample, "tracker requests/s")
    with tracker:
        tracker.wait_until_ready()
        measure_rate("heartbeat", seconds=WARM_UP_SECONDS)
        for _ in range(RUN_COUNT):
            add_sample("heartbeat", measure_rate("heartbeat"))
            add_sample("start, existing session", measure_rate("start"))
            add_sample("track", measure_rate("track", body=_VIEW_BODY))
        _verify_activity(dataset)
        for _ in range(RUN_COUNT):
            add_sample("start, new session", measure_rate("start", device="random_id()"))
            add_sample("link", measure_rate("link", device="random_id()", token=user_token))
            add_sample("sign-out", measure_rate("sign-out", device="random_id()", token=user_token))


def _verify_activity(dataset: SessionDataset) -> None:
    session_count = dataset.environment.fetch_value("SELECT count(*) FROM sessions")
    assert_equal("the session count after heartbeats", expected=dataset.session_count, actual=session_count)
    is_recent = dataset.environment.fetch_value("SELECT max(last_activity_at) > now() - interval '1 min' FROM sessions")
    assert_equal("whether heartbeats updated last_activity_at", expected=True, actual=is_recent)
