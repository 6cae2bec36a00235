"""The `stack` command."""

import signal
from pathlib import Path

import click

from scripts.stack.stack import start_stack, write_env_file


@click.command("stack")
@click.option("--env-file", required=True, type=click.Path(dir_okay=False, path_type=Path), help="Written once ready.")
def command(env_file: Path) -> None:
    if not env_file.parent.is_dir():
        raise click.BadParameter(f"{env_file.parent} is not a directory", param_hint="--env-file")
    with start_stack() as stack, write_env_file(stack, env_file):
        click.echo(f"Ready. Load the settings with: set -a; . {env_file.resolve()}; set +a\nCtrl-C stops the servers.")
        while True:
            signal.pause()
