"""Lets a command see what a worker sees: a past decision, and a replica of its own."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from shutil import copy
from tempfile import TemporaryDirectory

from confluent_kafka import murmur2

from streamer.embedding.embedder import Embedder
from streamer.events import Decision
from streamer.learning.checkpoint import FILE_NAME
from streamer.learning.replica import Replica
from streamer.learning.updates import generation_of
from streamer.settings import Settings
from streamer.worker.archive import read_decision
from streamer.worker.follower import as_entry
from streamer.worker.generations import log_of
from streamer.worker.reader import Reader
from streamer.worker.topics import Topics

_FIRST_STRETCH = 10_000


def latest_decision(topics: Topics, event_id: str) -> Decision | None:
    """Searches the key's partition from its end backwards, since people mostly ask about recent events."""
    starts, ends, key = topics.starts(topics.decisions), topics.ends(topics.decisions), event_id.encode()
    home = murmur2(key, len(ends))
    for partition in sorted(ends, key=lambda partition: partition != home):  # partitions may have been added since
        end, stretch = ends[partition], _FIRST_STRETCH
        while end > starts[partition]:
            start = max(starts[partition], end - stretch)
            with closing(topics.kafka.consumer("explain")) as consumer:
                reader = Reader(consumer, topics.decisions.name)
                reader.start([partition], {partition: start})
                if found := [record for record in reader.read_to({partition: end}) if record.key == key]:
                    return read_decision(found[-1])
            end, stretch = start, 4 * stretch
    return None


@contextmanager
def current_replica(topics: Topics, settings: Settings, embedder: Embedder) -> Iterator[Replica]:
    generation = generation_of(embedder.fingerprint)
    log = log_of(topics, generation)
    ends = topics.ends(log)
    with TemporaryDirectory(prefix="streamer-") as name:
        _borrow_checkpoint(settings.state.dir, Path(name))
        with closing(Replica(settings, embedder.dimension, generation, topics.id(log), Path(name))) as replica:
            with topics.reading(log, "explain", {0: replica.offset}) as reader:
                entries = map(as_entry, reader.read_to(ends))
                while batch := list(islice(entries, 1_000)):
                    replica.apply(batch)
            replica.skip_to(ends[0])
            replica.refit()
            yield replica


def _borrow_checkpoint(state_dir: Path, folder: Path) -> None:
    """Beside a worker, a copy of its checkpoint spares reading the whole log."""
    if path := next(state_dir.resolve().glob(f"*/replica/{FILE_NAME}"), None):
        with (
            suppress(sqlite3.Error, OSError),
            closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as theirs,
            closing(sqlite3.connect(folder / FILE_NAME)) as ours,
        ):
            theirs.backup(ours)
            for index in path.parent.glob("*.faiss"):
                copy(index, folder)
