"""Reads an input record as an event or an expert's label, also from a topic that has a shape of its own."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import pydantic_core

from streamer.errors import Reject
from streamer.kafka.reader import Incoming
from streamer.kafka.wire.codec import Codec, is_framed
from streamer.records.events import Event, ExpertLabel
from streamer.records.parsing import R, graded, nest, validate, with_id
from streamer.records.paths import ABSENT, value_at
from streamer.settings import Settings


class Inputs:
    """Both readers give None for a record that says only that its key is gone. They raise Reject or RegistryDown."""

    def __init__(self, settings: Settings, codec: Codec) -> None:
        self._settings, self._codec = settings, codec

    def event(self, record: Incoming) -> Event | None:
        return self._read(Event, record, self._settings.input.fields, dict)

    def label(self, record: Incoming) -> ExpertLabel | None:
        given = self._settings.input
        paths = given.label_fields if record.topic == given.label_topic else {}
        return self._read(ExpertLabel, record, paths, lambda fields: graded(fields, self._settings.scale))

    def _read(
        self,
        kind: type[R],
        record: Incoming,
        paths: Mapping[Any, str],
        finish: Callable[[Mapping[str, Any]], dict[str, Any]],
    ) -> R | None:
        if record.value is None:
            return None
        fields = self._codec.fields(record.value)
        if not paths:
            return validate(kind, finish(fields))
        mapped = {name: self._at(path, fields, record) for name, path in paths.items()}
        kept = {name: fields[name] for name in kind.model_fields if name in fields and name not in paths}
        if "title" in paths:
            kept.pop("ad", None)
        flat = nest(kept | {name: value for name, value in mapped.items() if value is not ABSENT})
        try:
            return validate(kind, finish(flat if "event_id" in paths else with_id(flat)))
        except Reject as error:
            if _is_deletion(fields):
                return None
            absent = [f"{paths[name]} (for {name})" for name in paths if mapped[name] in (None, ABSENT)]
            raise Reject(error.reason, f"{error}. Not found: {', '.join(absent)}" if absent else str(error)) from None

    def _at(self, path: str, fields: dict[str, Any], record: Incoming) -> Any:
        match path.partition("."):
            case "@value", _, rest:
                return value_at(rest, fields) if rest else fields
            case "@key", _, rest if record.key:
                key = self._key(record.key)
                return value_at(rest, key) if rest else key
            case "@header", _, rest:
                return value_at(rest, {name: _text(value) for name, value in record.headers})
        return value_at(path, fields)

    def _key(self, key: bytes) -> Any:
        """A key that merely starts with a zero, as a binary number does, is text like any other."""
        if self._codec.registry and is_framed(key):
            with suppress(Reject, ValueError):
                return pydantic_core.from_json(self._codec.registry.as_json(key))
        return _text(key)


def _text(raw: str | bytes | None) -> str | None:
    return raw.decode(errors="backslashreplace") if isinstance(raw, bytes) else raw


def _is_deletion(fields: Mapping[str, Any]) -> bool:
    """Debezium's, which comes just before its tombstone."""
    change = fields.get("payload", fields)
    return isinstance(change, dict) and change.get("op") == "d" and not change.get("after")
