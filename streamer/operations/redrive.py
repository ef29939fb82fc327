"""Sends dead letters back to their topics, once each."""

from collections import Counter
from itertools import islice
from typing import NamedTuple

from streamer.errors import Stop
from streamer.kafka.dead_letters import HEADER_PREFIX, REDRIVEN, fact, size_of
from streamer.kafka.errors import Redo
from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.reader import Incoming
from streamer.kafka.topics import Topics
from streamer.kafka.writer import Outgoing, Writer
from streamer.settings import Settings

_LARGEST = 1_000_000  # bytes: about what a topic takes by default, and four times what an event may have


class Redriven(NamedTuple):
    by_cause: Counter[str]
    too_large: int


def redrive(settings: Settings, *, dry_run: bool) -> Redriven:
    topics = Topics(settings)
    # A consumer group's offsets would expire after a week, and then every dead letter would go back again.
    bookmarks = KeyValueTopic(topics, topics.compacted("redrive-progress"))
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
            originals = [
                _original(letter, {one.name for one in (topics.events, *topics.label_sources)}) for letter in whole
            ]
            try:
                if writer:
                    writer.write([*originals, bookmarks.entry(key, offsets=list(done.items()))])
            except Redo as error:
                raise Stop(f"stopped after {counts.total():,} ({error}). Run it again for the rest.") from None
            counts.update(f"{fact(letter, 'source.topic')}: {fact(letter, 'reason')}" for letter in whole)
    return Redriven(counts, too_large)


def _original(letter: Incoming, inputs: set[str]) -> Outgoing:
    if (topic := fact(letter, "source.topic")) not in inputs:
        raise Stop(
            f"the dead letter at offset {letter.offset} came from {topic!r}, which is no input topic here. "
            "Run redrive with the settings of the worker that wrote it."
        )
    headers = [header for header in letter.headers if not header[0].startswith(HEADER_PREFIX)]
    return Outgoing(topic, letter.key, letter.value, [*headers, REDRIVEN])
