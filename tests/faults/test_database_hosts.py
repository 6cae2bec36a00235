"""Every process, when the first of two database hosts accepts connections but does not respond."""

import time
from concurrent.futures import ThreadPoolExecutor

from closer.main import SWEEP_INTERVAL_SECONDS
from scripts.stack.child import wait_until
from scripts.stack.identity import build_sign_in_event, generate_uuid
from scripts.topics import ALL_TOPICS
from tests.support.constants import ANNA, SESSION_LINKED_TOPIC
from tests.support.database import get_past_time
from tests.support.harness import wait_for_log_entries
from tests.support.proxy import ProxyMode, build_multi_host_url
from tests.support.tracker_client import TrackerClient

PROCESS_NAMES = ("consumer", "relay", "api", "tracker", "closer")
HOST_SWITCH_TIMEOUT_SECONDS = 30
SWEEP_DURATION_SECONDS = 5
CONCURRENT_REQUEST_COUNT = 16


def start_processes(harness, proxy):
    """Both hosts lead to the same server. Only the first is behind `proxy`."""
    harness.kafka_client.create_topics(*ALL_TOPICS)
    return {
        name: harness.start_process(
            name, UA_DATABASE_URL=build_multi_host_url(proxy.url, harness.db.get_role_url(name))
        )
        for name in PROCESS_NAMES
    }


def insert_idle_session(db):
    return db.insert_session(last_activity_at=get_past_time(minutes=59))


def start_session(harness, tracker):
    return TrackerClient(tracker, harness.issuer).post_route("start").status_code


def wait_until_sign_ins_and_requests_succeed(harness, processes):
    deadline = time.monotonic() + HOST_SWITCH_TIMEOUT_SECONDS
    harness.kafka_client.produce_messages(build_sign_in_event(harness.db.insert_session().anonymous_id, ANNA))
    conditions_by_description = {
        "the tracker to start a session": lambda: start_session(harness, processes["tracker"]) == 204,
        "the API to respond": lambda: harness.get_link(processes["api"], generate_uuid()).ok,
        "the sign-in's event": lambda: harness.kafka_client.count_records(SESSION_LINKED_TOPIC),
    }
    for description, condition in conditions_by_description.items():
        wait_until(description, condition, deadline - time.monotonic())


def test_processes_use_second_host_when_first_is_unresponsive_at_start(harness, db, proxy):
    proxy.mode = ProxyMode.BLACKHOLE
    insert_idle_session(db)
    processes = start_processes(harness, proxy)
    for process in processes.values():
        wait_for_log_entries(process, "started")

    wait_until_sign_ins_and_requests_succeed(harness, processes)
    wait_for_log_entries(processes["closer"], "sessions-ended", timeout_seconds=HOST_SWITCH_TIMEOUT_SECONDS)

    # These requests open the pool's other connections at the same time. None may try the first host.
    with ThreadPoolExecutor(CONCURRENT_REQUEST_COUNT) as executor:
        futures = [
            executor.submit(start_session, harness, processes["tracker"]) for _ in range(CONCURRENT_REQUEST_COUNT)
        ]
    assert {future.result() for future in futures} == {204}


def test_processes_switch_to_second_host_when_first_becomes_unresponsive(harness, db, proxy):
    processes = start_processes(harness, proxy)
    for process in processes.values():
        process.wait_until_ready()

    proxy.mode = ProxyMode.BLACKHOLE
    sweep_deadline = time.monotonic() + SWEEP_INTERVAL_SECONDS + SWEEP_DURATION_SECONDS
    insert_idle_session(db)

    wait_until_sign_ins_and_requests_succeed(harness, processes)
    wait_for_log_entries(processes["closer"], "sessions-ended", timeout_seconds=sweep_deadline - time.monotonic())
    assert processes["closer"].get_log_entries("retrying") == []  # Its probe had already found the second host.
    for process in processes.values():
        assert process.is_ready(), process.name
