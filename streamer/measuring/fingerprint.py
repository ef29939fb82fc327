"""Names the rows that an audit was drawn from, so that it is never taken for a sample of others.

It rests on each row's query and weight. So it stays the same if the file is sorted, saved in another format, or
labelled again with other settings.
"""

import zlib
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamer.files.arrays import distinct
from streamer.measuring.matcher import query_key
from streamer.records.pairs import digest

_VERSION = "v1"


class Fingerprint:
    def __init__(self) -> None:
        self._rows = 0
        self._sum = 0
        self._checksum_of_text = lru_cache(100_000)(_checksum)

    def add(self, queries: Any, weights: NDArray[np.float64]) -> None:
        cells, places = distinct(queries)
        checksums = [self._checksum_of_text(cell) if isinstance(cell, str) else _checksum(cell) for cell in cells]
        # A spreadsheet may change a weight's last digits, which 32 bits do not hold.
        bits = weights.astype(np.float32).view(np.uint32).astype(np.uint64)
        self._sum += int(np.array(checksums, np.uint64)[places] @ (2 * bits + 1))
        self._rows += len(weights)

    def __str__(self) -> str:
        return f"{_VERSION}-{self._rows}-rows-{digest(str(self._sum % 2**64))[:8]}"


def _checksum(query: Any) -> int:
    return zlib.crc32(query_key(query).encode(errors="replace"))
