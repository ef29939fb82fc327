"""The interface of the student's neural network, apart from torch, which takes seconds to import."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from streamer.embedding.vectors import Floats
from streamer.records.pairs import Pair
from streamer.settings import Settings

OnStep = Callable[[int, int], None]  # steps done, and in all. It may raise, to end the training


class Example(NamedTuple):
    pair: Pair
    target: float  # the probability of `relevant`
    weight: float = 1.0
    grades: tuple[float, ...] = ()  # the probability of each, where there is a scale and they are known


class Network(Protocol):
    def logits(self, pairs: Sequence[Pair]) -> Floats:
        """For each pair, the log-odds of `relevant`, and then a score for each grade. Thread-safe."""


class Architecture(Protocol):
    """Weights are a zip archive of data files, and never hold code."""

    def fetch(self) -> None:
        """Gets the pretrained model, so that a wrong name is found before any call is paid for."""

    def train(self, examples: Sequence[Example], on_step: OnStep) -> bytes: ...

    def load(self, weights: bytes) -> Network: ...


def make_architecture(settings: Settings) -> Architecture:
    from streamer.student.cross_encoder import CrossEncoders

    return CrossEncoders(settings)
