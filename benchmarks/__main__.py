"""The command line of the benchmarks: `python -m benchmarks [--json] [NAMES]`."""

import click

from benchmarks.runner import DEFAULT_SUITE_NAMES, SUITES_BY_NAME, print_json_report, print_table_report, run_suites
from scripts.cli.main import main
from scripts.cli.output import json_option


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("names", nargs=-1, type=click.Choice(list(SUITES_BY_NAME)))
@json_option
def benchmark_command(names: tuple[str, ...], as_json: bool) -> None:
    """Benchmark user-activity against its peers. The `scale` suite runs only when it is named."""
    results = run_suites(names or DEFAULT_SUITE_NAMES)
    if as_json:
        print_json_report(results)
    else:
        print_table_report(results)


if __name__ == "__main__":
    main(benchmark_command)
