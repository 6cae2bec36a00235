"""The tracker while another writer holds sessions locked."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import pytest

from tests.support.tracker_client import TrackerClient

HEARTBEATS_PER_SECOND = 20
LOAD_SECONDS = 4  # Longer than the request timeout, so that queued requests expire while new ones arrive.
HEARTBEAT_COUNT = HEARTBEATS_PER_SECOND * LOAD_SECONDS
POOL_SIZE = 8


def get_tracker_backend_ids(db):
    """Return the process ids of the tracker's current connections."""
    rows = db.execute(
        "SELECT pid FROM pg_stat_activity "
        "WHERE datname = current_database() AND application_name = 'user-activity-tracker'"
    )
    return {row.pid for row in rows}


@pytest.mark.parametrize("locked_device_count", [1, 5 * POOL_SIZE])
def test_other_devices_succeed_on_same_connections_when_locked_devices_send_heartbeats(
    shared_harness, shared_tracker, shared_db, locked_device_count
):
    locked_clients = [
        TrackerClient(shared_tracker, shared_harness.issuer, anonymous_id)
        for anonymous_id in shared_db.insert_guest_sessions(locked_device_count)
    ]
    locked_futures = []
    other_futures = []
    backend_ids = set()

    with shared_db.connect() as lock_connection, ThreadPoolExecutor(HEARTBEAT_COUNT) as executor:
        lock_connection.execute("SELECT FROM sessions FOR UPDATE")
        for locked_client in islice(cycle(locked_clients), HEARTBEAT_COUNT):
            locked_futures.append(executor.submit(locked_client.post_route, "heartbeat"))
            other_client = TrackerClient(shared_tracker, shared_harness.issuer)
            other_futures.append(executor.submit(other_client.post_route, "heartbeat"))
            backend_ids |= get_tracker_backend_ids(shared_db)
            time.sleep(1 / HEARTBEATS_PER_SECOND)

    assert {future.result().status_code for future in other_futures} == {204}
    assert {future.result().status_code for future in locked_futures} == {503}
    assert len(backend_ids) <= POOL_SIZE
    assert locked_clients[0].post_route("heartbeat").status_code == 204
