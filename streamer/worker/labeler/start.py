"""What a labeler waits for before it takes its first event."""

import time

import structlog

from streamer.kafka import labels
from streamer.kafka.decisions import has_labelled
from streamer.kafka.generations import labels_group
from streamer.kafka.labels import Offsets, label_ends, label_positions
from streamer.kafka.topics import Topics
from streamer.records.pairs import LABELS
from streamer.settings import Settings
from streamer.worker.follower import Follower

log = structlog.get_logger()

_PATIENCE_SECONDS = 30  # with a learner that reads no further


class StartGate:
    def __init__(self, settings: Settings, topics: Topics, follower: Follower) -> None:
        self._needed = settings.selection.needed_per_label
        self._topics = topics
        self._follower = follower
        self._seeds: Offsets | None = None  # the ends of the labels' topics to wait for
        self._unread, self._moved_at = 0, 0.0
        self._log_end: int | None = None

    def reason_to_wait(self) -> str | None:
        sizes = self._follower.replica.pool.sizes
        if not self._follower.caught_up:
            return "waiting for the replica to catch up"
        if any(sizes[label] < self._needed for label in LABELS):
            return (
                f"waiting for a pool of {self._needed} relevant and {self._needed} irrelevant pairs (it has "
                f"{sizes['relevant']} and {sizes['irrelevant']}). If you have sent no seeds yet, "
                "seed it with `streamer send labels FILE`"
            )
        if self._log_end is None and not self._seeds_are_read():
            return "waiting for the learner to read the seeds that are already in expert-labels"
        self._log_end = self._topics.ends(self._follower.log)[0] if self._log_end is None else self._log_end
        return "waiting for the replica to catch up" if self._follower.replica.offset < self._log_end else None

    def _seeds_are_read(self) -> bool:
        """Only a new deployment waits for them: a bulk seeding must not hold up a restart."""
        topics = self._topics
        if self._seeds is None:
            self._seeds = {} if has_labelled(topics) else label_ends(topics)
        if not self._seeds:
            return True
        unread = labels.unread(self._seeds, label_positions(topics, labels_group(self._follower.log_id)))
        if unread != self._unread:
            self._unread, self._moved_at = unread, time.monotonic()
        if unread and time.monotonic() - self._moved_at > _PATIENCE_SECONDS:
            log.warning("no learner is reading expert-labels; labelling with the pool as it is", unread=unread)
            return True
        return not unread
