"""user-activity without peers: at the default size, at ten times that size, and on skewed data."""

import json
import subprocess
import time
import uuid
from collections import Counter

import msgspec

from benchmarks import api, consumer, relay, wrk
from benchmarks.closer import benchmark_closer
from benchmarks.dataset import DEFAULT_SESSION_COUNT, SAME_USER_GROUPS, SessionDataset, Workload, compute_anonymous_id
from benchmarks.environment import BenchmarkEnvironment
from benchmarks.resource_usage import measure_peak_rss
from benchmarks.results import RUN_COUNT, BenchmarkResults
from benchmarks.verification import assert_equal
from runtime.errors import CommandError
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid
from scripts.stack.process import PYTHON_COMMAND, ServiceProcess, build_environment
from scripts.stack.stack import LocalStack
from sessions.models import Outcome

LARGE_ROW_COUNT = 10_000_000
SIGN_IN_COUNT = 80_000
DEAD_LETTER_COUNT = 100_000
HOT_DEVICE_NUMBER = 0  # Its initial session has ended.
HOT_DEVICE_SESSION_COUNT = 1000
DISTINCT_EVENT_COUNT = 10_000

RELAY_TIMEOUT_SECONDS = 1200
RELAY_POLL_INTERVAL_SECONDS = 0.25

_LOOKUP_RATE_METRIC = "api lookups/s at scale"
_SIGN_IN_RATE_METRIC = "consumer sign-ins/s at scale"
_PUBLISHED_ROWS_COUNTER = "user_activity_outbox_published_total"

_IO_COUNTER_NAMES = ("page reads", "full-page images", "WAL KB")
_SELECT_IO_COUNTERS_SQL = """
SELECT blks_read, wal_fpi, wal_bytes::float / 1000 FROM pg_stat_database, pg_stat_wal WHERE datname = current_database()
"""
# Tables come first, so that the indexes remain if not everything fits.
_PREWARM_SQL = """
CREATE EXTENSION IF NOT EXISTS pg_prewarm;
SELECT pg_prewarm(oid) FROM pg_class
WHERE relnamespace = 'user_activity'::regnamespace AND relkind IN ('r', 'i') ORDER BY relkind DESC;
SELECT pg_stat_force_next_flush()
"""
_INSERT_IDEMPOTENCY_KEYS_SQL = """
INSERT INTO idempotency_keys SELECT 'user-activity-sign-in:' || gen_random_uuid() FROM generate_series(1, %s) ORDER BY 1
"""
_INSERT_ENDED_SESSIONS_SQL = """
INSERT INTO sessions (anonymous_id, user_id, linked_at, status, ended_at, duration)
SELECT %s, gen_random_uuid(), now() - age_days * interval '1 day', 'Inactive', now(), '0'
FROM generate_series(1, %s) age_days
"""
# Multiplies the row count by the parameter. `OFFSET 0` keeps the planner from flattening the ordered subquery.
_MULTIPLY_OUTBOX_ROWS_SQL = """
INSERT INTO outbox (topic, key, payload, headers)
SELECT topic, key, payload, headers
FROM generate_series(2, %s), (SELECT * FROM outbox ORDER BY id OFFSET 0) original_rows
"""


def run_suite(stack: LocalStack, results: BenchmarkResults) -> None:
    _benchmark_outbox_size(stack, results, relay.BACKLOG_SIZE)
    _benchmark_outbox_size(stack, results, relay.BACKLOG_SIZE, use_single_key=True)
    benchmark_closer(stack, results)
    _benchmark_outbox_size(stack, results, LARGE_ROW_COUNT)
    with BenchmarkEnvironment(stack, "large") as large, BenchmarkEnvironment(stack, "default_size") as default:
        datasets = [_create_dataset(default, DEFAULT_SESSION_COUNT), _create_dataset(large, LARGE_ROW_COUNT)]
        for dataset in datasets:
            _benchmark_lookups(dataset, results)
        _benchmark_consumer_pairs(datasets, results)
        for dataset in datasets:
            _benchmark_user_commands(dataset, results)
        _benchmark_hot_device_lookups(default, results)
        _benchmark_hot_device_sign_ins(default, results)
        _benchmark_invalid_sign_ins(default, results)
        _benchmark_dlq_commands(default, results)


