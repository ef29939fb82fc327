"""Turns a registry's Protobuf schemas into descriptors. Source goes through protoc, by pipes, so no disk is needed."""

import base64
import importlib
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

_OWN_NAME = "streamer-schema.proto"
_IMPORT = re.compile(r"""\bimport\s+(?:public\s+|weak\s+)?["']([^"']+)""")
_BUILT_IN = re.compile(r"(google/(?:protobuf|type|api|rpc)|confluent(?:/types?)?)/(\w+)\.proto")
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
_MAP_ENTRY = re.compile(r"\boption\s+map_entry\s*=\s*true\b")
_COMPILING_SECONDS = 30


class CannotRun(Exception):
    """protoc failed, and not because of the schema."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"protoc, which compiles Protobuf schemas, cannot run ({cause}). "
            "Check this machine's memory and limits on processes and files, and that grpcio-tools is installed"
        )


def descriptors(text: str, references: Mapping[str, str]) -> list[Any]:
    """Return the schema's file, after all the files that it needs. Raises CannotRun, or ValueError for a bad schema."""
    files: dict[str, Any] = {}
    for name, source in (*references.items(), (_OWN_NAME, text)):
        file = FileDescriptorProto.FromString(base64.b64decode(source)) if _BASE64.fullmatch(source) else None
        for needed in file.dependency if file else _IMPORT.findall(source):
            _add_built_in(needed, files)
        files[name] = file or _compile(source, files.values())
        files[name].name = name
    return list(files.values())


def messages_in(file: Any) -> Iterator[tuple[str, Any]]:
    """Yield the full name and the descriptor of each message in a file, nested ones included."""
    waiting = [(file.package, message) for message in file.message_type]
    while waiting:
        scope, message = waiting.pop()
        name = f"{scope}.{message.name}" if scope else message.name
        yield name, message
        waiting += [(name, inner) for inner in message.nested_type]


def check() -> None:
    """Raise CannotRun unless protoc compiles an empty schema."""
    run = _run('syntax = "proto3";', [])
    if run.returncode:
        last_line = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CannotRun(last_line[:200] or f"exit status {run.returncode}")


def _add_built_in(name: str, files: dict[str, Any]) -> None:
    """Add one of Google's or Confluent's own files, which schemas import without a reference."""
    built_in = _BUILT_IN.fullmatch(name)
    if name in files or not built_in:
        return
    package = built_in[1].replace("/", ".").replace("confluent", "confluent_kafka.schema_registry.confluent")
    try:
        module = importlib.import_module(f"{package}.{built_in[2]}_pb2")
    except ModuleNotFoundError:
        return  # loading the schema will name the missing file
    file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    for needed in file.dependency:
        _add_built_in(needed, files)
    files[name] = file


def _compile(source: str, known: Iterable[Any]) -> Any:
    # Some registries write a map as a list of messages with `map_entry` set, which protoc refuses. An option that only
    # affects generated code marks those messages while they are compiled.
    run = _run(_MAP_ENTRY.sub("option no_standard_descriptor_accessor = true", source), known)
    if run.returncode:
        check()  # the schema is at fault only if protoc works without it
        raise ValueError(run.stderr.decode(errors="replace").strip().replace("/dev/stdin:", "line "))
    file = FileDescriptorSet.FromString(run.stdout).file[0]
    for _, message in messages_in(file):
        has_entry_fields = [field.name for field in message.field] == ["key", "value"]
        if message.options.no_standard_descriptor_accessor and has_entry_fields:
            message.options.map_entry = True
    return file


def _run(source: str, known: Iterable[Any]) -> subprocess.CompletedProcess[bytes]:
    try:
        with _pipe_of(FileDescriptorSet(file=known).SerializeToString()) as pipe:
            command = [
                *(sys.executable, "-P", "-m", "grpc_tools.protoc"),
                f"--proto_path={_OWN_NAME}=/dev/stdin",
                f"--descriptor_set_in=/dev/fd/{pipe}",
                "--descriptor_set_out=/dev/stdout",
                _OWN_NAME,
            ]
            run = subprocess.run(
                command, input=source.encode(), capture_output=True, pass_fds=[pipe], timeout=_COMPILING_SECONDS
            )
    except subprocess.TimeoutExpired:
        raise CannotRun(f"it took over {_COMPILING_SECONDS} seconds") from None
    except (OSError, RuntimeError, MemoryError) as error:  # a thread that cannot start raises RuntimeError
        raise CannotRun(str(error) or type(error).__name__) from None
    if run.returncode < 0:
        raise CannotRun(f"it was ended by signal {-run.returncode}")
    return run


@contextmanager
def _pipe_of(content: bytes) -> Iterator[int]:
    """Yield a file descriptor from which the content can be read. A thread writes it, since a pipe holds little."""
    reading, writing = os.pipe()

    def write() -> None:
        with suppress(BrokenPipeError), sink:
            sink.write(content)

    with os.fdopen(reading, "rb"):
        sink = os.fdopen(writing, "wb")
        threading.Thread(target=write, daemon=True).start()
        yield reading
