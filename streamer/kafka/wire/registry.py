"""A Schema Registry, and a reader for each schema that it has given.

Invariant: only the registry's own word that it has no such schema makes that a record's fault. Any other failure of a
request is an outage.
"""

import base64
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import pydantic_core
import structlog
from cachetools import LRUCache, TTLCache
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.serialization import MessageField, SerializationContext

from streamer.errors import Reject, Stop
from streamer.kafka.errors import RegistryDown
from streamer.kafka.wire import avro, protobuf
from streamer.records.decisions import Decision
from streamer.settings.sections import RegistrySettings

log = structlog.get_logger()

_SCHEMAS = Path(__file__).with_name("schemas")
_NOT_THERE = (40401, 40402, 40403)  # the subject, its version, or the schema
_NO_SUCH_ID = 2**31 - 1
_RETRY_SECONDS = 2
_MOST_REFERENCES = 200
_NUMBERS = (
    "timeout",
    "max.retries",
    "retries.wait.ms",
    "retries.max.wait.ms",
    "cache.capacity",
    "cache.latest.ttl.sec",
)
_FORMATS = {"AVRO": "Avro", "PROTOBUF": "Protobuf", "JSON": "JSON Schema"}

Read = Callable[[bytes], Any]


class Registry:
    def __init__(self, settings: RegistrySettings, decisions_topic: str) -> None:
        self.outage: str | None = None
        self._settings, self._topic = settings, decisions_topic
        self._client = _connect(settings)
        self._lock = threading.Lock()  # for the two caches
        self._readers: LRUCache[int, tuple[str, Read]] = LRUCache(1_000)
        self._refused: TTLCache[int, str] = TTLCache(1_000, 10)  # briefly: a registry's replica may lag
        self._next_try = 0.0

    def as_json(self, raw: bytes) -> bytes:
        name, read = self._reader(raw)
        try:
            return raw[5:] if name == "JSON" else pydantic_core.to_json(_with_base64(read(raw)), inf_nan_mode="null")
        except Exception as error:  # decoders have no error type of their own, and may quote the record
            raise Reject("invalid", f"it does not fit its {_FORMATS[name]} schema ({type(error).__name__})") from None

    def format_of(self, raw: bytes) -> str:
        return _FORMATS[self._reader(raw)[0]]

    def read_decision(self, raw: bytes) -> Decision:
        fields = pydantic_core.from_json(self.as_json(raw))
        # Protobuf has no null, and no map that is absent.
        for name, nullable in (("llm", ["probability"]), ("student", ["version", "query", "label"])):
            fields[name] = dict.fromkeys(nullable) | fields[name] if fields.get(name) else None
        for part in filter(None, (fields, fields["llm"])):
            part["grade_probabilities"] = part.get("grade_probabilities") or None
        return Decision.model_validate(fields | {"metadata": pydantic_core.from_json(fields.get("metadata") or "null")})

    def write_decision(self, decision: Decision) -> bytes:
        """`metadata` may have any shape, so it goes as JSON text."""
        metadata = None if decision.metadata is None else pydantic_core.to_json(decision.metadata).decode()
        return self._writer(decision.model_dump() | {"metadata": metadata})

    def check(self) -> None:
        """Raises RegistryDown."""
        with suppress(LookupError), self._asking():
            self._client.get_schema(_NO_SUCH_ID)

    @cached_property
    def _writer(self) -> Callable[[dict[str, Any]], bytes]:
        """The first record registers the schema. After that, writing needs no request."""
        options = {
            "auto.register.schemas": self._settings.auto_register,
            "subject.name.strategy": topic_subject_name_strategy,
        }
        module, suffix = (avro, "avsc") if self._settings.output_format == "avro" else (protobuf, "proto")
        text = (_SCHEMAS / f"labeled-events.{suffix}").read_text()
        write: Callable[[dict[str, Any]], bytes] = module.writer(
            self._client, text, options, SerializationContext(self._topic, MessageField.VALUE)
        )

        def registering(fields: dict[str, Any]) -> bytes:
            try:
                with self._asking():
                    written = write(fields)
            except LookupError as error:
                raise Stop(
                    f"schemas/labeled-events.{suffix}, under the subject {self._topic}-value, {error}. "
                    "Register it there. After a change of format, set that subject's compatibility to NONE first."
                ) from None
            self._writer = write
            return written

        return registering

    def _reader(self, raw: bytes) -> tuple[str, Read]:
        schema_id = int.from_bytes(raw[1:5])
        with self._lock:
            found, refusal = self._readers.get(schema_id), self._refused.get(schema_id)
        try:
            if not found and not refusal:
                found = self._make_reader(schema_id)
        except LookupError as error:
            refusal = f"schema {schema_id} {error}"
        with self._lock:
            if found:
                self._readers[schema_id] = found
                return found
            raise Reject("invalid", self._refused.setdefault(schema_id, refusal or ""))

    def _make_reader(self, schema_id: int) -> tuple[str, Read]:
        if schema_id >= 2**31:
            raise LookupError("is no valid id")
        with self._asking():
            schema = self._client.get_schema(schema_id)
            name = schema.schema_type or "AVRO"
            references = {} if name == "JSON" else self._references(schema, {})
        try:
            match name:
                case "AVRO":
                    return name, avro.reader(self._client, schema, references.values())
                case "PROTOBUF":
                    return name, protobuf.reader(schema.schema_str or "", references)
                case "JSON":
                    return name, bytes
            raise ValueError(f"its type is {name}")
        except Exception as error:  # parsers have no error type of their own
            raise LookupError(f"cannot be used: {str(error)[:200]}") from None

    def _references(self, schema: Schema, found: dict[str, str]) -> dict[str, str]:
        """Their texts by name, each after those that it needs."""
        for reference in schema.references or ():
            if reference.name and reference.name not in found:
                if len(found) >= _MOST_REFERENCES:
                    raise LookupError(f"has over {_MOST_REFERENCES} references")
                found[reference.name] = ""
                inner = self._client.get_version(reference.subject or "", reference.version or "latest", True).schema
                self._references(inner, found).pop(reference.name)
                found[reference.name] = inner.schema_str or ""
        return found

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Raises LookupError where the registry refuses, and RegistryDown where it fails."""
        if self.outage and time.monotonic() < self._next_try:
            raise RegistryDown(self.outage)
        try:
            yield
        except SchemaRegistryError as error:
            if error.error_code not in _NOT_THERE and error.http_status_code not in (409, 422):
                self._fail(f"HTTP {error.http_status_code}")
            self.outage = None
            raise LookupError(f"is unknown to the registry, or refused by it (code {error.error_code})") from None
        except LookupError as error:
            if type(error) is LookupError:
                raise
            self._fail("its answer is no schema")
        except Exception as error:  # the client lets those of HTTP, TLS and OAuth through, and they may quote the URL
            self._fail(type(error).__name__)
        self.outage = None

    def _fail(self, cause: str) -> NoReturn:
        advice = "Bring it back, or check registry.url and registry.properties"
        if not self.outage:
            log.warning("the Schema Registry is unavailable; records that need it wait", cause=cause)
        self.outage = f"the Schema Registry is unavailable ({cause}). {advice}"
        self._next_try = time.monotonic() + _RETRY_SECONDS
        raise RegistryDown(self.outage) from None


def _connect(settings: RegistrySettings) -> SchemaRegistryClient:
    given = {name: value.get_secret_value() for name, value in settings.properties.items()}
    url = settings.url.get_secret_value() if settings.url else ""
    try:
        typed = {name: int(value) if name in _NUMBERS else value for name, value in given.items()}
        return SchemaRegistryClient({"timeout": 5, "max.retries": 0, **typed, "url": url})
    except (ValueError, TypeError, OSError) as error:
        problem = str(error)
        for secret in filter(None, (url, *url.split(","), *given.values())):
            problem = problem.replace(secret, "(hidden)")
        raise Stop(f"registry.url or registry.properties: {problem}") from None


def _with_base64(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_base64(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_with_base64, value))
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value
