"""Throughput of the closer on a backlog of idle sessions, and its effect on concurrent sign-ins. Part of `scale`."""

import json
import time

from benchmarks.dataset import SessionDataset, insert_guest_sessions
from benchmarks.environment import BenchmarkEnvironment
from benchmarks.resource_usage import measure_peak_rss
from benchmarks.results import USER_ACTIVITY_SERIES, BenchmarkResults
from benchmarks.verification import assert_equal
from scripts.stack import external_client
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid
from scripts.stack.stack import LocalStack
from sessions import events

SESSION_COUNT = 1_120_000  # Nine in ten are Active and idle, so the backlog is about one million.
SIGN_INS_PER_INTERVAL = 5
SIGN_IN_INTERVAL_SECONDS = 0.5

_ENDED_SESSIONS_COUNTER = "user_activity_closer_sessions_ended_total"
_COUNT_IDLE_SESSIONS_SQL = """
SELECT count(*) FROM sessions WHERE status = 'Active' AND last_activity_at < now() - interval '30 min'
"""


def benchmark_closer(stack: LocalStack, results: BenchmarkResults) -> None:
    with BenchmarkEnvironment(stack, "closer") as environment:
        SessionDataset(environment, SESSION_COUNT)
        environment.truncate_outbox_and_checkpoint()
        backlog_size = environment.fetch_value(_COUNT_IDLE_SESSIONS_SQL)
        _measure_closer_throughput(environment, backlog_size, results)

        ended_topic = events.TOPICS_BY_EVENT_TYPE[events.EventType.SESSION_ENDED]
        event_count = environment.count_outbox_rows_by_topic().get(ended_topic, 0)
        assert_equal(f"the outbox row count of {ended_topic}", expected=backlog_size, actual=event_count)
        assert_equal("the idle session count", expected=0, actual=environment.fetch_value(_COUNT_IDLE_SESSIONS_SQL))


def _measure_closer_throughput(environment: BenchmarkEnvironment, backlog_size: int, results: BenchmarkResults) -> None:
    producer = external_client.create_producer(environment.bootstrap_servers, linger_ms=0)
    with (
        environment.create_process("consumer") as consumer,
        environment.create_process("closer") as closer,
        measure_peak_rss(closer.wait_until_ready()) as peak_rss,
    ):
        consumer.wait_until_ready()
        initial_ended_count = closer.get_metric(_ENDED_SESSIONS_COUNTER)
        started_at = time.perf_counter()
        sign_in_count = 0
        while closer.get_metric(_ENDED_SESSIONS_COUNTER) < backlog_size:
            for anonymous_id in insert_guest_sessions(environment, SIGN_INS_PER_INTERVAL):
                sign_in = build_sign_in_event(anonymous_id, generate_uuid())
                producer.produce(environment.sign_in_topic, value=json.dumps(sign_in))
                sign_in_count += 1
            time.sleep(SIGN_IN_INTERVAL_SECONDS)
        sessions_per_second = (backlog_size - initial_ended_count) / (time.perf_counter() - started_at)
        results.add_sample("closer sessions/s", f"a backlog of {backlog_size:,}", sessions_per_second)

        producer.flush()
        wait_until(
            f"the consumer to link {sign_in_count} sessions",
            lambda: consumer.get_metric("user_activity_sessions_linked_total") == sign_in_count,
        )
        count_under_250_ms = consumer.get_metric("user_activity_signin_consume_duration_ms_bucket", le="250.0")
        percent_under_250_ms = 100 * count_under_250_ms / sign_in_count
        results.add_sample("% of sign-ins stored within 250 ms", "beside the closer", percent_under_250_ms)
    results.add_sample("closer peak MB", USER_ACTIVITY_SERIES, peak_rss.megabytes)
