"""The service's topics, their configuration, and their creation."""

from collections.abc import Mapping

from kafka import errors

from consumer.settings import DEAD_LETTER_TOPIC, SIGN_IN_TOPIC
from relay.queries import MAX_ROW_BYTES
from runtime.errors import CommandError
from runtime.kafka.clients import open_admin_client
from runtime.kafka.settings import KafkaSettings
from sessions.events import TOPICS_BY_EVENT_TYPE

DEFAULT_PARTITION_COUNT = 6
DEFAULT_REPLICATION_FACTOR = 3
# A dead letter is the original record, uncompressed and with more headers.
DEAD_LETTER_MAX_BYTES = MAX_ROW_BYTES + (1 << 20)

type TopicConfigs = Mapping[str, Mapping[str, str]]


def build_owned_topics(dead_letter_max_bytes: int = DEAD_LETTER_MAX_BYTES) -> TopicConfigs:
    return {
        **{topic: {} for topic in TOPICS_BY_EVENT_TYPE.values()},
        # A dead letter can be the only remaining copy of its record, so it does not expire.
        DEAD_LETTER_TOPIC: {"max.message.bytes": str(dead_letter_max_bytes), "retention.ms": "-1"},
    }


OWNED_TOPICS = build_owned_topics()
ALL_TOPICS: TopicConfigs = {SIGN_IN_TOPIC: {}, **OWNED_TOPICS}


def create_topics(
    settings: KafkaSettings,
    topics: TopicConfigs,
    partition_count: int = DEFAULT_PARTITION_COUNT,
    replication_factor: int | None = None,
) -> dict[str, bool]:
    """Create the missing topics, and return for each topic whether it is new. Raises `CommandError`."""
    with open_admin_client(settings) as client:
        if replication_factor is None:
            replication_factor = min(DEFAULT_REPLICATION_FACTOR, len(client.describe_cluster()["brokers"]))
        # With one in-sync replica, `acks=all` would wait only for the leader.
        durability_config = {"min.insync.replicas": "2"} if replication_factor >= DEFAULT_REPLICATION_FACTOR else {}
        topic_specs = {
            settings.kafka_prefix + topic: {
                "num_partitions": partition_count,
                "replication_factor": replication_factor,
                "configs": {**durability_config, **config},
            }
            for topic, config in topics.items()
        }
        is_new_by_topic = {}
        for result in client.create_topics(topic_specs, raise_errors=False)["topics"]:
            error_class = errors.for_code(result["error_code"])
            if error_class not in (errors.NoError, errors.TopicAlreadyExistsError):
                raise CommandError(f"cannot create {result['name']}: {error_class.__name__}: {result['error_message']}")
            is_new_by_topic[result["name"]] = error_class is errors.NoError
        client.wait_for_topics(list(topic_specs))
        return dict(sorted(is_new_by_topic.items()))
