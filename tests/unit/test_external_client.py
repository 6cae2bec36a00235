"""The broker errors after which a librdkafka call is repeated."""

from unittest import mock

import pytest
from confluent_kafka import KafkaError, KafkaException

from scripts.stack.external_client import fetch_committed_offsets


def create_group_client_that_fails_once(error_code):
    group_client = mock.Mock()
    group_client.committed.side_effect = [KafkaException(KafkaError(error_code)), []]
    return group_client


@pytest.mark.parametrize(
    "error_code", [KafkaError.NOT_COORDINATOR, KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError.UNKNOWN_LEADER_EPOCH]
)
def test_request_is_repeated_after_retriable_error(error_code):
    assert fetch_committed_offsets(create_group_client_that_fails_once(error_code), []) == {}


def test_request_raises_non_retriable_error():
    with pytest.raises(KafkaException, match="GROUP_AUTHORIZATION_FAILED"):
        fetch_committed_offsets(create_group_client_that_fails_once(KafkaError.GROUP_AUTHORIZATION_FAILED), [])
