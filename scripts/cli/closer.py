"""The `closer` command."""

import click

from closer.main import run_closer
from closer.settings import CloserSettings
from runtime.settings import load_settings


@click.command("closer")
def command() -> None:
    run_closer(load_settings(CloserSettings))
