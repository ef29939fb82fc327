"""Nearest neighbours by inner product: an append-only FAISS index, exact or approximate."""

import ctypes
import math
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np
import structlog

from streamer.embedding.vectors import Floats
from streamer.evidence.gpu_copy import MOST_NEIGHBOURS, GpuCopy, GpuFailed

log = structlog.get_logger()

EXACT_UP_TO = 10_000
_RECALL = 0.98  # of what searching every list finds
_MOST_SCANNED = 25_000  # vectors for one search, or data with no structure would slow the worker to a crawl
_TRIAL_NEIGHBOURS = 16
_MOST_UNSORTED = 50_000

# By default FAISS reads a flat index once for each vector of a small batch.
faiss.cvar.distance_compute_blas_threshold = 1_024


def gpu_number(device: str) -> int | None:
    """The card that `embedder.device` means for an index, or None without FAISS's CUDA build and NVIDIA's driver.

    FAISS is not asked whether that card works, since even counting the cards can abort the process.
    """
    if device in ("cpu", "mps") or not hasattr(faiss, "StandardGpuResources"):
        return None
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return int(device.partition(":")[2] or 0)


class VectorIndex:
    """An index on the CPU, with perhaps a copy on a GPU that takes the searches which it can serve.

    Ids are added once and never removed, which GPU indexes need. Not thread-safe.
    """

    def __init__(self, index: Any, ids: bytes = b"", version: int = -1) -> None:
        self._index = index
        self._gpu: GpuCopy | None = None
        self.ids = array("q", ids)
        self.version = version  # its owner's note of how far it has been filled
        self.built_size = len(self)
        # For `in`. A set of a million ids would take ten times the memory.
        self._sorted = np.sort(np.array(self.ids))
        self._unsorted: set[int] = set()

    @classmethod
    def exact(cls, dimension: int) -> Self:
        return cls(faiss.index_factory(dimension, "IDMap,Flat", faiss.METRIC_INNER_PRODUCT))

    @classmethod
    def approximate(cls, sample: Floats, size: int) -> Self:
        """An empty index trained for `size` vectors like the `sample_size(size)` given."""
        index: Any = faiss.index_factory(sample.shape[1], f"IVF{_lists(size)},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.cp.min_points_per_centroid = 1
        index.train(sample)
        return cls(index)

    @staticmethod
    def sample_size(size: int) -> int:
        return min(size, 40 * _lists(size))

    def tune(self, members: Floats) -> float:
        """Search as few lists as keep the recall for these vectors of its own, and return that recall."""

        def neighbours(probes: int) -> list[set[int]]:
            self._index.nprobe = probes
            return [set(found[1:]) for found in self.search(members, _TRIAL_NEIGHBOURS + 1)]

        truth, probes = neighbours(self._index.nlist), 1
        while True:
            recall = sum(map(len, map(set.intersection, truth, neighbours(probes)))) / max(1, sum(map(len, truth)))
            probes = math.ceil(1.3 * probes)
            if recall >= _RECALL or probes * len(self) > _MOST_SCANNED * self._index.nlist:
                return recall

    @classmethod
    def load(cls, path: Path) -> Self:
        with path.open("rb") as file:
            index = faiss.read_index(faiss.PyCallbackIOReader(file.read))  # type: ignore[attr-defined]
            version = int.from_bytes(file.read(8), signed=True)
            return cls(index, file.read(), version)

    def save(self, path: Path) -> None:
        faiss.write_index(self._index, str(path))
        with path.open("ab") as file:
            file.write(self.version.to_bytes(8, signed=True))
            self.ids.tofile(file)

    def copy_to_gpu(self, number: int) -> None:
        """Call it after `tune`. If the GPU fails, now or later, the CPU serves alone."""
        with self._surviving_the_gpu():
            self._gpu = GpuCopy(self._index, number)

    @property
    def on_gpu(self) -> bool:
        return self._gpu is not None

    @contextmanager
    def _surviving_the_gpu(self) -> Iterator[None]:
        try:
            yield
        except GpuFailed as error:
            self._gpu = None
            log.warning("the GPU cannot serve the index, so the CPU does until it is rebuilt", cause=str(error))

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, id_: int) -> bool:
        place = self._sorted.searchsorted(id_)
        return id_ in self._unsorted or bool(place < len(self._sorted) and self._sorted[place] == id_)

    def add(self, ids: list[int], vectors: Floats) -> None:
        numbers = np.array(ids, dtype=np.int64)
        self._index.add_with_ids(vectors, numbers)
        if self._gpu:
            with self._surviving_the_gpu():
                self._gpu.add(numbers, vectors)
        self.ids.extend(ids)
        self._unsorted.update(ids)
        if len(self._unsorted) > _MOST_UNSORTED:
            self._sorted, self._unsorted = np.sort(np.array(self.ids)), set()

    def search(self, vectors: Floats, count: int) -> list[list[int]]:
        """Up to `count` ids for each vector, nearest first."""
        count = min(count, len(self))
        if not count:
            return [[] for _ in vectors]
        return [[found for found in row if found != -1] for row in self._nearest_ids(vectors, count).tolist()]

    def _nearest_ids(self, vectors: Floats, count: int) -> Any:
        if self._gpu and count <= MOST_NEIGHBOURS:
            with self._surviving_the_gpu():
                return self._gpu.search(vectors, count)
        return self._index.search(vectors, count)[1]


def _lists(size: int) -> int:
    return max(1, round(2 * math.sqrt(size)))
