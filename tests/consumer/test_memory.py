"""The consumer's peak memory while it reads a backlog of large records."""

import re
from pathlib import Path

import pytest

from consumer.settings import SIGN_IN_TOPIC
from tests.support.consumer import LINKED_SESSIONS, build_guest_sign_ins

MAX_RSS_BYTES = 256_000_000
RECORD_COUNT = 400
PADDING = "x" * 900_000
MAX_BATCH_BYTES = 1_000_000_000

PRODUCER_CONFIGS = {
    "zstd, one record per batch": {"compression_type": "zstd", "batch_num_messages": 1},
    "zstd, one batch": {
        "compression_type": "zstd",
        "batch_size": MAX_BATCH_BYTES,
        "message_max_bytes": MAX_BATCH_BYTES,
        "linger_ms": 60_000,
    },
    "uncompressed": {"compression_type": "none"},
}


def get_peak_rss_bytes(process):
    status_text = Path(f"/proc/{process.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status_text)[1]) * 1024


@pytest.mark.parametrize("producer_config", PRODUCER_CONFIGS.values(), ids=PRODUCER_CONFIGS)
def test_memory_stays_under_limit_for_backlog_of_large_records(harness, db, kafka_client, producer_config):
    kafka_client.create_topics(SIGN_IN_TOPIC)
    events = [event | {"Padding": PADDING} for event in build_guest_sign_ins(db, RECORD_COUNT)]
    kafka_client.produce_messages(*events, config=producer_config)

    consumer = harness.start_process("consumer")
    kafka_client.wait_until_committed(RECORD_COUNT)

    assert db.count_rows(LINKED_SESSIONS) == RECORD_COUNT
    assert get_peak_rss_bytes(consumer) < MAX_RSS_BYTES
