"""Throughput of the link endpoint against plain Flask and FastAPI, and of the tracker."""

import random
import time

from benchmarks import wrk
from benchmarks.dataset import (
    DEFAULT_SESSION_COUNT,
    GROUP_COUNT,
    SHARED_GROUP,
    SessionDataset,
    compute_anonymous_id,
    get_expected_owner,
)
from benchmarks.environment import BenchmarkEnvironment
from benchmarks.results import RUN_COUNT, SQL_BASELINE_SERIES, USER_ACTIVITY_SERIES, BenchmarkResults
from benchmarks.tracker import benchmark_tracker
from benchmarks.verification import assert_equal
from scripts.stack.child import reserve_free_port
from scripts.stack.process import PYTHON_COMMAND, ServiceProcess
from scripts.stack.stack import LocalStack
from sessions.queries import get_device_links

THROUGHPUT_METRIC = "api lookups/s"
PLAIN_FLASK_SERIES = "plain_flask"
FASTAPI_SERIES = "fastapi"

WORKER_COUNT = 2  # For the peers. It equals the default of UA_WORKERS.
WARM_UP_SECONDS = 2
LOOKUP_DURATION_SECONDS = 6
HEALTH_CHECK_DURATION_SECONDS = 3
VERIFIED_DEVICE_COUNT = 100
SQL_BASELINE_QUERY_COUNT = 5000


def run_suite(stack: LocalStack, results: BenchmarkResults) -> None:
    with BenchmarkEnvironment(stack, "api") as environment:
        dataset = SessionDataset(environment, DEFAULT_SESSION_COUNT)
        environment.truncate_outbox_and_checkpoint()
        for _ in range(RUN_COUNT):
            _benchmark_lookups(dataset, results)
        benchmark_tracker(dataset, results)
    results.ratios |= {
        "api_throughput_vs_plain_flask": results.compute_ratio(THROUGHPUT_METRIC, PLAIN_FLASK_SERIES),
        "api_throughput_vs_fastapi": results.compute_ratio(THROUGHPUT_METRIC, FASTAPI_SERIES),
        "api_share_of_sql_alone": results.compute_ratio(THROUGHPUT_METRIC, SQL_BASELINE_SERIES),
    }


def measure_lookup_rate(dataset: SessionDataset, server: ServiceProcess) -> float:
    """Return the lookups per second of a started `server`, after verifying its responses for a sample of devices."""
    token = dataset.environment.stack.issue_token()
    random_device = wrk.build_random_number_expression(dataset.session_count)
    server.wait_until_ready()
    wrk.run_wrk(server, duration_seconds=WARM_UP_SECONDS, device_number_expression=random_device, token=token)
    wrk_result = wrk.run_wrk(
        server, duration_seconds=LOOKUP_DURATION_SECONDS, device_number_expression=random_device, token=token
    )
    for device_number in random.sample(range(dataset.session_count), VERIFIED_DEVICE_COUNT):
        _verify_link_response(server, token, device_number)
    return wrk_result.requests_per_second


def _verify_link_response(server: ServiceProcess, token: str, device_number: int) -> None:
    anonymous_id = compute_anonymous_id(device_number)
    path = wrk.LINK_PATH_TEMPLATE % (anonymous_id, anonymous_id)
    body = server.send_request("GET", path, headers={"Authorization": f"Bearer {token}"}).json()
    expected_owner = get_expected_owner(device_number)
    expected_fields = {
        "AnonymousId": anonymous_id,
        "UserId": expected_owner,
        "IsOwner": expected_owner is not None,
        "IsShared": device_number % GROUP_COUNT == SHARED_GROUP,
        "IsCurrent": True,
    }
    for name, expected in expected_fields.items():
        assert_equal(f"{name} from {server.name}", expected=expected, actual=body[name])


def _benchmark_lookups(dataset: SessionDataset, results: BenchmarkResults) -> None:
    """Add one sample for each server, and one for each of the HTTP and SQL baselines."""
    for series_name, server in _create_servers(dataset.environment).items():
        with server:
            results.add_sample(THROUGHPUT_METRIC, series_name, measure_lookup_rate(dataset, server))
            results.add_sample("api MB", series_name, server.get_rss_megabytes())
            if series_name == USER_ACTIVITY_SERIES:
                results.add_sample(THROUGHPUT_METRIC, "HTTP alone", _measure_http_baseline(dataset, server))
    results.add_sample(THROUGHPUT_METRIC, SQL_BASELINE_SERIES, _measure_sql_baseline(dataset))


def _create_servers(environment: BenchmarkEnvironment) -> dict[str, ServiceProcess]:
    """Return the servers by series name. The peers share a port, so only one can run at a time."""
    port = str(reserve_free_port())
    gunicorn_options = [f"--bind=127.0.0.1:{port}", f"--workers={WORKER_COUNT}", "--no-control-socket"]
    flask_command = [*PYTHON_COMMAND, "-m", "gunicorn", *gunicorn_options, "benchmarks.peers.plain_flask:app"]
    uvicorn_options = [f"--port={port}", f"--workers={WORKER_COUNT}", "--no-access-log", "--no-proxy-headers"]
    fastapi_command = [*PYTHON_COMMAND, "-m", "uvicorn", *uvicorn_options, "benchmarks.peers.fastapi_app:app"]
    metrics_directory = environment.stack.work_directory / "fastapi"
    metrics_directory.mkdir(exist_ok=True)
    return {
        USER_ACTIVITY_SERIES: environment.create_process("api"),
        PLAIN_FLASK_SERIES: environment.create_process("flask", flask_command, UA_PORT=port),
        FASTAPI_SERIES: environment.create_process(
            "fastapi", fastapi_command, UA_PORT=port, PROMETHEUS_MULTIPROC_DIR=str(metrics_directory)
        ),
    }


def _measure_http_baseline(dataset: SessionDataset, server: ServiceProcess) -> float:
    """Return the requests per second of a route that verifies no token and executes no query."""
    wrk_result = wrk.run_wrk(
        server,
        duration_seconds=HEALTH_CHECK_DURATION_SECONDS,
        request_expression=wrk.HEALTH_CHECK_REQUEST,
        token=dataset.environment.stack.issue_token(),
    )
    return wrk_result.requests_per_second


def _measure_sql_baseline(dataset: SessionDataset) -> float:
    """Return the lookups per second on one connection, in batches as large as one worker's share of wrk's clients."""
    batch_size = wrk.CONNECTION_COUNT // WORKER_COUNT
    batches = [
        [compute_anonymous_id(random.randrange(dataset.session_count)) for _ in range(batch_size)]
        for _ in range(SQL_BASELINE_QUERY_COUNT)
    ]
    started_at = time.perf_counter()
    with dataset.environment.database.use_connection() as connection:
        for anonymous_ids in batches:
            get_device_links(connection, anonymous_ids)
    return batch_size * len(batches) / (time.perf_counter() - started_at)
