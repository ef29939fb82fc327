"""`streamer migrate`"""

from typing import Annotated

import typer
from rich.progress import Progress

from streamer.cli.common import Config, start, stderr, stdout


def migrate(
    from_topic: Annotated[str | None, typer.Option(help="The log to copy.", show_default="the one in use")] = None,
    config: Config = None,
) -> None:
    """Re-embed the model's log for the embedder in the settings, keeping every label and reward."""
    settings = start(config)
    from streamer.operations.migrate import migrate

    with Progress(console=stderr, transient=True) as bar:
        task = bar.add_task("Re-embedding", total=None)
        source, target = migrate(settings, from_topic, lambda at, end: bar.update(task, completed=at, total=end))
    stdout.print(f"Copied {source} to {target}. Restart the workers with these embedder settings.", soft_wrap=True)
