"""The `topics create` command."""

from consumer.settings import DEAD_LETTER_TOPIC, SIGN_IN_TOPIC
from scripts.topics import OWNED_TOPICS


def test_topics_create_creates_only_missing_owned_topics(harness, kafka_client):
    existing_topic, *missing_topics = OWNED_TOPICS
    kafka_client.create_topics(existing_topic, partitions=1)

    completed_process = harness.run_command("topics", "create", "--partitions", "2")

    assert completed_process.returncode == 0
    assert completed_process.stdout.count("created") == len(missing_topics)
    assert SIGN_IN_TOPIC not in kafka_client.list_topics()  # The identity service owns it.
    assert len(kafka_client.list_partitions(existing_topic)) == 1
    for topic in missing_topics:
        assert len(kafka_client.list_partitions(topic)) == 2


def test_topics_create_sets_dead_letter_size_limit(harness, kafka_client):
    assert harness.run_command("topics", "create", "--dead-letter-max-bytes", "2000000").returncode == 0

    assert kafka_client.get_topic_config(DEAD_LETTER_TOPIC, "max.message.bytes") == "2000000"
    assert kafka_client.get_topic_config(DEAD_LETTER_TOPIC, "retention.ms") == "-1"


def test_topics_create_creates_nothing_when_topics_exist(harness, kafka_client):
    kafka_client.create_topics(*OWNED_TOPICS, partitions=1)

    completed_process = harness.run_command("topics", "create")

    assert completed_process.returncode == 0
    assert "created" not in completed_process.stdout


def test_topics_create_prints_one_line_when_replication_factor_exceeds_broker_count(harness):
    completed_process = harness.run_command("topics", "create", "--replication-factor", "99")

    assert completed_process.returncode == 1
    assert len(completed_process.stderr.splitlines()) == 1
    assert "InvalidReplicationFactor" in completed_process.stderr
