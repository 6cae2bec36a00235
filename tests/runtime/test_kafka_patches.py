"""Each fault that `runtime.kafka.patches` works around, without the patches and with them.

If a `test_unpatched_*` test fails after an upgrade, kafka-python has fixed that fault: delete the patch and its tests.
"""

import json
import socket
import subprocess
import sys

import pytest

from runtime.kafka.patches import RECORDS_PER_SIZE_CHECK
from tests.runtime import kafka_scenarios
from tests.runtime.kafka_scenarios import LARGE_RECORD_COUNT, LARGE_VALUE_BYTES
from tests.support.constants import REPOSITORY_ROOT

TOPIC = "scenario"
LARGE_BATCH_BYTES = LARGE_RECORD_COUNT * LARGE_VALUE_BYTES


def run_scenario(scenario, *arguments, patched):
    mode = "patched" if patched else "unpatched"
    command = [sys.executable, "-m", kafka_scenarios.__name__, mode, scenario.__name__, *arguments]
    output = subprocess.check_output(command, cwd=REPOSITORY_ROOT, timeout=60)
    return json.loads(output)


@pytest.fixture
def closed_address():
    """An address on loopback that rejects connections, because its socket is bound but does not listen."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


@pytest.fixture
def topic_arguments(kafka_client):
    """The bootstrap servers, and the name of a topic that has one partition."""
    kafka_client.create_topics(TOPIC, partitions=1)
    return kafka_client.bootstrap_servers, kafka_client.prefix + TOPIC


@pytest.fixture
def large_records(kafka_client, topic_arguments):
    """Records that are compressed, so that one fetch response holds them all."""
    values = [bytes(LARGE_VALUE_BYTES)] * LARGE_RECORD_COUNT
    kafka_client.produce_messages(*values, topic=TOPIC, config={"compression_type": "zstd"})


def test_unpatched_decoder_fails_after_concurrent_compilation():
    assert "TypeError" in run_scenario(kafka_scenarios.decode_responses_concurrently, patched=False)


def test_patched_decoder_succeeds_after_concurrent_compilation():
    assert run_scenario(kafka_scenarios.decode_responses_concurrently, patched=True) == ["decoded", "decoded"]


def test_unpatched_batch_raises_at_invalid_header_name():
    result = run_scenario(kafka_scenarios.read_batch_with_invalid_header_name, patched=False)
    assert result["error"] == "CorruptRecordError"
    assert result["values"] == ["first"]


def test_patched_batch_reads_past_invalid_header_name():
    result = run_scenario(kafka_scenarios.read_batch_with_invalid_header_name, patched=True)
    assert result["error"] is None
    assert result["values"] == ["first", "second", "third"]


def test_unpatched_batch_is_decompressed_at_once():
    peak_bytes = run_scenario(kafka_scenarios.measure_peak_bytes_of_compressed_batch, "zstd", patched=False)
    assert peak_bytes > LARGE_BATCH_BYTES


@pytest.mark.parametrize("codec", ["gzip", "lz4", "zstd"])
def test_patched_batch_is_decompressed_record_by_record(codec):
    peak_bytes = run_scenario(kafka_scenarios.measure_peak_bytes_of_compressed_batch, codec, patched=True)
    assert peak_bytes < LARGE_BATCH_BYTES / 3


def test_unpatched_fetcher_raises_at_empty_control_batch():
    assert "StopIteration" in run_scenario(kafka_scenarios.read_empty_control_batch, patched=False)


def test_patched_fetcher_skips_empty_control_batch():
    assert run_scenario(kafka_scenarios.read_empty_control_batch, patched=True) is None


def test_unpatched_poll_has_no_limit_on_decompressed_bytes(topic_arguments, large_records):
    record_counts = run_scenario(kafka_scenarios.count_records_per_poll, *topic_arguments, patched=False)
    assert record_counts == [LARGE_RECORD_COUNT]


def test_patched_poll_ends_at_byte_limit(topic_arguments, large_records):
    record_counts = run_scenario(kafka_scenarios.count_records_per_poll, *topic_arguments, patched=True)
    assert max(record_counts) == RECORDS_PER_SIZE_CHECK


def test_unpatched_empty_fetch_erases_leader_epoch(kafka_client, topic_arguments):
    kafka_client.produce_messages(b"value", topic=TOPIC)
    assert run_scenario(kafka_scenarios.get_leader_epoch_after_empty_fetch, *topic_arguments, patched=False) == -1


def test_patched_empty_fetch_keeps_leader_epoch(kafka_client, topic_arguments):
    kafka_client.produce_messages(b"value", topic=TOPIC)
    assert run_scenario(kafka_scenarios.get_leader_epoch_after_empty_fetch, *topic_arguments, patched=True) == 0


def test_unpatched_consumer_abandons_join_after_poll_timeout(topic_arguments):
    scenario = kafka_scenarios.count_assigned_partitions_after_interrupted_join
    assert run_scenario(scenario, *topic_arguments, patched=False) == 1


def test_patched_consumer_finishes_join_after_poll_timeout(topic_arguments):
    scenario = kafka_scenarios.count_assigned_partitions_after_interrupted_join
    assert run_scenario(scenario, *topic_arguments, patched=True) == 2


def test_unpatched_bootstrap_raises_timeout_without_cause(closed_address):
    result = run_scenario(kafka_scenarios.bootstrap_from_closed_port, closed_address, patched=False)
    assert result["raised"].startswith("KafkaTimeoutError")
    assert "KafkaConnectionError" not in result["raised"]
    assert result["captured"] == []


def test_patched_bootstrap_captures_cause(closed_address):
    result = run_scenario(kafka_scenarios.bootstrap_from_closed_port, closed_address, patched=True)
    assert result["captured"][0].startswith("KafkaConnectionError")


def test_unpatched_close_logs_cancelled_requests_as_errors(kafka_client):
    scenario = kafka_scenarios.close_connection_with_requests_in_flight
    entries = run_scenario(scenario, kafka_client.bootstrap_servers, patched=False)
    logger_names = {entry["logger"] for entry in entries if "Cancelled" in entry["message"]}
    assert logger_names == {"kafka.cluster", "kafka.coordinator"}


def test_patched_close_logs_no_errors(kafka_client):
    scenario = kafka_scenarios.close_connection_with_requests_in_flight
    assert run_scenario(scenario, kafka_client.bootstrap_servers, patched=True) == []
