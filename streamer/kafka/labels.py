"""Reads the records of `expert-labels`."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from more_itertools import batched

from streamer.errors import Reject, Stop
from streamer.kafka.dead_letters import fact
from streamer.kafka.reader import Incoming
from streamer.kafka.topics import Topics
from streamer.learning.join import version_of
from streamer.learning.updates import Version
from streamer.records.events import ExpertLabel
from streamer.records.parsing import parse_label
from streamer.records.scale import Scale


def parse_labels(
    records: Iterable[Incoming],
    scale: Scale,
) -> tuple[dict[Version, tuple[ExpertLabel, Incoming]], list[tuple[Incoming, Reject]]]:
    accepted, rejected = {}, []
    for record in records:
        try:
            if record.value is not None:
                label = parse_label(record.value, scale)
                accepted[version_of(label, record.timestamp_ms, record.partition, record.offset)] = label, record
        except Reject as error:
            rejected.append((record, error))
    return accepted, rejected


def all_labels(topics: Topics, scale: Scale) -> Iterator[tuple[Version, ExpertLabel]]:
    """Up to the topic's present end, less those that the learner refuses."""
    ends, refused = topics.ends(topics.labels), _ambiguous(topics)
    with topics.reading(topics.labels, "labels") as reader:
        for batch in batched(reader.read_to(ends), 1_000):
            accepted, _ = parse_labels(batch, scale)
            yield from ((version, label) for version, (label, _) in accepted.items() if version[2:] not in refused)


def _ambiguous(topics: Topics) -> set[tuple[int, int]]:
    """The places of labels that look valid, and that the learner found ambiguous. Empty without the ACL."""
    with suppress(Stop), topics.reading(topics.dead_letters, "labels") as reader:
        return {
            (int(fact(letter, "source.partition")), int(fact(letter, "source.offset")))
            for letter in reader.read_to(topics.ends(topics.dead_letters))
            if fact(letter, "reason") == "ambiguous_id"
        }
    return set()
