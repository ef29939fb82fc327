"""Four grades, with the recorded answers of a strong LLM standing in for it."""

import asyncio
import json
import random
from itertools import chain
from pathlib import Path

from benchmarks.recorded import Recording, mean_of
from streamer.embedding.embedder import make_embedder
from streamer.engine.local import LocalEngine, event_for
from streamer.evaluation.grades import grade_scores
from streamer.llm.caller import Caller
from streamer.records.events import ExpertLabel
from streamer.settings import load_settings

SCALE = {"relevant": ["Exact"], "irrelevant": ["Substitute", "Complement", "Irrelevant"]}
FIGURES = ("accuracy", "macro_f1", "weighted_kappa")


def read(folder, name):
    """The experts' grade is in the metadata, by its name or its initial."""
    grades = {grade[0]: grade for side in SCALE.values() for grade in side}
    rows = map(json.loads, (folder / f"en.{name}.jsonl").read_text().splitlines())
    return [ExpertLabel(**row, grade=grades[row["metadata"]["source_label"][0]]) for row in rows]


def grades(folder: Path, judged: str = "500,3099", draws: int = 6):
    """FOLDER is as for `recorded`."""
    base, known = load_settings().changed(scale=SCALE), read(folder, "pool") + read(folder, "train")
    tests = {name: read(folder, name) for name in ("test", "fresh")}
    backend = Recording(folder / "en.strong-model.graded.jsonl", chain(known, *tests.values()), base)
    embedder = make_embedder(base.embedder)

    async def scores(labels):
        settings, found = base.changed(rehearsal={"labels": len(labels)}, skip={"expert_pairs": False}), {}
        engine = LocalEngine(settings, embedder, Caller(backend, settings))
        await engine.learn(labels)
        for name, test in tests.items():
            decided = list(zip(test, await engine.decide([event_for(one.pair) for one in test]), strict=True))
            llm = grade_scores([(one.grade, decision.llm.grade) for one, decision in decided], base.scale)
            final = grade_scores([(one.grade, decision.grade) for one, decision in decided], base.scale)
            found[name] = {f"llm_{k}": llm[k] for k in FIGURES} | {k: final[k] for k in FIGURES}
        return found

    for size in map(int, judged.split(",")):
        samples = [random.Random(draw).sample(known, size) for draw in range(draws if size < len(known) else 1)]
        runs = [asyncio.run(scores(sample)) for sample in samples]
        yield from ({"judged": size, "on": name, **mean_of([run[name] for run in runs])} for name in tests)
