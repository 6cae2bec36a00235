"""The command line of the chaos run: `python -m tests.chaos [OPTIONS]`."""

import click

from runtime.errors import CommandError
from scripts.cli.main import main
from tests.chaos.report import print_report
from tests.chaos.runner import ChaosOptions, run_chaos
from tests.chaos.sign_in_load import SIGN_INS_PER_SECOND

SIGN_INS_PER_MINUTE = SIGN_INS_PER_SECOND * 60


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--seed", type=int, default=1, show_default=True, help="Determines the sign-ins and the fault order.")
@click.option(
    "--minutes",
    type=click.FloatRange(0.1, 60),
    default=1,
    show_default=True,
    help=f"Duration of the load, at {SIGN_INS_PER_MINUTE:,} sign-ins per minute.",
)
@click.option(
    "--min-faults",
    type=click.IntRange(1, 1000),
    default=1,
    show_default=True,
    help="Continue after the load until this many faults have been injected.",
)
@click.option("--cluster", is_flag=True, help="Use three brokers, and fail over to a lagging PostgreSQL standby.")
@click.option(
    "--sabotage",
    is_flag=True,
    help="Disable the consumer's rewind, to show that the audit fails. Without --cluster, also commit offsets early.",
)
def chaos_command(seed: int, minutes: float, min_faults: int, cluster: bool, sabotage: bool) -> None:
    """Send sign-ins while processes and servers are killed, suspended and restarted, then audit the results."""
    options = ChaosOptions(
        seed=seed,
        sign_in_count=round(minutes * SIGN_INS_PER_MINUTE),
        min_fault_count=min_faults,
        cluster=cluster,
        sabotage=sabotage,
    )
    report = run_chaos(options)
    print_report(report)
    if violation_count := sum(report.audit_result.violation_counts.values()):
        raise CommandError(f"the audit found {violation_count} violations")


if __name__ == "__main__":
    main(chaos_command)
