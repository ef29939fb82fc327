"""Writes a deployment's labels or decisions as a table that the commands can read back."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from streamer.files.columns import Columns
from streamer.files.writing import check_writable, write_table
from streamer.kafka.generations import newest_log
from streamer.kafka.topics import Topics
from streamer.learning.judging import resolved
from streamer.learning.updates import Update, Version, read_update
from streamer.records.decisions import Decision
from streamer.records.events import Event
from streamer.records.judges import under
from streamer.records.period import Period
from streamer.settings import Settings
from streamer.stores import Store

EVENT_COLUMNS = ("event_id", "query", "title", "description", "keywords", "ad_id", "url", "locale")
_LABEL_COLUMNS = ("event_id", "query", "title", "label", "grade", "reason", "source", "labeled_at")
_OWN = ("metadata", "decision_id", "decided_at", "label", "grade", "probability", "decided_by", "review")
_OF_THE_LLM = ("model", "label", "grade", "probability", "reason")
_KINDS: dict[str, type] = {"probability": float, "llm_probability": float, "calibrated": bool}


def export_labels(settings: Settings, out: Path, period: Period) -> int:
    """Each source's standing label, oldest first. They come from the log, which has the pairs of those sent by id."""
    check_writable(out)
    topics, rows = Topics(settings), {}
    with topics.reading(log := newest_log(topics), "export") as reader:
        for record in reader.read_to(topics.ends(log)):
            rows[record.key] = list[tuple[Version, dict[str, Any]]]()
            with suppress(ValueError):  # replicas pass over it too
                rows[record.key] += _label_rows(resolved(read_update(record.value or b""), settings), settings)
    in_order = sorted((row for found in rows.values() for row in found), key=lambda row: row[0])
    return _write(out, _LABEL_COLUMNS, (row for version, row in in_order if version.labeled_at in period))


def export_decisions(store: Store, out: Path, period: Period) -> int:
    check_writable(out)
    columns = (*EVENT_COLUMNS, *_OWN, *(f"llm_{name}" for name in _OF_THE_LLM), "student_version", "calibrated")
    return _write(out, columns, map(_decision_row, store.decisions(period)))


def event_row(event: Event) -> dict[str, Any]:
    ad = event.ad
    keywords = ", ".join(filter(str.strip, ad.keywords or ())) or None
    values = event.event_id, event.query, ad.title, ad.description, keywords, ad.id, ad.url, event.locale
    return dict(zip(EVENT_COLUMNS, values, strict=True))


def _label_rows(record: Update, settings: Settings) -> Iterator[tuple[Version, dict[str, Any]]]:
    texts = (record.pair.query, record.pair.ad) if record.pair else (None, None)
    for one in record.standing:
        label, grade, reason, source = under(settings.scale, one)
        values = record.event_id, *texts, label, grade if settings.scale else one.grade, reason, source
        yield one.version, dict(zip(_LABEL_COLUMNS, (*values, one.version.labeled_at.isoformat()), strict=True))


def _decision_row(decision: Decision) -> dict[str, Any]:
    row = event_row(decision) | {name: getattr(decision, name) for name in _OWN}
    row |= {f"llm_{name}": getattr(decision.llm, name, None) for name in _OF_THE_LLM}
    return row | {"student_version": decision.student and decision.student.version, "calibrated": decision.calibrated}


def _write(out: Path, names: Iterable[str], rows: Iterable[Mapping[str, Any]]) -> int:
    """Returns how many rows there were."""
    columns, counter = Columns({name: {_KINDS.get(name, str)} for name in names}), count()
    write_table(out, columns, (row for row, _ in zip(rows, counter, strict=False)))
    return next(counter)
