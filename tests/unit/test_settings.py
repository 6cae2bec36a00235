"""Reading and validating settings from the environment."""

import os

import pytest

from consumer.settings import ConsumerSettings
from runtime.errors import ConfigurationError
from runtime.kafka.settings import KafkaSettings
from runtime.settings import load_settings, parse_csv

PASSWORD = "secret-password"
DATABASE_URL = f"postgresql://user:{PASSWORD}@127.0.0.1/activity"
REQUIRED_VARIABLES = {"UA_DATABASE_URL": DATABASE_URL, "UA_KAFKA_BOOTSTRAP_SERVERS": "127.0.0.1:9092"}
SASL_VARIABLES = {"UA_KAFKA_SECURITY_PROTOCOL": "SASL_PLAINTEXT", "UA_KAFKA_SASL_USERNAME": "user"}


@pytest.fixture
def load_with_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith("UA_"):
            monkeypatch.delenv(name)

    def load_with_variables(settings_class, **variables):
        for name, value in (REQUIRED_VARIABLES | variables).items():
            monkeypatch.setenv(name, str(value))
        return load_settings(settings_class)

    return load_with_variables


def test_value_is_stripped_and_converted_to_field_type(load_with_variables):
    settings = load_with_variables(ConsumerSettings, UA_PORT=" 9000\n", UA_STALE_GUARD="linked-at")
    assert settings.port == 9000
    assert settings.stale_guard == "linked-at"


def test_unset_or_empty_variable_uses_default(load_with_variables):
    settings = load_with_variables(ConsumerSettings, UA_PORT="")
    assert settings.port == 8081
    assert settings.host == "127.0.0.1"


def test_value_is_read_from_file_without_byte_order_mark_or_newline(load_with_variables, tmp_path):
    path = tmp_path / "database_url"
    path.write_text(f"{DATABASE_URL}\r\n", encoding="utf-8-sig")
    settings = load_with_variables(ConsumerSettings, UA_DATABASE_URL="", UA_DATABASE_URL_FILE=path)
    assert settings.database_url == DATABASE_URL


def test_repr_omits_secrets(load_with_variables):
    assert PASSWORD not in repr(load_with_variables(ConsumerSettings))


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ({"UA_DATABASE_URL": " "}, "UA_DATABASE_URL is required"),
        ({"UA_DATABASE_URL": f"postgres//user:{PASSWORD}@host"}, "UA_DATABASE_URL is not valid"),
        ({"UA_DATABASE_URL_FILE": "missing-file"}, "UA_DATABASE_URL and UA_DATABASE_URL_FILE are both set"),
        ({"UA_PORT_FILE": "missing-file"}, "UA_PORT_FILE cannot be read"),
        ({"UA_PORT": "http"}, "UA_PORT is not valid"),
        ({"UA_PORT": "0"}, "UA_PORT is not valid"),
        ({"UA_PORT": "65536"}, "UA_PORT is not valid"),
        ({"UA_STALE_GUARD": "newest"}, "UA_STALE_GUARD is not valid: use one of sign-in-time, linked-at"),
    ],
)
def test_invalid_process_setting_is_reported_by_name(load_with_variables, variables, expected_message):
    with pytest.raises(ConfigurationError, match=expected_message) as raised:
        load_with_variables(ConsumerSettings, **variables)
    assert PASSWORD not in str(raised.value)


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ({"UA_KAFKA_BOOTSTRAP_SERVERS": "first:9092 second:9092"}, "UA_KAFKA_BOOTSTRAP_SERVERS is not valid"),
        ({"UA_KAFKA_PREFIX": "a/b"}, "UA_KAFKA_PREFIX is not valid"),
        ({"UA_KAFKA_SECURITY_PROTOCOL": "TLS"}, "use one of PLAINTEXT, SSL, SASL_PLAINTEXT, SASL_SSL"),
        ({"UA_KAFKA_SASL_USERNAME": "user"}, "UA_KAFKA_SECURITY_PROTOCOL must be SASL_SSL or SASL_PLAINTEXT"),
        ({"UA_KAFKA_SSL_CAFILE": "ca.pem"}, "UA_KAFKA_SECURITY_PROTOCOL must be SSL or SASL_SSL"),
        ({"UA_KAFKA_SECURITY_PROTOCOL": "SSL", "UA_KAFKA_SSL_CAFILE": "missing.pem"}, "CAFILE is not usable"),
        (SASL_VARIABLES, "UA_KAFKA_SASL_PASSWORD is required"),
        (
            SASL_VARIABLES | {"UA_KAFKA_SASL_PASSWORD": PASSWORD, "UA_KAFKA_SASL_MECHANISM": "OAUTHBEARER"},
            "UA_KAFKA_OAUTH_TOKEN_URL is required",
        ),
    ],
)
def test_invalid_kafka_setting_is_reported_by_name(load_with_variables, variables, expected_message):
    with pytest.raises(ConfigurationError, match=expected_message):
        load_with_variables(KafkaSettings, **variables)


@pytest.mark.parametrize("servers", ["kafka", "first:9092, second:9092", "[::1]:9092", "SSL://kafka:9093"])
def test_bootstrap_servers_accept_common_formats(load_with_variables, servers):
    assert load_with_variables(KafkaSettings, UA_KAFKA_BOOTSTRAP_SERVERS=servers).kafka_bootstrap_servers == servers


def test_parse_csv_omits_empty_items():
    assert parse_csv(" first,, second ,") == ["first", "second"]
