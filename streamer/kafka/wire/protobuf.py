"""Protobuf: read with classes that are built from the writer's schema, and written by Confluent's serialiser."""

import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import pydantic_core
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import SerializationContext, SerializationError
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

from streamer.errors import Reject
from streamer.kafka.wire import protoc
from streamer.kafka.wire.well_known import simplified


def reader(text: str, references: Mapping[str, str]) -> Callable[[bytes], Any]:
    return _Reader(protoc.descriptors(text, references)).read


def writer(
    client: SchemaRegistryClient, text: str, options: dict[str, Any], context: SerializationContext
) -> Callable[[dict[str, Any]], Any]:
    file = _load(protoc.descriptors(text, {}))
    kind = message_factory.GetMessageClass(next(iter(file.message_types_by_name.values())))
    serialise = ProtobufSerializer(kind, client, options)
    return lambda fields: serialise(json_format.ParseDict(pydantic_core.to_jsonable_python(fields), kind()), context)


def _load(files: list[Any]) -> Any:
    """Return the last file's descriptor, in a pool of its own, since two versions of a schema have the same names."""
    pool = descriptor_pool.DescriptorPool()
    for file in files:
        pool.Add(file)
    return pool.FindFileByName(files[-1].name)


class _Reader:
    """Reads the messages of one schema as plain values.

    Protobuf's parser refuses a whole message for one text that is not UTF-8. So texts are parsed as bytes and decoded
    here. A map's keys cannot be bytes, so maps are parsed as the lists of entries that they are on the wire.
    """

    def __init__(self, files: list[Any]) -> None:
        self._text_fields: set[str] = set()
        self._map_entries: set[str] = set()
        for file in files:
            for name, message in protoc.messages_in(file):
                self._relax(name, message)
        self._file = _load(files)
        self._top_messages = [self._file.message_types_by_name[message.name] for message in files[-1].message_type]

    def read(self, body: bytes) -> Any:
        stream = io.BytesIO(bytes(5) + body)  # Confluent's parser of the index expects a schema's id before it
        prefix = SchemaId("PROTOBUF")
        try:
            prefix.from_bytes(stream)
            descriptor = self._message_at(prefix.message_indexes or [0])
        except (SerializationError, EOFError, IndexError):
            return self._read_without_index(body)
        return self._parse(descriptor, stream.read())

    def _relax(self, name: str, message: Any) -> None:
        if message.options.map_entry:
            message.options.map_entry = False
            self._map_entries.add(name)
        for field in message.field:
            if field.type == field.TYPE_STRING:
                field.type = field.TYPE_BYTES
                field.ClearField("default_value")
                self._text_fields.add(f"{name}.{field.name}")

    def _message_at(self, indexes: list[int]) -> Any:
        if min(indexes) < 0:
            raise IndexError
        descriptor = self._top_messages[indexes[0]]
        for index in indexes[1:]:
            descriptor = descriptor.nested_types[index]
        return descriptor

    def _read_without_index(self, body: bytes) -> Any:
        """Read a record whose producer left the index out. That is safe only where the schema has one message."""
        if len(self._top_messages) == 1:
            with suppress(DecodeError):
                return self._parse(self._top_messages[0], body)
        raise Reject("invalid", "its Protobuf message index is missing, or names no message of its schema")

    def _parse(self, descriptor: Any, encoded: bytes) -> Any:
        return self._plain(message_factory.GetMessageClass(descriptor).FromString(encoded))

    def _plain(self, message: Any) -> Any:
        """Return a message as Protobuf's own JSON would, but with the fields' own names, numbers, and zeros kept.

        A text that is empty, and cannot be told from one that is unset, is left out.
        """
        descriptor = message.DESCRIPTOR
        fields: dict[str, Any] = {}
        for field in descriptor.fields:
            value = getattr(message, field.name)
            if field.message_type and field.message_type.full_name in self._map_entries:
                fields[field.name] = dict(map(self._entry, value))
            elif field.is_repeated:
                fields[field.name] = [self._value(field, one) for one in value]
            elif self._is_given(message, field):
                fields[field.name] = self._value(field, value)
        if descriptor.full_name == "google.protobuf.Any":
            return self._unpack(fields.get("type_url", ""), fields["value"])
        return simplified(descriptor.full_name, fields)

    def _is_given(self, message: Any, field: Any) -> bool:
        if field.has_presence:
            return bool(message.HasField(field.name))
        return field.full_name not in self._text_fields or bool(getattr(message, field.name))

    def _entry(self, entry: Any) -> tuple[str, Any]:
        fields = entry.DESCRIPTOR.fields_by_name
        return str(self._value(fields["key"], entry.key)), self._value(fields["value"], entry.value)

    def _value(self, field: Any, value: Any) -> Any:
        if field.enum_type:
            known = field.enum_type.values_by_number.get(value)
            return known.name if known else value
        if field.message_type:
            return self._plain(value)
        return value.decode(errors="surrogateescape") if field.full_name in self._text_fields else value

    def _unpack(self, type_url: str, encoded: bytes) -> dict[str, Any]:
        """Return an Any with its fields if the schema has its type, and otherwise with its bytes."""
        try:
            inner = self._parse(self._file.pool.FindMessageTypeByName(type_url.rpartition("/")[2]), encoded)
        except (KeyError, UnicodeError, DecodeError):
            inner = encoded
        return {"@type": type_url} | (inner if isinstance(inner, dict) else {"value": inner})
