"""What the input topic already holds, what labelling it would cost, and where a new deployment begins in it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from streamer.errors import Reject, Stop
from streamer.kafka.broker_view import Topic
from streamer.kafka.reader import Incoming
from streamer.kafka.topics import Topics
from streamer.llm.cost import Cost, estimate
from streamer.records.pairs import LABELS, JudgedPair, Pair
from streamer.settings import Settings

_MOST_LABELLED_UNASKED = 100_000
_SAMPLE = 100


def latest_records(topics: Topics, topic: Topic) -> list[Incoming]:
    """Return about a hundred records, from the ends of all partitions."""
    starts, ends = topics.starts(topic), topics.ends(topic)
    each = max(2, _SAMPLE // len(ends))
    offsets = {partition: max(starts[partition], end - each) for partition, end in ends.items()}
    with topics.reading(topic, "check", offsets) as reader:
        return list(reader.read_to(ends))


def latest_pairs(topics: Topics) -> list[Pair]:
    """Return the pairs of the latest input records that are valid events."""
    pairs = []
    for record in latest_records(topics, topics.events):
        with suppress(Reject):
            if event := topics.inputs.event(record):
                pairs.append(event.pair)
    return pairs


def unlabelled(topics: Topics, positions: Mapping[int, int]) -> dict[int, int]:
    """Count each input partition's records from its position on."""
    starts, ends = topics.starts(topics.events), topics.ends(topics.events)
    return {p: max(0, end - max(positions.get(p, 0), starts[p])) for p, end in sorted(ends.items())}


def cost_of_events(settings: Settings, typical: Sequence[Pair], events: int) -> Cost:
    """Price a call for each event, with demonstrations as long as the typical pairs."""
    judged = [JudgedPair(pair, label) for pair in [*typical] * settings.selection.per_label for label in LABELS]
    return estimate(settings, typical, judged, events)


def backlog_in_words(topics: Topics, settings: Settings, records: int) -> str:
    typical = latest_pairs(topics)
    if not typical:
        return f"{records:,} records, which cannot be priced, since the latest are no valid events"
    return f"{records:,} records, which would take up to {cost_of_events(settings, typical, records)}"


def first_positions(topics: Topics, settings: Settings) -> dict[int, int]:
    """Return where a deployment with no position begins. Raises Stop where a person has to choose that."""
    starts, ends = topics.starts(topics.events), topics.ends(topics.events)
    records = sum(ends.values()) - sum(starts.values())
    if settings.input.topic and not settings.input.start and records > _MOST_LABELLED_UNASKED:
        raise Stop(
            f"{topics.events.name} already holds {backlog_in_words(topics, settings, records)}. Set input.start "
            '(STREAMER_INPUT__START) to "latest" to label only new records, or to "earliest" to label these too.'
        )
    return ends if settings.input.start == "latest" else starts
