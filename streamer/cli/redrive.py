"""`streamer redrive`"""

from collections import Counter
from itertools import islice
from typing import Annotated

import typer

from streamer.cli.common import Config, printable, start, stdout
from streamer.errors import Stop
from streamer.worker.notebook import Notebook
from streamer.worker.reader import Incoming
from streamer.worker.topics import Topics
from streamer.worker.writer import HEADER_PREFIX, REDRIVEN, Outgoing, Redo, Writer


def redrive(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count them by reason, and send nothing.")] = False,
    config: Config = None,
) -> None:
    """Send dead letters back to the topics that they came from, once each."""
    settings = start(config)
    topics = Topics(settings)
    # A consumer group's offsets would expire after a week, and then every dead letter would go back again.
    bookmarks = Notebook(topics, topics.compacted("redrive-progress"))
    writer = None
    if not dry_run:
        topics.ensure(bookmarks.topic)
        writer = Writer(topics.kafka, "redrive")  # fences a redrive that is still running, before we read its bookmark
    ends, key = topics.ends(topics.dead_letters), topics.id(topics.dead_letters)
    done = dict(bookmarks.read().get(key, {}).get("offsets", ()))
    counts: Counter[str] = Counter()
    with topics.reading(topics.dead_letters, "redrive", done) as reader:
        letters = reader.read_to(ends)
        while batch := list(islice(letters, 200)):
            originals = [_original(letter, {topics.events.name, topics.labels.name}) for letter in batch]
            done |= {letter.partition: letter.offset + 1 for letter in batch}
            try:
                if writer:
                    writer.write([*originals, bookmarks.entry(key, offsets=list(done.items()))])
            except Redo as error:
                raise Stop(f"stopped after {counts.total():,} ({error}). Run it again for the rest.") from None
            counts.update(f"{_fact(letter, 'source.topic')}: {_fact(letter, 'reason')}" for letter in batch)
    for cause, number in counts.most_common():
        stdout.print(printable(f"{number:>8,}  {cause}"))
    stdout.print(f"{'Would send' if dry_run else 'Sent'} back {counts.total():,} dead letters.")


def _fact(letter: Incoming, name: str) -> str:
    value = dict(letter.headers).get(HEADER_PREFIX + name) or ""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _original(letter: Incoming, inputs: set[str]) -> Outgoing:
    if (topic := _fact(letter, "source.topic")) not in inputs:
        raise Stop(
            f"the dead letter at offset {letter.offset} came from '{printable(topic)}', which is no input topic here. "
            "Run redrive with the settings of the worker that wrote it."
        )
    headers = [header for header in letter.headers if not header[0].startswith(HEADER_PREFIX)]
    return Outgoing(topic, letter.key, letter.value, [*headers, REDRIVEN])
