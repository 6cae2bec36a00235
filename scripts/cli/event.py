"""The `event` commands, for the team that produces sign-ins."""

import ipaddress
import sys
from contextlib import closing
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import click

from consumer.decoding import decode_record
from consumer.messages import Header, KafkaRecord, SignInMessage
from consumer.settings import SIGN_IN_TOPIC
from consumer.transaction import get_outcome_before_rule
from runtime.errors import CommandError, ConfigurationError
from runtime.kafka.clients import REQUEST_TIMEOUT_MS, create_producer, open_admin_client
from runtime.kafka.settings import KafkaSettings
from runtime.settings import load_settings
from scripts.cli.arguments import parse_guid_parameter
from scripts.cli.output import json_option, print_json, print_records
from scripts.stack.identity import build_sign_in_event, produce_sign_in_event

command = click.Group("event")


def _parse_headers(_context: click.Context, _parameter: click.Parameter, items: tuple[str, ...]) -> list[Header]:
    headers: list[Header] = []
    for item in items:
        name, separator, value = item.partition("=")
        if not separator:
            raise click.BadParameter(f"{item!r} is not NAME=VALUE")
        headers.append((name, value.encode(errors="surrogateescape")))
    return headers


@command.command("check")
@click.argument("value_file", type=click.File("rb"), metavar="FILE")
@click.option(
    "--header", "headers", multiple=True, callback=_parse_headers, metavar="NAME=VALUE", help="A record header."
)
@json_option
def check_event(value_file: BinaryIO, headers: list[Header], as_json: bool) -> None:
    """Decode a record's value as the consumer does. FILE can be - for standard input.

    Exits 0 only if the record would reach the linking rule. It needs no server and no setting.
    """
    record = KafkaRecord(topic=SIGN_IN_TOPIC, partition=0, offset=0, key=None, value=value_file.read(), headers=headers)
    message = decode_record(record)
    report = _build_report(message)
    if as_json:
        print_json(report)
    else:
        print_records([report | {"warnings": "; ".join(message.warnings) or None}])
    sys.exit(1 if get_outcome_before_rule(message) else 0)


@command.command("send")
@click.option("--user", "user_id", required=True, callback=parse_guid_parameter, metavar="ID")
@click.option("--device", "anonymous_id", required=True, callback=parse_guid_parameter, metavar="ID")
@click.option("--force", is_flag=True, help="Allow a bootstrap server that is not on loopback.")
def send_event(user_id: str, anonymous_id: str, force: bool) -> None:
    """Produce one sign-in dated now, as the identity service would, and print its MessageId."""
    settings = load_settings(KafkaSettings)
    for server in settings.list_bootstrap_servers():
        if not force and not _is_loopback(server):
            raise ConfigurationError(
                f"{server} is not on loopback, and this command impersonates the identity service: add --force to send"
            )
    topic = settings.kafka_prefix + SIGN_IN_TOPIC
    with open_admin_client(settings) as admin_client:  # The producer would report only a timeout.
        if topic not in admin_client.list_topics():
            raise CommandError(f"the topic {topic} does not exist, or this principal has no access to it")
    event = build_sign_in_event(anonymous_id, user_id)
    with closing(create_producer(settings)) as producer:
        produce_sign_in_event(producer, topic, event, REQUEST_TIMEOUT_MS / 1000)
    click.echo(event["MessageId"])


def _build_report(message: SignInMessage) -> dict[str, Any]:
    return {
        "result": get_outcome_before_rule(message) or "sign-in",
        "code": message.error.code if message.error else None,
        "reason": message.error.reason if message.error else message.skip_reason,
        "MessageId": message.id,
        "EventType": message.event_type,
        "UserId": message.user_id,
        "AnonymousId": message.anonymous_id,
        "CreatedAt": message.signed_in_at,
        "SignInMethod": message.sign_in_method,
        "SessionId": message.session_id,
        "CorrelationId": message.correlation_id,
        "traceparent": message.traceparent,
        "warnings": message.warnings,
    }


def _is_loopback(server: str) -> bool:
    host = urlsplit(f"//{server}").hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
