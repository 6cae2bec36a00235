"""Connection and security settings for Kafka."""

import ssl
from typing import Annotated, Literal

import msgspec

from runtime.errors import ConfigurationError
from runtime.settings import HttpUrl, Settings, parse_csv
from runtime.tls import create_client_context

_BOOTSTRAP_SERVERS_PATTERN = r"^(\s*(\w+://)?([\w.-]+|\[[\w:.]+\])(:\d{1,5})?\s*(,|$))+$"
# RFC 7628 allows letters in a name, and reserves the name `auth`.
_OAUTH_EXTENSIONS_PATTERN = r"^(\s*(?!auth\s*=)[A-Za-z]+\s*=[\x20-\x2b\x2d-\x7e]+(,|$))+$"


class KafkaSettings(Settings, frozen=True, kw_only=True):
    kafka_bootstrap_servers: Annotated[str, msgspec.Meta(pattern=_BOOTSTRAP_SERVERS_PATTERN)]
    kafka_prefix: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9._-]{1,100}$")] = ""
    kafka_security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    kafka_ssl_cafile: str | None = None
    kafka_ssl_certfile: str | None = None
    kafka_ssl_keyfile: str | None = None
    kafka_ssl_password: str = ""
    kafka_sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = "SCRAM-SHA-512"
    kafka_sasl_username: str = ""
    kafka_sasl_password: str = ""
    kafka_oauth_token_url: HttpUrl | None = None
    kafka_oauth_scope: str | None = None
    kafka_oauth_extensions: Annotated[str, msgspec.Meta(pattern=_OAUTH_EXTENSIONS_PATTERN)] = ""

    def __post_init__(self) -> None:
        self._validate_sasl()
        if (self.kafka_ssl_cafile or self.kafka_ssl_certfile) and "SSL" not in self.kafka_security_protocol:
            raise ConfigurationError("UA_KAFKA_SECURITY_PROTOCOL must be SSL or SASL_SSL to use certificates")
        self.create_ssl_context()

    def list_bootstrap_servers(self) -> list[str]:
        """Return each `HOST[:PORT]`, without a scheme such as `PLAINTEXT://`."""
        return [server.rpartition("://")[2] for server in parse_csv(self.kafka_bootstrap_servers)]

    def create_ssl_context(self) -> ssl.SSLContext | None:
        """Return None without TLS. Raises `ConfigurationError` if a certificate or key file is not usable."""
        if "SSL" not in self.kafka_security_protocol:
            return None
        try:
            context = create_client_context(self.kafka_ssl_cafile)
        except OSError as error:
            raise ConfigurationError(f"UA_KAFKA_SSL_CAFILE is not usable: {error}") from None
        if self.kafka_ssl_certfile:
            try:
                context.load_cert_chain(self.kafka_ssl_certfile, self.kafka_ssl_keyfile, self.kafka_ssl_password)
            except OSError as error:
                names = "UA_KAFKA_SSL_CERTFILE, UA_KAFKA_SSL_KEYFILE or UA_KAFKA_SSL_PASSWORD"
                raise ConfigurationError(f"{names} is not usable: {error}") from None
        return context

    def _validate_sasl(self) -> None:
        if "SASL" not in self.kafka_security_protocol:
            if self.kafka_sasl_username:
                raise ConfigurationError(
                    "UA_KAFKA_SECURITY_PROTOCOL must be SASL_SSL or SASL_PLAINTEXT to use a user name"
                )
            return
        required_fields = ["kafka_sasl_username", "kafka_sasl_password"]
        if self.kafka_sasl_mechanism == "OAUTHBEARER":
            required_fields.append("kafka_oauth_token_url")
        for field_name in required_fields:
            if not getattr(self, field_name):
                raise ConfigurationError(f"UA_{field_name.upper()} is required with {self.kafka_security_protocol}")