def _create_dataset(environment: BenchmarkEnvironment, session_count: int) -> SessionDataset:
    environment.connection.execute(_INSERT_IDEMPOTENCY_KEYS_SQL, [session_count])
    dataset = SessionDataset(environment, session_count)
    environment.truncate_outbox_and_checkpoint()
    return dataset


def _get_series_name(dataset: SessionDataset) -> str:
    return f"{dataset.session_count:,} sessions and keys"


def _benchmark_lookups(dataset: SessionDataset, results: BenchmarkResults) -> None:
    with dataset.environment.create_process("api") as server:
        results.add_sample(_LOOKUP_RATE_METRIC, _get_series_name(dataset), api.measure_lookup_rate(dataset, server))
        results.add_sample("api MB at scale", _get_series_name(dataset), server.get_rss_megabytes())


def _benchmark_consumer_pairs(datasets: list[SessionDataset], results: BenchmarkResults) -> None:
    for _ in range(RUN_COUNT):
        for dataset in datasets:
            # Each dataset starts with as much of itself in shared buffers as fits, and not with the other's pages.
            dataset.environment.connection.execute(_PREWARM_SQL)
            workload = dataset.generate_sign_ins(SIGN_IN_COUNT)
            _benchmark_consumer(dataset.environment, results, _get_series_name(dataset), workload)
    default_series_name, large_series_name = map(_get_series_name, datasets)
    results.ratios["consumer_throughput_at_scale"] = results.compute_ratio(
        _SIGN_IN_RATE_METRIC, default_series_name, large_series_name
    )


def _benchmark_hot_device_lookups(environment: BenchmarkEnvironment, results: BenchmarkResults) -> None:
    anonymous_id = compute_anonymous_id(HOT_DEVICE_NUMBER)
    environment.connection.execute(_INSERT_ENDED_SESSIONS_SQL, [anonymous_id, HOT_DEVICE_SESSION_COUNT])
    with environment.create_process("api") as server:
        wrk_result = wrk.run_wrk(
            server.wait_until_ready(),
            duration_seconds=api.LOOKUP_DURATION_SECONDS,
            device_number_expression=str(HOT_DEVICE_NUMBER),
            token=environment.stack.issue_token(),
        )
    series_name = f"a device with {HOT_DEVICE_SESSION_COUNT:,} sessions"
    results.add_sample(_LOOKUP_RATE_METRIC, series_name, wrk_result.requests_per_second)


def _benchmark_hot_device_sign_ins(environment: BenchmarkEnvironment, results: BenchmarkResults) -> None:
    anonymous_id = compute_anonymous_id(HOT_DEVICE_NUMBER)
    user_id = generate_uuid()
    environment.connection.execute("INSERT INTO sessions (anonymous_id) VALUES (%s)", [anonymous_id])
    workload = Workload(
        sign_ins=[build_sign_in_event(anonymous_id, user_id) for _ in range(SIGN_IN_COUNT)],
        expected_outcome_counts=Counter({Outcome.LINKED: 1, Outcome.SKIPPED_ALREADY_LINKED: SIGN_IN_COUNT - 1}),
    )
    _benchmark_consumer(environment, results, "one user on that device", workload)


def _benchmark_invalid_sign_ins(environment: BenchmarkEnvironment, results: BenchmarkResults) -> None:
    """Consume sign-ins whose user id is not a Guid. Each leaves a dead letter in the outbox."""
    workload = Workload(
        sign_ins=[build_sign_in_event(None, user_id=str(index)) for index in range(DEAD_LETTER_COUNT)],
        expected_outcome_counts=Counter({Outcome.FAILED: DEAD_LETTER_COUNT}),
    )
    _benchmark_consumer(environment, results, "dead letters", workload)


def _benchmark_consumer(
    environment: BenchmarkEnvironment, results: BenchmarkResults, series_name: str, workload: Workload
) -> None:
    counters_before = environment.connection.execute(_SELECT_IO_COUNTERS_SQL).fetchall()[0]
    measurement = consumer.measure_throughput(environment, workload)
    counters_after = environment.connection.execute(_SELECT_IO_COUNTERS_SQL).fetchall()[0]
    for name, before, after in zip(_IO_COUNTER_NAMES, counters_before, counters_after, strict=True):
        results.add_sample(f"{name} per sign-in", series_name, (after - before) / len(workload.sign_ins))
    results.add_sample(_SIGN_IN_RATE_METRIC, series_name, measurement.items_per_second)
    results.add_sample("consumer MB at scale", series_name, measurement.peak_rss_megabytes)


