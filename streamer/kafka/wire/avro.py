"""Avro, through Confluent's serialisers, with the two guards that its fast decoder lacks."""

import io
import json
from collections.abc import Callable, Iterable
from typing import Any

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import SerializationContext
from fastavro import _read_py, parse_schema


def reader(client: SchemaRegistryClient, schema: Schema, references: Iterable[str]) -> Callable[[bytes], Any]:
    named: dict[str, Any] = {}
    for text in references:
        parse_schema(json.loads(text), named)
    parsed = parse_schema(json.loads(schema.schema_str or ""), named)
    shape = _Shape(named)
    shape.takes_bytes(parsed)
    deserialise = AvroDeserializer(client)

    def read(raw: bytes) -> Any:
        if shape.is_recursive:  # deep nesting would overflow the C stack, where Python's decoder only raises
            _read_py.schemaless_reader(io.BytesIO(raw[5:]), parsed)
        return deserialise(raw)

    return read


def writer(
    client: SchemaRegistryClient, text: str, options: dict[str, Any], context: SerializationContext
) -> Callable[[dict[str, Any]], Any]:
    serialise = AvroSerializer(client, text, conf=options)
    return lambda fields: serialise(fields, context)


class _Shape:
    def __init__(self, named: dict[str, Any]) -> None:
        self.is_recursive = False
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
        self.is_recursive |= self._records[name] is None
        return self._records[name] is not False
