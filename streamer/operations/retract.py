"""Withdraws expert labels."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from streamer.kafka.labels import keep_standing, labels_in_order
from streamer.kafka.sender import Sender
from streamer.kafka.topics import Topics
from streamer.records.events import ExpertLabel
from streamer.records.parsing import encode
from streamer.records.period import Period
from streamer.settings import Settings


def retract(
    settings: Settings,
    ids: Collection[str],
    source: str | None,
    period: Period,
    *,
    dry_run: bool,
) -> dict[str, Any]:
    """The standing labels that match every filter given.

    With a `source`, only its own are withdrawn, and other sources' stand. With none, an event whose latest label
    matches loses them all.
    """
    topics, wanted = Topics(settings), set(ids)

    def matches(label: ExpertLabel) -> bool:
        assert label.labeled_at
        return (
            label.labeled_at in period and source in (None, label.source) and (not wanted or label.event_id in wanted)
        )

    standing: dict[str, dict[str | None, ExpertLabel]] = defaultdict(dict)
    for label in labels_in_order(topics):
        keep_standing(standing[label.event_id], label, label)
    latest = (sources.get(source) if source else [None, *sources.values()][-1] for sources in standing.values())
    chosen = [label for label in latest if label and matches(label)]
    if not dry_run:
        sender = Sender(topics.kafka, topics.labels.name)
        for label in chosen:
            # With the label's own date, the retraction outranks that label and loses to any later correction.
            retraction = {"label": None, "grade": None, "source": source or "retract", "withdraw": bool(source)}
            sender.send(label.event_id, encode(label.model_copy(update=retraction)))
        sender.flush()

    event_ids = sorted(label.event_id for label in chosen)
    return {
        "schema_version": 1,
        "dry_run": dry_run,
        "retracted": len(chosen),
        "by_source": Counter(label.source or "" for label in chosen),
        "event_ids": event_ids,
        "still_labelled": [key for key in event_ids if source and len(standing[key]) > 1],
    }