def _benchmark_user_commands(dataset: SessionDataset, results: BenchmarkResults) -> None:
    """Time the commands for one user, including the interpreter's start-up."""
    environment, series_name = dataset.environment, _get_series_name(dataset)
    user_id = compute_anonymous_id(SAME_USER_GROUPS[0])
    for arguments in (["explain", user_id], ["export", "--user", user_id], ["erase", "--user", user_id]):
        started_at = time.perf_counter()
        _run_command(environment, *arguments)
        results.add_sample(f"seconds for {arguments[0]}", series_name, time.perf_counter() - started_at)
    session_count = environment.fetch_value(f"SELECT count(*) FROM sessions WHERE user_id = '{user_id}'")
    assert_equal("the erased user's session count", expected=0, actual=session_count)


def _run_command(environment: BenchmarkEnvironment, *arguments: str) -> bytes:
    command = [*PYTHON_COMMAND, "-m", "scripts", *arguments]
    return subprocess.check_output(command, env=build_environment(environment.settings))


def _benchmark_dlq_commands(environment: BenchmarkEnvironment, results: BenchmarkResults) -> None:
    with environment.create_process("relay"):
        wait_until(
            "the relay to publish the dead letters",
            lambda: not environment.fetch_value("SELECT EXISTS (SELECT FROM outbox)"),
        )
    metric_name = f"seconds for {DEAD_LETTER_COUNT:,} dead letters"
    for subcommand in ("list", "dismiss"):
        started_at = time.perf_counter()
        dead_letters = json.loads(_run_command(environment, "dlq", subcommand, "--all", "--json"))
        assert_equal(f"the row count of `dlq {subcommand}`", expected=DEAD_LETTER_COUNT, actual=len(dead_letters))
        results.add_sample(metric_name, f"dlq {subcommand}", time.perf_counter() - started_at)


def _benchmark_outbox_size(
    stack: LocalStack, results: BenchmarkResults, row_count: int, *, use_single_key: bool = False
) -> None:
    series_name = "a single key" if use_single_key else f"{row_count:,} rows"
    with BenchmarkEnvironment(stack, f"outbox{uuid.uuid4().hex[:8]}") as environment:
        _fill_outbox(environment, row_count, use_single_key=use_single_key)
        with environment.create_process("relay") as process, measure_peak_rss(process.wait_until_ready()) as peak_rss:
            results.add_sample("relay rows/s at scale", series_name, _measure_publish_rate(process, row_count))
        assert_equal("the outbox row count", expected=0, actual=environment.fetch_value("SELECT count(*) FROM outbox"))
        results.add_sample("relay MB at scale", series_name, peak_rss.megabytes)


def _fill_outbox(environment: BenchmarkEnvironment, row_count: int, *, use_single_key: bool) -> None:
    """Insert `row_count` rows, which must be a multiple of `DISTINCT_EVENT_COUNT`."""
    messages = relay.generate_events(DISTINCT_EVENT_COUNT)
    if use_single_key:
        topic, key = messages[0].topic, messages[0].key
        messages = [msgspec.structs.replace(message, topic=topic, key=key) for message in messages]
    relay.insert_outbox_rows(environment, messages)
    environment.connection.execute(_MULTIPLY_OUTBOX_ROWS_SQL, [row_count // DISTINCT_EVENT_COUNT])
    environment.connection.execute("CHECKPOINT")


def _measure_publish_rate(relay_process: ServiceProcess, row_count: int) -> float:
    """Return the rows per second from now until `relay_process` has published `row_count` rows in total."""
    initial_count = relay_process.get_metric(_PUBLISHED_ROWS_COUNTER)
    started_at = time.perf_counter()
    while (published_count := relay_process.get_metric(_PUBLISHED_ROWS_COUNTER)) < row_count:
        if time.perf_counter() - started_at > RELAY_TIMEOUT_SECONDS:
            raise CommandError(
                f"timed out after {RELAY_TIMEOUT_SECONDS} s with {published_count:.0f} of {row_count} rows published"
            )
        time.sleep(RELAY_POLL_INTERVAL_SECONDS)
    elapsed_seconds = time.perf_counter() - started_at
    assert_equal("the published row count", expected=row_count, actual=published_count)
    return (row_count - initial_count) / elapsed_seconds
