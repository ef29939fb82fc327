"""Nearest neighbours by inner product: an append-only FAISS index, exact or approximate."""

import math
from array import array
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np

from streamer.vectors import Floats

EXACT_UP_TO = 20_000
_PROBES = 24
_GPU_MAX_NEIGHBOURS = 2048


def gpu_available() -> bool:
    return faiss.get_num_gpus() > 0


class VectorIndex:
    """Ids only grow and are never removed, which GPU indexes need. Not thread-safe."""

    def __init__(self, index: Any, ids: bytes = b"") -> None:
        self._index = index
        self._gpu: Any = None
        self.ids = array("q", ids)
        self.built_size = len(self)

    @classmethod
    def exact(cls, dimension: int) -> Self:
        return cls(faiss.index_factory(dimension, "IDMap,Flat", faiss.METRIC_INNER_PRODUCT))

    @classmethod
    def approximate(cls, sample: Floats, size: int) -> Self:
        """An empty index trained for `size` vectors like the `sample_size(size)` given."""
        index: Any = faiss.index_factory(sample.shape[1], f"IVF{_lists(size)},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.cp.min_points_per_centroid = 1
        index.nprobe = _PROBES
        index.train(sample)
        return cls(index)

    @staticmethod
    def sample_size(size: int) -> int:
        return min(size, 40 * _lists(size))

    @classmethod
    def load(cls, path: Path) -> Self:
        with path.open("rb") as file:
            index = faiss.read_index(faiss.PyCallbackIOReader(file.read))  # type: ignore[attr-defined]
            return cls(index, file.read())

    def save(self, path: Path) -> None:
        faiss.write_index(self._index, str(path))
        with path.open("ab") as file:
            self.ids.tofile(file)

    def move_to_gpu(self) -> None:
        gpu_faiss: Any = faiss
        self._gpu = gpu_faiss.StandardGpuResources()
        self._gpu.setTempMemory(64 << 20)  # the default takes a share of the card that torch needs
        self._index = gpu_faiss.index_cpu_to_gpu(self._gpu, 0, self._index)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def last_id(self) -> int:
        return self.ids[-1] if self.ids else -1

    def add(self, ids: list[int], vectors: Floats) -> None:
        self._index.add_with_ids(vectors, np.array(ids, dtype=np.int64))
        self.ids.extend(ids)

    def search(self, vectors: Floats, count: int) -> list[list[int]]:
        """Up to `count` ids for each vector, nearest first."""
        count = min(count, len(self), _GPU_MAX_NEIGHBOURS if self._gpu else count)
        if not count:
            return [[] for _ in vectors]
        _, ids = self._index.search(vectors, count)
        return [[found for found in row if found >= 0] for row in ids.tolist()]


def _lists(size: int) -> int:
    return max(1, round(2 * math.sqrt(size)))
