"""Asks a Schema Registry for a schema and its references, in a way that suits Confluent's and the others."""

import re
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

NOT_THERE = (40401, 40402, 40403)  # the registry's codes for a missing subject, version or schema
_NOT_OFFERED = (400, 403, 404, 405, 406, 422, 501)  # HTTP's statuses for a request that will never be answered
_MOST_REFERENCES = 200
_CONTEXT = re.compile(r":\.[^:]*:")

T = TypeVar("T")


class Fetched(NamedTuple):
    format: str
    text: str  # for Protobuf, either source or a descriptor in Base64
    references: dict[str, str]  # their texts by name, each after those that it needs


class SchemaFetcher:
    """Fetches schemas with a client that nothing else uses. Any thread may call it."""

    def __init__(self, client: SchemaRegistryClient) -> None:
        self._client = client
        self._lock = threading.Lock()

    def fetch(self, schema_id: int, subject: str | None) -> Fetched:
        """Return the schema with this id in the subject's context. Raises LookupError, or the client's errors."""
        with self._lock:
            try:
                schema = self._preferring_descriptor(partial(self._client.get_schema, schema_id, subject))
            except SchemaRegistryError as error:
                if not subject or error.http_status_code not in _NOT_OFFERED:
                    raise
                # The producer may name its subjects after its records. Some registries then refuse the topic's.
                subject = None
                schema = self._preferring_descriptor(partial(self._client.get_schema, schema_id))
            name = schema.schema_type or "AVRO"
            references: dict[str, str] = {}
            if schema.references and name != "JSON":
                self._add_references(schema, self._context(schema_id, subject), references)
            return Fetched(name, schema.schema_str or "", references)

    def _preferring_descriptor(self, ask: Callable[..., Schema]) -> Schema:
        """Return the schema, and a Protobuf one as a descriptor where the registry offers that.

        The text comes first, since some registries refuse to be asked for the descriptor of another format.
        """
        self._client.clear_caches()  # its cache confuses formats, and sometimes subjects
        schema = ask()
        if schema.schema_type != "PROTOBUF":
            return schema
        self._client.clear_caches()
        return _if_offered(lambda: ask(fmt="serialized")) or schema

    def _context(self, schema_id: int, subject: str | None) -> str:
        """Return the prefix of the subjects in this schema's context, such as `:.team:`. The default one has none."""
        if not subject:
            return ""
        subjects = _if_offered(lambda: self._client.get_subjects_by_schema_id(schema_id, subject, deleted=True))
        return _context_of(subjects[0]) if subjects else ""

    def _add_references(self, schema: Schema, context: str, found: dict[str, str]) -> None:
        for reference in schema.references or ():
            if not reference.name or reference.name in found:
                continue
            if len(found) >= _MOST_REFERENCES:
                raise LookupError(f"has over {_MOST_REFERENCES} references")
            subject = reference.subject or ""
            if not _context_of(subject):
                subject = context + subject
            inner = self._preferring_descriptor(partial(self._version, subject, reference.version))
            found[reference.name] = ""  # this ends a cycle
            self._add_references(inner, _context_of(subject), found)
            del found[reference.name]
            found[reference.name] = inner.schema_str or ""

    def _version(self, subject: str, version: int | None, fmt: str | None = None) -> Schema:
        return self._client.get_version(subject, version or "latest", deleted=True, fmt=fmt).schema


def _context_of(subject: str) -> str:
    prefix = _CONTEXT.match(subject)
    return prefix[0] if prefix else ""


def _if_offered(ask: Callable[[], T]) -> T | None:
    try:
        return ask()
    except SchemaRegistryError as error:
        if error.http_status_code not in _NOT_OFFERED:
            raise
        return None
