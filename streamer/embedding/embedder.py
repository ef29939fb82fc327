"""The interface of an embedder, apart from torch, which takes seconds to import."""

from collections.abc import Sequence
from typing import Protocol

from streamer.embedding.vectors import Floats
from streamer.records.pairs import Pair
from streamer.settings.sections import EmbedderSettings


class Embedder(Protocol):
    dimension: int
    fingerprint: str
    hardware: str  # its device and precision, in words

    def embed(self, pairs: Sequence[Pair]) -> Floats:
        """Fixed-point unit vectors of each query and ad, shaped (pairs, 2, dimension). Thread-safe."""

    def clear_cache(self) -> None:
        """A vector's last digits depend on the batch that its text first came in. This forgets earlier batches."""


def make_embedder(settings: EmbedderSettings) -> Embedder:
    from streamer.embedding.encoder import Encoder

    return Encoder(settings)
