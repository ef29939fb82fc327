"""`streamer migrate`"""

from typing import Annotated

import typer
from rich.progress import Progress

from streamer.cli.common import Config, start, stderr, stdout
from streamer.worker.dangers import check_log
from streamer.worker.topics import Topic, Topics


def migrate(
    from_topic: Annotated[str | None, typer.Option(help="The log to copy.", show_default="the newest")] = None,
    config: Config = None,
) -> None:
    """Re-embed the model's log for the embedder in the settings, keeping every label and reward."""
    settings = start(config)
    from streamer.embedding.embedder import make_embedder
    from streamer.worker import generations

    topics = Topics(settings)
    source = Topic(from_topic, 1, {}) if from_topic else generations.newest_log(topics)
    check_log(topics, source)
    embedder = make_embedder(settings.embedder)
    with Progress(console=stderr, transient=True) as bar:
        task = bar.add_task("Re-embedding", total=None)
        target = generations.migrate(
            topics, source, embedder, lambda at, end: bar.update(task, completed=at, total=end)
        )
    stdout.print(
        f"Copied {source.name} to {target.name}. Restart the workers with these embedder settings.", soft_wrap=True
    )
