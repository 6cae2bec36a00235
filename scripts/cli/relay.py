"""The `relay` command."""

import click

from relay.main import run_relay
from relay.settings import RelaySettings
from runtime.kafka.settings import KafkaSettings
from runtime.settings import load_settings


@click.command("relay")
def command() -> None:
    run_relay(load_settings(RelaySettings), load_settings(KafkaSettings))
