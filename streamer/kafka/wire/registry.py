"""A Schema Registry, and a reader for each schema that it has given.

Invariant: only the registry's own word that it has no such schema makes that a record's fault. Any other failure of a
request is an outage, and so is a Protobuf compiler that cannot run.
"""

import threading
import time
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import pydantic_core
import structlog
from cachetools import LRUCache, TTLCache
from confluent_kafka.schema_registry import SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.serialization import MessageField, SerializationContext

from streamer.errors import Reject, Stop
from streamer.kafka.errors import RegistryDown
from streamer.kafka.wire import avro, protobuf, protoc
from streamer.kafka.wire.fetcher import NOT_THERE, SchemaFetcher
from streamer.records.damage import as_json_values, decode_tolerantly, repaired
from streamer.records.decisions import Decision
from streamer.settings.sections import RegistrySettings

log = structlog.get_logger()

_SCHEMAS = Path(__file__).with_name("schemas")
_NO_SUCH_ID = 2**31 - 1
_RETRY_SECONDS = 2
_NUMBERS = (
    "timeout",
    "max.retries",
    "retries.wait.ms",
    "retries.max.wait.ms",
    "cache.capacity",
    "cache.latest.ttl.sec",
)
_FORMATS = {"AVRO": "Avro", "PROTOBUF": "Protobuf", "JSON": "JSON Schema"}

Read = Callable[[bytes], Any]  # of what follows the schema's id
Key = tuple[int, str | None]  # a schema's id, and the subject that gives its context


class Registry:
    def __init__(self, settings: RegistrySettings, decisions_topic: str) -> None:
        self._settings = settings
        self._topic = decisions_topic
        self._client = _connect(settings)
        self._fetcher = SchemaFetcher(_connect(settings))
        self._lock = threading.Lock()  # for the three caches
        self._readers: LRUCache[Key, tuple[str, Read]] = LRUCache(1_000)
        self._refused: TTLCache[Key, str] = TTLCache(1_000, 10)  # briefly: a registry's replica may lag
        self._not_compiled: TTLCache[Key, str] = TTLCache(1_000, _RETRY_SECONDS)
        self._registry_outage: str | None = None
        self._compiler_outage: str | None = None
        self._next_try = 0.0

    @property
    def outage(self) -> str | None:
        """Why records are waiting for their schemas, if they are."""
        return self._registry_outage or self._compiler_outage

    def read(self, raw: bytes, subject: str | None) -> Any:
        """Return what a record in the wire format holds. Raises Reject, or RegistryDown."""
        name, read = self._reader(raw, subject)
        try:
            return read(raw[5:])
        except Reject:
            raise
        except Exception as error:  # decoders have no error type of their own, and may quote the record
            raise Reject("invalid", f"it does not fit its {_FORMATS[name]} schema ({type(error).__name__})") from None

    def format_of(self, raw: bytes, subject: str) -> str:
        return _FORMATS[self._reader(raw, subject)[0]]

    def read_decision(self, raw: bytes) -> Decision:
        fields = repaired(self.read(raw, f"{self._topic}-value"))
        if not isinstance(fields, dict):
            raise ValueError("it is no object")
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
        """Try the registry, and the compiler if it has failed. Raises RegistryDown, or ends the outage."""
        with suppress(LookupError), self._asking():
            self._client.get_schema(_NO_SUCH_ID)
        if self._compiler_outage:
            try:
                protoc.check()
            except protoc.CannotRun as error:
                self._fail_to_compile(error)
            with self._lock:
                self._not_compiled.clear()
            self._compiler_outage = None

    @cached_property
    def _writer(self) -> Callable[[dict[str, Any]], bytes]:
        """The first record registers the schema. After that, writing needs no request."""
        options = {
            "auto.register.schemas": self._settings.auto_register,
            "subject.name.strategy": topic_subject_name_strategy,
        }
        module, suffix = (avro, "avsc") if self._settings.output_format == "avro" else (protobuf, "proto")
        text = (_SCHEMAS / f"labeled-events.{suffix}").read_text()
        context = SerializationContext(self._topic, MessageField.VALUE)
        try:
            write: Callable[[dict[str, Any]], bytes] = module.writer(self._client, text, options, context)
        except protoc.CannotRun as error:
            self._fail_to_compile(error)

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

    def _reader(self, raw: bytes, subject: str | None) -> tuple[str, Read]:
        schema_id = int.from_bytes(raw[1:5])
        key = schema_id, subject
        with self._lock:
            if key in self._readers:
                return self._readers[key]
            refusal = self._refused.get(key)
            outage = self._not_compiled.get(key)
        if refusal:
            raise Reject("invalid", refusal)
        if outage:
            raise RegistryDown(outage)
        try:
            found = self._make_reader(schema_id, subject)
        except LookupError as error:
            refusal = f"schema {schema_id} {error}"
            with self._lock:
                self._refused[key] = refusal
            raise Reject("invalid", refusal) from None
        except protoc.CannotRun as error:
            self._fail_to_compile(error, key)
        with self._lock:
            self._readers[key] = found
        return found

    def _make_reader(self, schema_id: int, subject: str | None) -> tuple[str, Read]:
        if schema_id >= 2**31:
            raise LookupError("is no valid id")
        with self._asking():
            name, text, references = self._fetcher.fetch(schema_id, subject)
        try:
            match name:
                case "AVRO":
                    read = avro.reader(text, references.values())
                case "PROTOBUF":
                    read = protobuf.reader(text, references)
                case "JSON":
                    return name, _read_json
                case _:
                    raise ValueError(f"its type is {name}")
        except protoc.CannotRun:
            raise
        except Exception as error:  # parsers have no error type of their own
            raise LookupError(f"cannot be used: {str(error)[:200]}") from None
        return name, lambda body: as_json_values(read(body))

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Raises LookupError where the registry refuses, and RegistryDown where it fails."""
        if self._registry_outage and time.monotonic() < self._next_try:
            raise RegistryDown(self._registry_outage)
        try:
            yield
        except SchemaRegistryError as error:
            if error.error_code not in NOT_THERE and error.http_status_code not in (409, 422):
                self._fail(f"HTTP {error.http_status_code}")
            self._registry_outage = None
            raise LookupError(f"is unknown to the registry, or refused by it (code {error.error_code})") from None
        except LookupError as error:
            if type(error) is LookupError:
                raise
            self._fail("its answer is no schema")
        except Exception as error:  # the client lets those of HTTP, TLS and OAuth through, and they may quote the URL
            self._fail(type(error).__name__)
        self._registry_outage = None

    def _fail(self, cause: str) -> NoReturn:
        advice = "Bring it back, or check registry.url and registry.properties"
        if not self._registry_outage:
            log.warning("the Schema Registry is unavailable; records that need it wait", cause=cause)
        self._registry_outage = f"the Schema Registry is unavailable ({cause}). {advice}"
        self._next_try = time.monotonic() + _RETRY_SECONDS
        raise RegistryDown(self._registry_outage) from None

    def _fail_to_compile(self, error: protoc.CannotRun, key: Key | None = None) -> NoReturn:
        outage = str(error)
        if not self._compiler_outage:
            log.warning("records wait for their Protobuf schemas", cause=outage)
        self._compiler_outage = outage
        if key:
            with self._lock:
                self._not_compiled[key] = outage
        raise RegistryDown(outage) from None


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


def _read_json(body: bytes) -> Any:
    """Return any JSON value, since a key need not be an object."""
    is_object = body.removeprefix(BOM_UTF8).lstrip().startswith(b"{")
    return decode_tolerantly(body) if is_object else pydantic_core.from_json(body)
