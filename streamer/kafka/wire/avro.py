"""Avro: read by fastavro, with the guards that its fast decoder lacks, and written by Confluent's serialiser."""

import io
import json
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import pydantic_core
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import SerializationContext
from fastavro import parse_schema, schemaless_reader
from fastavro.read import LOGICAL_READERS

from streamer.errors import Reject
from streamer.records.damage import TOO_DEEP
from streamer.records.parsing import MAX_NESTING


def reader(text: str, references: Iterable[str]) -> Callable[[bytes], Any]:
    named: dict[str, Any] = {}
    for reference in references:
        parse_schema(json.loads(reference, object_hook=_relaxed), named)
    parsed = parse_schema(json.loads(text, object_hook=_relaxed), named)
    _Shape(named).takes_bytes(parsed)
    # In a record of its own, a schema of any type is parsed once, and not again for each value.
    holder = _record("Holder", {"value": _Unroller(named).copy(parsed, depth=0)})
    bounded = parse_schema(holder)

    def read(body: bytes) -> Any:
        held: Any = schemaless_reader(io.BytesIO(body), bounded, handle_unicode_errors="surrogateescape")
        return held["value"]

    return read


def writer(
    client: SchemaRegistryClient, text: str, options: dict[str, Any], context: SerializationContext
) -> Callable[[dict[str, Any]], Any]:
    serialise = AvroSerializer(client, text, conf=options)
    return lambda fields: serialise(fields, context)


def _relaxed(part: dict[str, Any]) -> dict[str, Any]:
    """Return a part of a schema without what fastavro may refuse: its default, and its own logical types."""
    part.pop("default", None)  # a record is read by its writer's schema, so no default is ever used
    if "logicalType" in part:
        return part | {"logicalType": "streamer-lenient", "meaning": part["logicalType"]}
    return part


def _read_leniently(value: Any, schema: Any, _: object) -> Any:
    """Return a time, decimal or UUID as text. One that is out of range or malformed stays as it was written."""
    try:
        read: Any = LOGICAL_READERS[f"{schema['type']}-{schema['meaning']}"]
        return pydantic_core.to_jsonable_python(read(value, schema, None))
    except Exception:  # each logical type fails in a way of its own
        return value


def _refuse_depth(*_: object) -> NoReturn:
    raise Reject("invalid", TOO_DEEP)


# fastavro keeps one table for the process. Only the schemas that this module has rewritten use these names.
LOGICAL_READERS.update(
    {f"{kind}-streamer-lenient": _read_leniently for kind in ("int", "long", "string", "bytes", "fixed")}
)
LOGICAL_READERS["null-streamer-too-deep"] = _refuse_depth


def _record(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


class _Unroller:
    """Copies a schema so that no record refers to itself, and reading past the limit on nesting raises Reject.

    fastavro's decoder recurses in C, where a deeply nested value would overflow the stack and end the process. So each
    record gets a definition for each depth at which it can occur.
    """

    def __init__(self, named: dict[str, Any]) -> None:
        self._named = named
        self._names: dict[tuple[str, int], str] = {}  # of the copies, by the original's name and the depth

    def copy(self, schema: Any, depth: int) -> Any:
        if isinstance(schema, list):
            return [self.copy(branch, depth) for branch in schema]
        if isinstance(schema, str):
            return self.copy(self._named[schema], depth) if schema in self._named else schema
        if depth > MAX_NESTING:
            return {"type": "null", "logicalType": "streamer-too-deep"}
        match schema["type"]:
            case "array":
                return {"type": "array", "items": self.copy(schema["items"], depth + 1)}
            case "map":
                return {"type": "map", "values": self.copy(schema["values"], depth + 1)}
            case "record" | "error" | "enum" | "fixed":
                return self._copy_named(schema, depth)
        return schema

    def _copy_named(self, schema: dict[str, Any], depth: int) -> Any:
        key = schema["name"], depth
        if key in self._names:
            return self._names[key]
        name = f"Copy{len(self._names)}"
        self._names[key] = name
        if schema["type"] in ("enum", "fixed"):
            return schema | {"name": name, "namespace": ""}
        return _record(name, {field["name"]: self.copy(field["type"], depth + 1) for field in schema["fields"]})


class _Shape:
    def __init__(self, named: dict[str, Any]) -> None:
        self._named = named
        self._records: dict[str, bool | None] = {}  # None while it is being looked into

    def takes_bytes(self, schema: Any) -> bool:
        """Refuses an array whose items take none, since a few bytes could then stand for billions of them."""
        if isinstance(schema, str):
            return self.takes_bytes(self._named[schema]) if schema in self._named else schema != "null"
        if isinstance(schema, list):
            return bool(list(map(self.takes_bytes, schema)))
        match schema["type"]:
            case "record" | "error":
                return self._record_takes_bytes(schema)
            case "array" if not self.takes_bytes(schema["items"]):
                raise ValueError("it has an array of items that hold nothing")
            case "map":
                self.takes_bytes(schema["values"])
            case "fixed":
                return bool(schema["size"])
        return bool(schema["type"] != "null")

    def _record_takes_bytes(self, schema: dict[str, Any]) -> bool:
        if (name := schema["name"]) not in self._records:
            self._records[name] = None
            self._records[name] = sum(self.takes_bytes(field["type"]) for field in schema["fields"]) > 0
        return self._records[name] is not False
