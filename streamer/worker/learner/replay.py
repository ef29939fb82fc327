"""Brings back the labels that format 1 overwrote, by reading `expert-labels` once more beside the learner's other work.

It is done once for each log, and noted in the summary topic. One that is interrupted starts again, which does no harm.
"""

from collections.abc import Mapping

from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.labels import parse_labels
from streamer.kafka.reader import Reader
from streamer.kafka.writer import Outgoing
from streamer.learning.join import Decisions, Joiner
from streamer.learning.updates import Update
from streamer.worker.follower import Follower

_BATCH = 500


class Replay:
    def __init__(self, follower: Follower, joiner: Joiner, merged: Mapping[int, int]) -> None:
        """`merged` are the offsets up to which learners have read the labels."""
        topics = follower.topics
        self._joiner, self._inputs, self._merged = joiner, topics.inputs, merged
        self._summary, self._key = KeyValueTopic(topics, topics.summary), f"replayed/{follower.log_id}"
        self._reader = None
        if self._key not in self._summary.read():
            self._reader = Reader(topics.kafka, topics.labels.name, "replay")
            self._reader.start(list(merged), {})

    def step(self, decisions: Decisions) -> tuple[list[Update], list[Outgoing]]:
        """The records to log, and at the end the note."""
        if not self._reader:
            return [], []
        if self._reader.reached(self._merged):
            self.close()
            return [], [self._summary.entry(self._key)]
        records = (record for record in self._reader.read(_BATCH, 0) if record.offset < self._merged[record.partition])
        return self._joiner.merge_overwritten(parse_labels(records, self._inputs).versioned, decisions), []

    def close(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None
