"""`streamer redrive`"""

from typing import Annotated

import typer

from streamer.cli.common import Config, printable, start, stdout


def redrive(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count them by reason, and send nothing.")] = False,
    config: Config = None,
) -> None:
    """Send dead letters back to the topics that they came from, once each."""
    settings = start(config)
    from streamer.operations.redrive import redrive

    counts, too_large = redrive(settings, dry_run=dry_run)
    for cause, number in counts.most_common():
        stdout.print(printable(f"{number:>8,}  {cause}"))
    stdout.print(f"{'Would send' if dry_run else 'Sent'} back {counts.total():,} dead letters.")
    if too_large:
        stdout.print(
            f"{too_large:,} are too large to send back. Their streamer.source headers give the originals' places."
        )
