"""The `topics` command."""

import click

from runtime.kafka.settings import KafkaSettings
from runtime.settings import load_settings
from scripts.topics import DEAD_LETTER_MAX_BYTES, DEFAULT_PARTITION_COUNT, build_owned_topics, create_topics

command = click.Group("topics")


@command.command("create")
@click.option(
    "--partitions", "partition_count", type=click.IntRange(1), default=DEFAULT_PARTITION_COUNT, show_default=True
)
@click.option(
    "--replication-factor", "--replication", type=click.IntRange(1), help="Default: 3, or every broker if fewer."
)
@click.option(
    "--dead-letter-max-bytes",
    type=click.IntRange(1),
    default=DEAD_LETTER_MAX_BYTES,
    show_default=True,
    help="The dead-letter topic's max.message.bytes. The relay parks a larger dead letter.",
)
def create_missing_topics(partition_count: int, replication_factor: int | None, dead_letter_max_bytes: int) -> None:
    """Create those of the service's four topics that are missing."""
    topics = build_owned_topics(dead_letter_max_bytes)
    results = create_topics(load_settings(KafkaSettings), topics, partition_count, replication_factor)
    for topic, is_new in results.items():
        click.echo(f"{'created' if is_new else 'exists '}  {topic}")
