"""Keeps each source's latest label in a record, and makes one label of them.

Invariant: the labels that a record keeps depend on which were seen, and never on their order or on the settings.
"""

from collections.abc import Iterator
from operator import attrgetter

from streamer.learning.reward import scored_trial
from streamer.learning.updates import Judgment, Update, Version
from streamer.records.events import ExpertLabel
from streamer.records.judges import agreement_tallies, resolve, under
from streamer.records.scale import Scale
from streamer.settings import Settings

MOST_SOURCES = 100  # for one event. The oldest give way
_VERSION = attrgetter("version")


def with_judgment(record: Update, label: ExpertLabel, version: Version) -> Update:
    said = {"grade": label.grade, "reason": label.reason} if label.label else {}
    pair_hash = label.pair.hash if label.pair else None
    new = Judgment(
        label=label.label,
        version=version,
        source=label.source,
        decision_id=label.decision_id,
        pair_hash=pair_hash,
        **said,
    )
    judgments, retraction = list(record.judgments), record.retraction
    if label.label or label.withdraw:
        judgments.append(new)
    else:
        retraction = max(new, retraction or new, key=_VERSION)
    by_source = {one.source: one for one in sorted(judgments, key=_VERSION)}
    later = (one for one in by_source.values() if not retraction or one.version > retraction.version)
    kept = tuple(sorted(later, key=_VERSION)[-MOST_SOURCES:])
    return _led_by_the_latest(record.model_copy(update={"judgments": kept, "retraction": retraction}))


def _led_by_the_latest(record: Update) -> Update:
    """The latest standing label says which pair and decision the record is about."""
    latest = [record.retraction, *record.judgments, *(one for one in record.judgments if one.label)][-1]
    return record.model_copy(update={"judgment": latest})


def resolved(record: Update, settings: Settings) -> Update:
    record = _led_by_the_latest(record)
    label, grade, reason, _ = resolve(record.standing, settings.labels.resolve, settings.scale)
    judgment = record.judgment.model_copy(update={"label": label, "grade": grade, "reason": reason})
    return record.model_copy(update={"judgment": judgment, "line": settings.scale.line})


def judge_tallies(record: Update, scale: Scale) -> Iterator[tuple[str, int]]:
    trial = scored_trial(record)
    model = trial.label if trial and trial.review != "uncertain" else None
    return agreement_tallies([under(scale, one) for one in record.standing], model)
