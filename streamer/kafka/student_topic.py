"""The records of `student-models`: a student's chunks, then its manifest, and the latest certificate. No I/O.

Invariants:
- A student counts only once a manifest has come whose checksum its chunks meet. Whatever else is there is ignored.
- Chunks are keyed by their student, so one that is half written harms no other.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

import structlog

from streamer.records.events import Record
from streamer.student.certificate import Certificate
from streamer.student.model import version_of_student

log = structlog.get_logger()

CERTIFICATE = b"certificate"
_MANIFEST = b"manifest"
_CHUNK_BYTES = 900_000


class Manifest(Record):
    schema_version: Literal[1] = 1
    version: str  # the checksum
    chunks: int

    def chunk_keys(self) -> Iterator[bytes]:
        return (f"chunk/{self.version}/{number}".encode() for number in range(self.chunks))


def student_records(packed: bytes, present: Iterable[bytes]) -> Iterator[tuple[bytes, bytes | None]]:
    """Keys and values that publish a student, and then remove every other one's chunks from those `present`."""
    starts = range(0, len(packed), _CHUNK_BYTES)
    manifest = Manifest(version=version_of_student(packed), chunks=len(starts))
    yield from zip(manifest.chunk_keys(), (packed[start : start + _CHUNK_BYTES] for start in starts), strict=True)
    yield _MANIFEST, manifest.to_json()
    yield from ((key, None) for key in sorted(set(present) - set(manifest.chunk_keys())))


class StudentTopic:
    """What the records so far come to."""

    def __init__(self) -> None:
        self.certificate: Certificate | None = None
        self.packed: bytes | None = None  # the latest student that was whole
        self.intact: str | None = None  # its version, if a new reader would find it whole too
        self.chunk_keys: set[bytes] = set()
        self._chunks: dict[bytes, bytes] = {}  # since the last manifest

    def apply(self, key: bytes, value: bytes | None) -> bool:
        """False for a record that is refused."""
        try:
            if key == CERTIFICATE:
                self.certificate = None
                self.certificate = Certificate.model_validate_json(value) if value else None
            elif key == _MANIFEST:
                self._assemble(value)
            else:
                self._add_chunk(key, value)
        except (ValueError, KeyError):
            log.error("refusing a corrupt student or certificate, or one of a later release")
            return False
        return True

    def _add_chunk(self, key: bytes, value: bytes | None) -> None:
        if self.intact and self.intact.encode() in key:
            self.intact = None
        if value is None:
            self._chunks.pop(key, None)
            self.chunk_keys.discard(key)
        else:
            self._chunks[key] = value
            self.chunk_keys.add(key)

    def _assemble(self, value: bytes | None) -> None:
        chunks, self._chunks, self.intact = self._chunks, {}, None
        if value:
            manifest = Manifest.model_validate_json(value)
            packed = b"".join(chunks[key] for key in manifest.chunk_keys())
            if version_of_student(packed) != manifest.version:
                raise ValueError("the chunks fail their checksum")
            self.packed, self.intact = packed, manifest.version
