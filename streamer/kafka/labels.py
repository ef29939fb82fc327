"""Reads experts' labels from their topics."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from operator import itemgetter
from typing import NamedTuple, TypeVar

from streamer.errors import Reject, Stop
from streamer.kafka.bookmarks import Bookmarks
from streamer.kafka.dead_letters import fact, source_of
from streamer.kafka.inputs import Inputs
from streamer.kafka.reader import Incoming
from streamer.kafka.topics import Topics
from streamer.kafka.writer import Progress
from streamer.learning.join import version_of
from streamer.learning.judging import Versioned
from streamer.learning.updates import Version
from streamer.records.events import ExpertLabel

T = TypeVar("T")
Offsets = dict[str, dict[int, int]]  # by topic and partition


class Parsed(NamedTuple):
    labels: dict[Version, tuple[ExpertLabel, Incoming]]
    rejected: list[tuple[Incoming, Reject]]

    @property
    def versioned(self) -> list[Versioned]:
        return [(label, version) for version, (label, _) in self.labels.items()]


def parse_labels(records: Iterable[Incoming], inputs: Inputs) -> Parsed:
    parsed = Parsed({}, [])
    for record in records:
        try:
            if label := inputs.label(record):
                parsed.labels[version_of(label, record.timestamp_ms, record.partition, record.offset)] = label, record
        except Reject as error:
            parsed.rejected.append((record, error))
    return parsed


class LabelReader:
    """Of `expert-labels` and `input.label_topic` together. It joins no group, and starts from a group's offsets."""

    def __init__(self, topics: Topics, group: str, stack: ExitStack, *, resume: bool = True) -> None:
        self._topics = topics
        self.starts = label_positions(topics, group, stable=True) if resume else {}
        self._bookmarks = {topic.name: Bookmarks(topics, group, topic) for topic in topics.label_sources}
        self._readers = deque(
            stack.enter_context(topics.reading(topic, group, self.starts.get(topic.name)))
            for topic in topics.label_sources
        )

    def read(self, limit: int, wait: float) -> list[Incoming]:
        """From one topic. They take turns."""
        for _ in range(len(self._readers)):
            self._readers.rotate()
            if records := list(self._readers[0].read(limit, wait)):
                return records
        return []

    def read_to_end(self) -> Iterator[tuple[Version, ExpertLabel, Incoming]]:
        """The valid ones. It can be called again, for those that have come since."""
        ends = label_ends(self._topics)
        for record in chain.from_iterable(reader.read_past(ends[reader.topic]) for reader in self._readers):
            yield from (
                (version, *found) for version, found in parse_labels([record], self._topics.inputs).labels.items()
            )

    def behind(self, ends: Offsets) -> int:
        """For any thread."""
        return unread(ends, {reader.topic: reader.positions for reader in list(self._readers)})

    def progress(self) -> Progress:
        places = [place for reader in self._readers for place in reader.progress(reader.positions).offsets]
        bookmarks = [entry for one in self._readers for entry in self._bookmarks[one.topic].entries(one.positions)]
        return self._readers[0].progress({}, bookmarks)._replace(offsets=places)

    def start_new_partitions(self) -> None:
        topics = {topic.name: topic for topic in self._topics.label_sources}
        for reader in self._readers:
            reader.start(self._topics.partitions(topics[reader.topic]), {})


def label_ends(topics: Topics) -> Offsets:
    return {topic.name: topics.ends(topic) for topic in topics.label_sources}


def label_positions(topics: Topics, group: str, *, stable: bool = False) -> Offsets:
    """Return how far the learner has read: by its group's offsets, or by its bookmarks where Kafka has lost those."""
    positions = {}
    for topic in topics.label_sources:
        ends = topics.ends(topic)
        committed = topics.committed(group, topic, ends, stable=stable)
        is_whole = all(partition in committed for partition, end in ends.items() if end)
        bookmarks = None if is_whole else Bookmarks(topics, group, topic).read()
        positions[topic.name] = {p: bookmark.offset for p, bookmark in (bookmarks or {}).items()} | committed
    return positions


def unread(ends: Offsets, positions: Offsets) -> int:
    return sum(max(0, end - positions[topic].get(p, 0)) for topic, parts in ends.items() for p, end in parts.items())


def labels_in_order(topics: Topics, wanted: Callable[[str], bool] = lambda _: True) -> Iterator[ExpertLabel]:
    """Those of the wanted events that the learner accepts: dated, without their pairs, and the winners last."""
    refused = _ambiguous(topics)
    with ExitStack() as stack:
        labels = [
            (version, label.event_id, label.label, label.grade, label.source, label.withdraw)
            for version, label, record in LabelReader(topics, "labels", stack, resume=False).read_to_end()
            if wanted(label.event_id) and record[:3] not in refused
        ]
    for version, *values in sorted(labels, key=itemgetter(0)):
        fields = dict(zip(("event_id", "label", "grade", "source", "withdraw"), values, strict=True))
        yield ExpertLabel(**fields, labeled_at=version.labeled_at)


def keep_standing(sources: dict[str | None, T], label: ExpertLabel, value: T) -> None:
    """Brings an event's labels by source, oldest first, up to date with its next label."""
    sources.pop(label.source, None)
    if label.label:
        sources[label.source] = value
    elif not label.withdraw:
        sources.clear()


def _ambiguous(topics: Topics) -> set[tuple[str, int, int]]:
    """The places of labels that look valid, and that the learner found ambiguous. Empty without the ACL."""
    with suppress(Stop), topics.reading(topics.dead_letters, "labels") as reader:
        return {
            source
            for letter in reader.read_to(topics.ends(topics.dead_letters))
            if fact(letter, "reason") == "ambiguous_id" and (source := source_of(letter))
        }
    return set()
