"""Each embedder has a log of its own. The first is `model-updates`; later ones are copies of it, re-embedded.

Invariants:
- A copy is listed in the index only once it is whole, and no worker reads one that is not listed.
- The old log is never changed, so workers run on during a migration, and going back is a change of settings.
- The copy's learner resumes `expert-labels` from where the old one was before the copy began. What it reads twice,
  merging ignores.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from confluent_kafka import TopicPartition

from streamer.embedding.embedder import Embedder
from streamer.errors import Stop
from streamer.learning.updates import Update, generation_of, read_update
from streamer.learning.vectors import in_generation, with_vectors
from streamer.worker.notebook import Notebook
from streamer.worker.topics import Topic, Topics
from streamer.worker.writer import Outgoing, Progress, Writer

_BATCH = 256


def labels_group(log_id: str) -> str:
    """Progress through `expert-labels` belongs to one log: a new log replays them all."""
    return f"labels-for-{log_id}"


def _index(topics: Topics) -> Notebook:
    return Notebook(topics, topics.compacted("model-updates.index"))


def _copy(topics: Topics, generation: str) -> Topic:
    return topics.compacted(f"model-updates.{generation}")


def log_of(topics: Topics, generation: str) -> Topic:
    return _copy(topics, generation) if generation in _index(topics).read() else topics.log


def newest_log(topics: Topics) -> Topic:
    return next((_copy(topics, generation) for generation in reversed(_index(topics).read())), topics.log)


def migrate(topics: Topics, source: Topic, embedder: Embedder, on_progress: Callable[[int, int], None]) -> Topic:
    generation, index = generation_of(embedder.fingerprint), _index(topics)
    writer = Writer(topics.kafka, "migrate")  # fences a migration that is still running
    if generation in index.read():
        raise Stop(f"{_copy(topics, generation).name} already serves this embedder. Start workers with it.")
    partitions = topics.partitions(topics.labels)
    labels_read = topics.committed(labels_group(topics.id(source)), topics.labels, partitions, stable=True)
    target, created = _copy(topics, generation), False
    for batch in _batches(topics, source, on_progress):
        if batch[0].generation == generation:
            raise Stop(f"{source.name} was built with this very embedder. Set embedder.model to the new one.")
        if not created:
            topics.ensure(target, index.topic)
            created = True
        records = with_vectors([in_generation(record, generation) for record in batch], embedder)
        writer.write(
            [Outgoing(target.name, record.event_id.encode(), record.to_json(), partition=0) for record in records]
        )
    if not created:
        raise Stop(f"{source.name} is empty, so there is nothing to migrate. Start workers with the new embedder.")
    with closing(topics.kafka.consumer(labels_group(topics.id(target)))) as consumer:
        offsets = [TopicPartition(topics.labels.name, *position) for position in labels_read.items()]
        progress = Progress(consumer, consumer.consumer_group_metadata(), offsets)
        writer.write([index.entry(generation, source=source.name)], progress)
    return target


def _batches(topics: Topics, source: Topic, on_progress: Callable[[int, int], None]) -> Iterator[list[Update]]:
    """To the live end: short of it, compaction could have removed a key's only record before that point."""
    with topics.reading(source, "migrate") as reader:
        caught_up = False
        while not caught_up:
            batch, ends = [], topics.ends(source)
            for record in reader.read(_BATCH, 1):
                with suppress(ValueError):  # replicas pass over it too, and count it
                    batch.append(read_update(record.value or b""))
            if batch:
                yield batch
            on_progress(reader.positions.get(0, 0), ends[0])
            caught_up = reader.reached(ends)
