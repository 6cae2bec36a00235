"""The `consumer` command."""

import click

from consumer.main import run_consumer
from consumer.settings import ConsumerSettings
from runtime.kafka.settings import KafkaSettings
from runtime.settings import load_settings


@click.command("consumer")
def command() -> None:
    run_consumer(load_settings(ConsumerSettings), load_settings(KafkaSettings))
