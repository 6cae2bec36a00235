"""A broker that requires TLS, a client certificate and SASL, with exactly the ACLs that the docs list.

Its certificate is from a private authority, and has no Authority Key Identifier.
"""

from contextlib import closing

import pytest
from kafka.errors import KafkaConnectionError

from consumer.settings import SIGN_IN_TOPIC
from runtime.kafka import clients
from runtime.kafka.settings import KafkaSettings
from scripts.stack.child import reserve_free_port
from scripts.stack.identity import build_sign_in_event
from scripts.stack.kafka import KafkaBroker
from tests.support.constants import ANNA, SESSION_LINKED_TOPIC
from tests.support.harness import ServiceHarness, wait_for_log_entries
from tests.support.kafka import KafkaHelper
from tests.support.private_authority import create_certificate_files
from tests.support.secured_kafka import (
    SASL_PASSWORD,
    Acl,
    build_broker_config,
    build_scram_format_options,
    grant_acl,
    read_documented_acls,
)

UNAUTHORIZED_TOPIC = "unauthorized"
TOKEN_SUBJECT = "favorites"  # The principal of the tokens that the issuer grants to clients.
INVALID_PASSWORD = "hunter2"


@pytest.fixture
def secured_harness(db, issuer, world_readable_directory, tmp_path, monkeypatch):
    certificate_files = create_certificate_files(world_readable_directory)
    secured_address = f"127.0.0.1:{reserve_free_port()}"
    acls = read_documented_acls()
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={issuer.url}/jwks")
    broker = KafkaBroker(
        world_readable_directory / "kafka",
        config=build_broker_config(certificate_files, issuer.url),
        listener=f"SASL_SSL://{secured_address}",
        format_options=build_scram_format_options(acls),
    )
    with broker:
        kafka_client = KafkaHelper(broker.wait_until_ready().bootstrap_servers)
        for acl in acls:
            grant_acl(kafka_client, acl)
        with closing(ServiceHarness(db, kafka_client, issuer, tmp_path)) as harness:
            harness.settings |= {
                "UA_KAFKA_BOOTSTRAP_SERVERS": secured_address,
                "UA_KAFKA_SECURITY_PROTOCOL": "SASL_SSL",
                "UA_KAFKA_SSL_CAFILE": str(certificate_files.authority_path),
                "UA_KAFKA_SSL_CERTFILE": str(certificate_files.key_and_certificate_path),
                "UA_KAFKA_SASL_PASSWORD": SASL_PASSWORD,
            }
            yield harness


def test_each_principal_works_with_documented_acls_and_errors_name_their_cause(secured_harness, monkeypatch):
    """The steps share one broker, because it takes about ten seconds to start."""
    harness = secured_harness
    assert harness.run_command("topics", "create", UA_KAFKA_SASL_USERNAME="topics").stderr == ""
    harness.kafka_client.create_topics(SIGN_IN_TOPIC, UNAUTHORIZED_TOPIC)
    consumer = harness.start_process("consumer", UA_KAFKA_SASL_USERNAME="consumer")
    relay = harness.start_process("relay", UA_KAFKA_SASL_USERNAME="relay")
    consumer.wait_until_ready()
    relay.wait_until_ready()

    assert_sign_in_and_dead_letter_are_published(harness)
    assert_topic_is_blocked_until_write_acl_is_granted(harness, relay)
    assert_commands_read_dead_letter_with_each_sasl_mechanism(harness)
    assert_connection_errors_name_their_cause(harness)
    assert_broker_certificate_is_verified(harness, monkeypatch)
    assert SASL_PASSWORD not in consumer.log_path.read_text()


def assert_sign_in_and_dead_letter_are_published(harness):
    event = build_sign_in_event(harness.db.insert_session().anonymous_id, ANNA)
    harness.kafka_client.produce_messages(b"poison", event)
    harness.kafka_client.wait_until_committed(2)
    assert len(harness.wait_and_read_topic(SESSION_LINKED_TOPIC)) == 1


def assert_topic_is_blocked_until_write_acl_is_granted(harness, relay):
    harness.db.insert_outbox_row(UNAUTHORIZED_TOPIC)
    blocked_entry = wait_for_log_entries(relay, "topic-blocked", topic=UNAUTHORIZED_TOPIC)[0]
    assert "TopicAuthorizationFailed" in blocked_entry["error"]

    write_acl = Acl(principal="relay", resource_type="Topic", resource_name=UNAUTHORIZED_TOPIC, operations=["Write"])
    grant_acl(harness.kafka_client, write_acl)
    assert len(harness.wait_and_read_topic(UNAUTHORIZED_TOPIC)) == 1


def assert_commands_read_dead_letter_with_each_sasl_mechanism(harness):
    read_acl = Acl(
        principal=TOKEN_SUBJECT, resource_type="Topic", resource_name="pin.user-activity.*", operations=["Read"]
    )
    grant_acl(harness.kafka_client, read_acl)

    status = harness.run_json_command("status", expected_exit_code=1, UA_KAFKA_SASL_USERNAME="status")  # SCRAM.
    assert status["consumer_lag"]["records"] == 0
    assert status["dead_letters"]["open"] == 1

    plain_settings = {"UA_KAFKA_SASL_MECHANISM": "PLAIN", "UA_KAFKA_SASL_USERNAME": "dlq"}
    assert len(harness.run_json_command("dlq", "list", **plain_settings)) == 1

    oauth_settings = {
        "UA_KAFKA_SASL_MECHANISM": "OAUTHBEARER",
        "UA_KAFKA_SASL_USERNAME": "client",
        "UA_KAFKA_OAUTH_TOKEN_URL": f"{harness.issuer.url}/token",
        "UA_KAFKA_OAUTH_EXTENSIONS": "logicalCluster=lkc-1, identityPoolId=pool-1",
    }
    assert len(harness.run_json_command("dlq", "list", **oauth_settings)) == 1


def assert_connection_errors_name_their_cause(harness):
    # Each of the three clients waits for the bootstrap timeout, so they run concurrently.
    invalid_credentials = {"UA_KAFKA_SASL_USERNAME": "relay", "UA_KAFKA_SASL_PASSWORD": INVALID_PASSWORD}
    rejected_processes = [harness.start_process(name, **invalid_credentials) for name in ("consumer", "relay")]
    result_without_ca = harness.run_command("topics", "create", UA_KAFKA_SASL_USERNAME="topics", UA_KAFKA_SSL_CAFILE="")

    assert result_without_ca.returncode == 1
    assert "certificate verify failed" in result_without_ca.stderr
    for process in rejected_processes:
        assert "rejected the user name or password" in wait_for_log_entries(process, "retrying")[0]["error"]
        assert INVALID_PASSWORD not in process.log_path.read_text()


def assert_broker_certificate_is_verified(harness, monkeypatch):
    monkeypatch.setattr(clients, "CONNECT_TIMEOUT_MS", 2000)
    valid_fields = {
        name.removeprefix("UA_").lower(): value for name, value in harness.settings.items() if "_KAFKA_" in name
    } | {"kafka_sasl_username": "relay"}

    other_authority_path = create_certificate_files(harness.work_directory).authority_path
    with pytest.raises(KafkaConnectionError, match="certificate verify failed"):
        clients.create_network_client(KafkaSettings(**valid_fields | {"kafka_ssl_cafile": str(other_authority_path)}))

    other_address = valid_fields["kafka_bootstrap_servers"].replace("127.0.0.1", "localhost")
    with pytest.raises(KafkaConnectionError, match="Hostname mismatch"):
        clients.create_network_client(KafkaSettings(**valid_fields | {"kafka_bootstrap_servers": other_address}))
