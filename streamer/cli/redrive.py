"""`streamer redrive`"""

from collections import Counter
from itertools import islice
from typing import Annotated

import typer

from streamer.cli.common import Config, printable, start, stdout
from streamer.errors import Stop
from streamer.worker.dead_letters import HEADER_PREFIX, REDRIVEN, fact, size_of
from streamer.worker.notebook import Notebook
from streamer.worker.reader import Incoming
from streamer.worker.topics import Topics
from streamer.worker.writer import Outgoing, Redo, Writer

_LARGEST = 1_000_000  # bytes: about what a topic takes by default, and four times what an event may have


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
    too_large = 0
    with topics.reading(topics.dead_letters, "redrive", done) as reader:
        letters = reader.read_to(ends)
        while batch := list(islice(letters, 200)):
            done |= {letter.partition: letter.offset + 1 for letter in batch}
            whole = [letter for letter in batch if fact(letter, "omitted") != "record" and size_of(letter) <= _LARGEST]
            too_large += len(batch) - len(whole)
            originals = [_original(letter, {topics.events.name, topics.labels.name}) for letter in whole]
            try:
                if writer:
                    writer.write([*originals, bookmarks.entry(key, offsets=list(done.items()))])
            except Redo as error:
                raise Stop(f"stopped after {counts.total():,} ({error}). Run it again for the rest.") from None
            counts.update(f"{fact(letter, 'source.topic')}: {fact(letter, 'reason')}" for letter in whole)
    for cause, number in counts.most_common():
        stdout.print(printable(f"{number:>8,}  {cause}"))
    stdout.print(f"{'Would send' if dry_run else 'Sent'} back {counts.total():,} dead letters.")
    if too_large:
        stdout.print(
            f"{too_large:,} are too large to send back. Their streamer.source headers give the originals' places."
        )


def _original(letter: Incoming, inputs: set[str]) -> Outgoing:
    if (topic := fact(letter, "source.topic")) not in inputs:
        raise Stop(
            f"the dead letter at offset {letter.offset} came from '{printable(topic)}', which is no input topic here. "
            "Run redrive with the settings of the worker that wrote it."
        )
    headers = [header for header in letter.headers if not header[0].startswith(HEADER_PREFIX)]
    return Outgoing(topic, letter.key, letter.value, [*headers, REDRIVEN])
