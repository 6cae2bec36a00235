"""A broker with TLS, client certificates, SASL and ACLs."""

import re
from typing import NamedTuple

from confluent_kafka.admin import AclBinding

from scripts.stack.issuer import AUDIENCE
from tests.support.constants import REPOSITORY_ROOT

SASL_PASSWORD = "correct-horse"

_SECURITY_PACKAGE = "org.apache.kafka.common.security"
# Matches a table row such as: | `topics create` | Topic `pin.user-activity.*` | Create, Describe |
_ACL_ROW_PATTERN = re.compile(
    r"^\| `(?P<principal>\w+)[^|]*\| (?P<resource_type>Topic|Group) `(?P<resource_name>\S+)` "
    r"\| (?P<operations>[\w, ]+) \|$",
    re.MULTILINE,
)


class Acl(NamedTuple):
    principal: str
    resource_type: str
    resource_name: str  # A trailing `*` makes it a prefix.
    operations: list[str]


def build_broker_config(certificate_files, issuer_url):
    """Return the broker properties for a SASL_SSL listener. Only the principal `dlq` can use the PLAIN mechanism."""
    listener_config = {
        "ssl.client.auth": "required",
        "scram-sha-512.sasl.jaas.config": f"{_SECURITY_PACKAGE}.scram.ScramLoginModule required;",
        "plain.sasl.jaas.config": f'{_SECURITY_PACKAGE}.plain.PlainLoginModule required user_dlq="{SASL_PASSWORD}";',
        "oauthbearer.sasl.jaas.config": f"{_SECURITY_PACKAGE}.oauthbearer.OAuthBearerLoginModule required;",
        "oauthbearer.sasl.server.callback.handler.class": (
            f"{_SECURITY_PACKAGE}.oauthbearer.OAuthBearerValidatorCallbackHandler"
        ),
    }
    return {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",  # The test's own client, on the PLAINTEXT listener.
        "sasl.enabled.mechanisms": "SCRAM-SHA-512,PLAIN,OAUTHBEARER",
        "sasl.oauthbearer.jwks.endpoint.url": f"{issuer_url}/jwks",
        "sasl.oauthbearer.expected.audience": AUDIENCE,
        "sasl.oauthbearer.expected.issuer": issuer_url,
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": certificate_files.key_and_certificate_path,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificate_files.authority_path,
        **{f"listener.name.sasl_ssl.{name}": value for name, value in listener_config.items()},
    }


def build_scram_format_options(acls):
    """Return the options of Kafka's storage tool that create a SCRAM user for each principal of `acls`."""
    principals = {acl.principal for acl in acls}
    return [f"--add-scram=SCRAM-SHA-512=[name={principal},password={SASL_PASSWORD}]" for principal in principals]


def read_documented_acls():
    """Return the ACLs of the table in docs/security.md."""
    document = (REPOSITORY_ROOT / "docs/security.md").read_text()
    return [
        Acl(
            principal=row["principal"],
            resource_type=row["resource_type"],
            resource_name=row["resource_name"],
            operations=row["operations"].split(", "),
        )
        for row in _ACL_ROW_PATTERN.finditer(document)
    ]


def grant_acl(kafka_client, acl):
    bindings = [
        AclBinding(
            restype=acl.resource_type,
            name=kafka_client.prefix + acl.resource_name.removesuffix("*"),
            resource_pattern_type="PREFIXED" if acl.resource_name.endswith("*") else "LITERAL",
            principal=f"User:{acl.principal}",
            host="*",
            operation=operation,
            permission_type="ALLOW",
        )
        for operation in acl.operations
    ]
    for creation in kafka_client.admin.create_acls(bindings).values():
        creation.result()
