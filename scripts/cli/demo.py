"""The `demo` command."""

import click

from scripts.stack.demo import run_demo


@click.command("demo")
@click.option("--keep", is_flag=True, help="Leave everything running until Ctrl-C.")
def command(keep: bool) -> None:
    run_demo(keep)
