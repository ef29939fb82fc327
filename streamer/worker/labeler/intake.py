"""Reads an input record as an event, also from a topic that has a shape of its own."""

from collections.abc import Mapping
from typing import Any

from streamer.engine.pipeline import Request
from streamer.errors import Reject
from streamer.kafka.reader import Incoming
from streamer.records.events import Event
from streamer.records.parsing import decode, nest, validate, with_id
from streamer.settings.sections import InputField
from streamer.worker.labeler.buffer import Job, Tombstone

_KEY = "@key"
_WHOLE = "@value"


def job_for(record: Incoming, paths: Mapping[InputField, str]) -> Job:
    """A record that is no event gives a job that has already finished."""
    job = Job(record)
    try:
        if record.value is None:
            job.finish(Tombstone())
        else:
            decision_id = f"{record.topic}:{record.partition}:{record.offset}"
            job.request = Request(read_event(record, paths), decision_id, job.finish)
    except Reject as error:
        job.finish(error)
    return job


def read_event(record: Incoming, paths: Mapping[InputField, str]) -> Event:
    fields = decode(record.value)
    if not paths:
        return validate(Event, fields)
    mapped: dict[str, Any] = {name: _at(path, fields, record) for name, path in paths.items()}
    kept = {name: fields[name] for name in Event.model_fields if name in fields}
    if "title" in paths:
        kept.pop("ad", None)
    try:
        return validate(Event, nest(kept | mapped) if "event_id" in paths else with_id(nest(kept | mapped)))
    except Reject as error:
        absent = [f"{paths[name]} (for {name})" for name in paths if mapped[name] is None]
        raise Reject(error.reason, f"{error}. Not found: {', '.join(absent)}" if absent else str(error)) from None


def _at(path: str, fields: dict[str, Any], record: Incoming) -> Any:
    if path == _KEY:
        return record.key.decode(errors="backslashreplace") if record.key else None
    if path == _WHOLE:
        return fields
    value: Any = fields
    for step in [path] if path in fields else path.split("."):
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value
