"""The entry point. A failure is reported as one line on standard error."""

import logging
import signal
import sys
from importlib import import_module
from typing import override

import click

from runtime.shutdown import TERMINATION_SIGNALS, TerminatedBySignal

# A signal is the normal way to stop these commands, so they exit 0 on it.
LONG_RUNNING_COMMANDS = ("consumer", "relay", "api", "tracker", "closer", "stack")

# Each name is also that of a module in this package, which defines `command`.
COMMAND_SUMMARIES = {
    "consumer": "Apply sign-ins from Kafka to sessions.",
    "relay": "Publish the outbox to Kafka.",
    "api": "Serve the link endpoint.",
    "tracker": "Optional: start sessions and views for browsers.",
    "closer": "Optional: end idle sessions, and delete expired ones.",
    "migrate": "Create or upgrade the schema.",
    "topics": "Create the service's Kafka topics.",
    "status": "Show lag, blockers, the outbox and dead letters.",
    "explain": "Show why a device has its owner.",
    "dlq": "Inspect, replay and dismiss dead letters.",
    "outbox": "Inspect, retry and discard parked rows.",
    "export": "Print everything that is stored about a user.",
    "erase": "Delete everything that is stored about a user.",
    "event": "Check a sign-in event, or send one.",
    "stack": "Run a temporary PostgreSQL, Kafka and token issuer.",
    "demo": "Run an example scenario with the real processes.",
}


class _LazyGroup(click.Group):
    """Imports only the requested command, so that `--help` is fast and a process loads only its own libraries."""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_SUMMARIES)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_SUMMARIES:
            return None
        command: click.Command = import_module(f"scripts.cli.{cmd_name}").command
        command.help = command.help or COMMAND_SUMMARIES[cmd_name]
        return command

    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMAND_SUMMARIES.items()))


@click.group("user-activity", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="user-activity")
def root_command() -> None:
    """Link devices to the users who sign in on them. Settings are UA_* environment variables."""


def main(command: click.Command = root_command) -> None:
    for signal_number in TERMINATION_SIGNALS:
        signal.signal(signal_number, _handle_termination_signal)
    logging.lastResort = logging.NullHandler()  # A command reports its own failure, not each library's attempts.
    try:
        command()
    except TerminatedBySignal:
        subcommand_name = sys.argv[1] if command is root_command and len(sys.argv) > 1 else None
        if subcommand_name not in LONG_RUNNING_COMMANDS:
            raise
    except Exception as error:
        from runtime.errors import CommandError, format_error
        from runtime.escaping import escape_unprintable

        message = str(error) if isinstance(error, CommandError) else format_error(error)
        click.echo(f"user-activity: {escape_unprintable(message)}", err=True)
        sys.exit(error.exit_code if isinstance(error, CommandError) else 1)


def _handle_termination_signal(received_signal: int, _frame: object) -> None:
    """Raise an exception, so that every `finally` block runs. Further signals are ignored during the cleanup."""
    for signal_number in TERMINATION_SIGNALS:
        signal.signal(signal_number, lambda *_: None)
    raise TerminatedBySignal(received_signal)
