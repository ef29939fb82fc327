"""Finds a decision, or makes one, and explains it with a replica of its own."""

import asyncio
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import aclosing, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from shutil import copy
from tempfile import TemporaryDirectory
from typing import Any

from streamer.embedding.embedder import Embedder, make_embedder
from streamer.engine.answerers.answerer import Context
from streamer.engine.explanation import explanation
from streamer.engine.pipeline import Pipeline
from streamer.errors import Reject, Stop
from streamer.kafka.decisions import read_decision
from streamer.kafka.generations import log_of
from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.reader import Reader
from streamer.kafka.topics import Topics
from streamer.learning.checkpoint import FILE_NAME
from streamer.learning.replica import Replica
from streamer.learning.updates import generation_of
from streamer.llm.backend import LazyBackend
from streamer.llm.caller import Caller
from streamer.records.decisions import Decision
from streamer.records.events import Event
from streamer.records.parsing import validate
from streamer.settings import Settings
from streamer.worker.follower import as_entry
from streamer.worker.trainer.role import SUMMARY_KEY

_FIRST_STRETCH = 10_000


def explain(settings: Settings, event_id: str | None, pair: Mapping[str, Any]) -> dict[str, Any]:
    """Of that event's latest decision, or with no id, of a new one for the pair."""
    topics = Topics(settings)
    decision = latest_decision(topics, event_id) if event_id else None
    if event_id and not decision:
        raise Stop(f"{topics.decisions.name} has no such event. It may be waiting, a dead letter, or aged out.")
    embedder = make_embedder(settings.embedder)
    with current_replica(topics, settings, embedder) as replica:
        try:
            decision = decision or asyncio.run(_decide(pair, settings, replica, embedder))
        except Reject as error:
            raise Stop(f"the pair got no label: {error}") from None
        figures = KeyValueTopic(topics, topics.summary).read().get(SUMMARY_KEY) if decision.student else None
        return explanation(decision, replica, embedder, settings) | ({"student_now": figures} if figures else {})


async def _decide(pair: Mapping[str, Any], settings: Settings, replica: Replica, embedder: Embedder) -> Decision:
    settings = settings.changed(bandit={"explore_share": 0}, control={"share": 0})
    event = validate(Event, {"event_id": "(not an event)", **pair})
    async with aclosing(LazyBackend(settings)) as backend:
        pipeline = Pipeline(Context(settings, replica), embedder, Caller(backend, settings, patience=0))
        (outcome,) = await pipeline.decide([event])
    if isinstance(outcome, Reject):
        raise outcome
    return outcome


def latest_decision(topics: Topics, event_id: str) -> Decision | None:
    """Searches the key's partition from its end backwards, since people mostly ask about recent events."""
    starts, ends, key = topics.starts(topics.decisions), topics.ends(topics.decisions), event_id.encode()
    for partition in topics.likely_partitions(topics.decisions, key):
        end, stretch = ends[partition], _FIRST_STRETCH
        while end > starts[partition]:
            start = max(starts[partition], end - stretch)
            with closing(Reader(topics.kafka, topics.decisions.name, "explain")) as reader:
                reader.start([partition], {partition: start})
                if found := [record for record in reader.read_to({partition: end}) if record.key == key]:
                    return read_decision(found[-1], topics.codec)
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
