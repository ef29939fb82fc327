"""Simulated traffic through the product's own supervisor, training and router. Only the models are made up.

A pair's true log-odds are its query's effect plus its own. The network has learned the pairs that it was trained on by
heart, knows the effects of their queries, and sees the rest through noise. So any leak of training rows into the
certificate would show as a broken promise.
"""

import json
from collections import Counter, deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from scipy.special import expit

from streamer.embedding.vectors import snap
from streamer.evidence.calibration import Calibrator
from streamer.keys import Keys
from streamer.llm.prompt import wording_for
from streamer.records.decisions import Answer
from streamer.records.pairs import Pair, likelier
from streamer.settings import Settings
from streamer.student.router import Router, Serving
from streamer.student.supervisor import Supervisor
from streamer.student.training import Training

BATCH = 64
EVIDENCE = {"cosine": 0.0, "overlap": 0.0}
NO_LABELS = SimpleNamespace(
    pool=SimpleNamespace(sizes=Counter(), sample=lambda *_: []), model=SimpleNamespace(calibrator=Calibrator())
)


@dataclass(frozen=True)
class Scenario:
    events: int = 10_000
    useless: bool = False
    random_share: float = 0.0  # of the LLM's answers
    changing_mix: bool = False  # from nearly all repeated queries to nearly all new ones
    shift_at: int | None = None  # from here on, the network is sure and no better than chance
    harder_at: int | None = None  # from here on, far more pairs are borderline


SCENARIOS = {
    "steady": Scenario(),
    "useless": Scenario(useless=True),
    "random_tenth": Scenario(random_share=0.1),
    "changing_mix": Scenario(changing_mix=True),
    "harder": Scenario(harder_at=5_000),
}


class World:
    """It serves as the embedder and as the architecture."""

    def __init__(self, scenario, seed):
        rng, size = np.random.default_rng(seed), scenario.events
        numbers = np.arange(size)
        new_share = np.where(numbers < size / 2, 0.05, 0.95) if scenario.changing_mix else 0.3
        queries = np.where(rng.random(size) < new_share, 200 + numbers // 5, rng.integers(200, size=size))
        own = rng.normal(0, 4, size) * np.where(numbers >= (scenario.harder_at or size), 0.4, 1)
        self._effects = rng.normal(0, 1.5, 200 + size)[queries]
        self.chances = expit(
            np.where(rng.random(size) < scenario.random_share, rng.normal(0, 4, size), own + self._effects)
        )
        is_blind = scenario.useless | (numbers >= (scenario.shift_at or size))
        self._seen = np.where(is_blind, rng.normal(0, 4, size), own + rng.normal(0, 1.2, size))
        self.pairs = [Pair(f"query {query}", str(number)) for number, query in enumerate(queries)]
        vectors = np.stack([rng.normal(size=(200 + size, 16))[queries], rng.normal(size=(size, 16))], axis=1)
        self._vectors = snap(vectors / np.linalg.norm(vectors, axis=2, keepdims=True))

    def embed(self, pairs):
        return self._vectors[[int(pair.ad) for pair in pairs]]

    def train(self, examples, on_step):
        return json.dumps([(pair.query, pair.ad, target) for pair, target, *_ in examples]).encode()

    def load(self, weights):
        examples = json.loads(weights)
        queries, by_heart = {query for query, _, _ in examples}, {ad: 20 * target - 10 for _, ad, target in examples}

        def logit(pair):
            return by_heart.get(pair.ad) or self._seen[int(pair.ad)] + self._effects[int(pair.ad)] * (
                pair.query in queries
            )

        return SimpleNamespace(logits=lambda pairs: np.array([[logit(pair)] for pair in pairs]))


def stream(scenario, seed, promise=0.05, lag=BATCH, **student):
    """Yields each decision with whether it differs from the reference, and the supervisor, which is `lag` behind."""
    settings, world = Settings(skip={"disagreement": promise}, student=student), World(scenario, seed)
    supervisor, training = Supervisor(settings, Keys(settings)), Training(settings, NO_LABELS, world, world)
    router, unobserved, asked_under = Router(0.5), deque(), Keys(settings).reference
    stamps = {"model": settings.llm.model_name, "prompt_version": wording_for(settings).version}
    for first in range(0, scenario.events, BATCH):
        while len(unobserved) > lag:
            supervisor.observe(unobserved.popleft())
        if task := supervisor.task():
            supervisor.finish(training.perform(task), 0)
        pairs = world.pairs[first : first + BATCH]
        opinions = Serving(supervisor.certificate(0), supervisor.student).opinions(pairs, world.embed(pairs))
        for pair, opinion in zip(pairs, opinions, strict=True):
            stamp, probability = router.route(key := f"{seed}:{pair.ad}", opinion, EVIDENCE)
            reference = likelier(chance := float(world.chances[int(pair.ad)]))
            decision = SimpleNamespace(decision_id=key, pair=pair, evidence=EVIDENCE, student=stamp)
            decision.known_reference = asked_under
            if probability is None:
                answer = Answer(**stamps, label=reference, probability=chance, prompt_tokens=1, completion_tokens=1)
                vars(decision).update(decided_by="llm", label=reference, llm=answer)
            else:
                vars(decision).update(decided_by="student", label=likelier(probability), llm=None)
            unobserved.append(decision)
            yield decision, decision.label != reference, supervisor


def outcome(scenario, seed, promise=0.05):
    """Over the stream's second half, where students serve throughout and any change has come."""
    decisions, differing, supervisors = zip(*stream(scenario, seed, promise), strict=True)
    certificate, half = supervisors[0].certificate(0), scenario.events // 2
    return {
        "disagreement": np.mean(differing[half:]),
        "whole_stream": np.mean(differing),
        "calls": np.mean([decision.decided_by == "llm" for decision in decisions[half:]]),
        "alarms": certificate.alarms,
        "reported": certificate.tally.savings(),
    }


def after_a_shift(seed, lag=BATCH, at=6_000):
    """The events from the shift until the student stops answering for an alarm, and how many of them differ."""
    passed = differing = 0
    period = None
    for number, (decision, differs, _) in enumerate(stream(Scenario(at + 3_000, shift_at=at), seed, lag=lag)):
        period = decision.student.period if number < at else period
        if decision.student.period != period:
            break
        passed, differing = passed + (number >= at), differing + (differs and number >= at)
    return passed, differing
