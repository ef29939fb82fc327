"""Protobuf, through Confluent's serialisers. They need a message's class, so that is built from the writer's schema."""

import base64
import io
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pydantic_core
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import SerializationContext
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

_OWN_NAME = "streamer-schema.proto"
_IMPORT = re.compile(r"""\bimport\s+(?:public\s+|weak\s+)?["']((?:google|confluent)/[^"']+)""")
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
_COMPILING_SECONDS = 30


def reader(text: str, references: Mapping[str, str]) -> Callable[[bytes], Any]:
    file = _load(text, references)

    @lru_cache(100)
    def deserialiser(indexes: tuple[int, ...]) -> Any:
        message = list(file.message_types_by_name.values())[indexes[0]]
        for index in indexes[1:]:
            message = message.nested_types[index]
        return ProtobufDeserializer(message_factory.GetMessageClass(message))

    def read(raw: bytes) -> Any:
        (prefix := SchemaId("PROTOBUF")).from_bytes(io.BytesIO(raw))
        return _plain(deserialiser(tuple(prefix.message_indexes or [0]))(raw))

    return read


def writer(
    client: SchemaRegistryClient, text: str, options: dict[str, Any], context: SerializationContext
) -> Callable[[dict[str, Any]], Any]:
    kind = message_factory.GetMessageClass(next(iter(_load(text, {}).message_types_by_name.values())))
    serialise = ProtobufSerializer(kind, client, options)
    return lambda fields: serialise(json_format.ParseDict(pydantic_core.to_jsonable_python(fields), kind()), context)


def _load(text: str, references: Mapping[str, str]) -> Any:
    """The file's descriptor, in a pool of its own, since two versions of a schema have the same names."""
    files: dict[str, Any] = {}
    for name, source in (*references.items(), (_OWN_NAME, text)):
        # A registry gives a schema as it was given it: as a descriptor, or as source.
        file = FileDescriptorProto.FromString(base64.b64decode(source)) if _BASE64.fullmatch(source) else None
        for needed in file.dependency if file else _IMPORT.findall(source):
            _add_built_in(needed, files)
        files[name] = file or _compile(source, files)
        files[name].name = name
    pool = descriptor_pool.DescriptorPool()
    for file in files.values():
        pool.Add(file)
    return pool.FindFileByName(_OWN_NAME)


def _add_built_in(name: str, files: dict[str, Any]) -> None:
    """Google's and Confluent's own types need no reference. Importing the serialisers has loaded them."""
    if name not in files:
        file = FileDescriptorProto.FromString(descriptor_pool.Default().FindFileByName(name).serialized_pb)
        for needed in file.dependency:
            _add_built_in(needed, files)
        files[name] = file


def _compile(source: str, known: Mapping[str, Any]) -> Any:
    with TemporaryDirectory(prefix="streamer-proto-") as name:
        folder = Path(name)
        (folder / _OWN_NAME).write_text(source, "utf-8")
        (folder / "known").write_bytes(FileDescriptorSet(file=known.values()).SerializeToString())
        options = "-I.", "--descriptor_set_in=known", "--descriptor_set_out=out"
        command = [sys.executable, "-m", "grpc_tools.protoc", *options, _OWN_NAME]
        if (
            run := subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_COMPILING_SECONDS)
        ).returncode:
            raise ValueError(run.stderr.strip())
        return FileDescriptorSet.FromString((folder / "out").read_bytes()).file[0]


def _plain(message: Any) -> Any:
    """As Protobuf's own JSON, but with the fields' own names, whole numbers as numbers, and zeros kept.

    A text that is empty, and cannot be told from one that is unset, is left out.
    """
    descriptor = message.DESCRIPTOR
    if descriptor.file.package == "google.protobuf":
        return json_format.MessageToDict(message, descriptor_pool=descriptor.file.pool)
    fields: dict[str, Any] = {}
    for field in descriptor.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            fields[field.name] = {
                str(k): _value(field.message_type.fields_by_name["value"], v) for k, v in value.items()
            }
        elif field.is_repeated:
            fields[field.name] = [_value(field, one) for one in value]
        elif message.HasField(field.name) if field.has_presence else value != "":
            fields[field.name] = _value(field, value)
    return fields


def _value(field: Any, value: Any) -> Any:
    if field.enum_type:
        return named.name if (named := field.enum_type.values_by_number.get(value)) else value
    return _plain(value) if field.message_type else value
