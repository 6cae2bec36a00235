"""The consumer, the relay and the API together: end-to-end latency, idle CPU usage, and lookup latency under load."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from confluent_kafka import Consumer, Producer

from benchmarks import wrk
from benchmarks.dataset import SessionDataset, insert_guest_sessions, produce_sign_ins
from benchmarks.environment import BenchmarkEnvironment
from benchmarks.receiving import consume_records
from benchmarks.resource_usage import IDLE_CPU_METRIC, measure_idle_cpu_percent
from benchmarks.results import RUN_COUNT, USER_ACTIVITY_SERIES, BenchmarkResults, compute_percentile
from benchmarks.verification import VerificationError
from scripts.stack import external_client
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid
from scripts.stack.process import ServiceProcess
from scripts.stack.stack import LocalStack
from sessions import events

SESSION_COUNT = 400_000  # Each sign-in of each run needs its own device.

SIGN_INS_PER_SECOND = 50
WARM_UP_SECONDS = 1
LATENCY_DURATION_SECONDS = 6
PERCENTILE_RANKS = (50, 99)

BACKLOG_SIZE = 70_000  # Large enough to keep the consumer busy for LOOKUP_DURATION_SECONDS.
BACKLOG_TIMEOUT_SECONDS = 300
LOOKUP_DURATION_SECONDS = 4

_OUTCOMES_COUNTER = "user_activity_signin_outcomes_total"


def run_suite(stack: LocalStack, results: BenchmarkResults) -> None:
    with BenchmarkEnvironment(stack, "pipeline") as environment:
        dataset = SessionDataset(environment, SESSION_COUNT)
        environment.truncate_outbox_and_checkpoint()
        consumer = environment.enter_context(environment.create_process("consumer")).wait_until_ready()
        relay = environment.enter_context(environment.create_process("relay")).wait_until_ready()
        api = environment.enter_context(environment.create_process("api")).wait_until_ready()

        _benchmark_end_to_end_latency(environment, results)
        for process_name, cpu_percent in measure_idle_cpu_percent([consumer, relay, api]).items():
            results.add_sample(IDLE_CPU_METRIC, process_name, cpu_percent)
        for _ in range(RUN_COUNT):
            p95_latency_ms = _measure_lookup_latency_under_load(dataset, consumer, api)
            results.add_sample("lookup p95 ms, consumer at full speed", USER_ACTIVITY_SERIES, p95_latency_ms)


def _benchmark_end_to_end_latency(environment: BenchmarkEnvironment, results: BenchmarkResults) -> None:
    producer = external_client.create_producer(environment.bootstrap_servers, linger_ms=0)
    linked_topic = environment.kafka_prefix + events.TOPICS_BY_EVENT_TYPE[events.EventType.SESSION_LINKED]
    with closing(external_client.create_consumer(environment.bootstrap_servers, linked_topic)) as event_consumer:
        _measure_end_to_end_latencies(environment, producer, event_consumer, WARM_UP_SECONDS)
        for _ in range(RUN_COUNT):
            latencies_ms = _measure_end_to_end_latencies(
                environment, producer, event_consumer, LATENCY_DURATION_SECONDS
            )
            for rank in PERCENTILE_RANKS:
                results.add_sample("sign-in to event ms", f"p{rank}", compute_percentile(latencies_ms, rank))
    producer.flush()


def _measure_end_to_end_latencies(
    environment: BenchmarkEnvironment, producer: Producer, event_consumer: Consumer, duration_seconds: int
) -> list[float]:
    """Return the milliseconds from producing each sign-in to receiving its session-linked event."""
    anonymous_ids = insert_guest_sessions(environment, SIGN_INS_PER_SECOND * duration_seconds)
    sent_at_by_anonymous_id = {}
    with ThreadPoolExecutor(max_workers=1) as executor:
        receive_future = executor.submit(consume_records, event_consumer, len(anonymous_ids), batch_size=1)
        for anonymous_id in anonymous_ids:
            sent_at_by_anonymous_id[anonymous_id] = time.perf_counter()
            user_id = generate_uuid()
            sign_in = build_sign_in_event(anonymous_id, user_id)
            producer.produce(environment.sign_in_topic, value=json.dumps(sign_in), key=user_id)
            time.sleep(1 / SIGN_INS_PER_SECOND)

    latencies_ms = []
    for batch in receive_future.result():
        (record,) = batch.records
        event = json.loads(record.value() or b"")
        sent_at = sent_at_by_anonymous_id.pop(event["AnonymousId"])
        latencies_ms.append((batch.received_at - sent_at) * 1000)
    return latencies_ms


def _measure_lookup_latency_under_load(dataset: SessionDataset, consumer: ServiceProcess, api: ServiceProcess) -> float:
    """Return the p95 latency of lookups, in milliseconds, while `consumer` processes a backlog."""
    environment = dataset.environment
    consumer.stop()
    produce_sign_ins(environment, dataset.generate_sign_ins(BACKLOG_SIZE))
    consumer.start().wait_until_ready()
    wrk_result = wrk.run_wrk(
        api,
        duration_seconds=LOOKUP_DURATION_SECONDS,
        device_number_expression=wrk.build_random_number_expression(dataset.session_count),
        token=environment.stack.issue_token(),
    )
    processed_count = consumer.get_metric(_OUTCOMES_COUNTER)
    if processed_count >= BACKLOG_SIZE:
        raise VerificationError(
            "the sign-ins processed when the lookups ended",
            expected=f"fewer than {BACKLOG_SIZE}",
            actual=processed_count,
        )
    wait_until(
        "the consumer to process the backlog",
        lambda: consumer.get_metric(_OUTCOMES_COUNTER) == BACKLOG_SIZE,
        timeout_seconds=BACKLOG_TIMEOUT_SECONDS,
    )
    return wrk_result.p95_latency_ms
