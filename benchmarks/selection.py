"""Where the bandit's lead comes from, with the LLM in the settings."""

import asyncio
from contextlib import aclosing, nullcontext
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from benchmarks.recorded import read
from streamer.embedding.embedder import make_embedder
from streamer.engine.account import Account
from streamer.evaluation.cases import Split, as_cases
from streamer.evaluation.experiment import Contender, run
from streamer.evaluation.guesses import answers_of
from streamer.evaluation.intervals import paired_difference
from streamer.selection.features import Features
from streamer.settings import load_settings


def selection(folder: Path, cache: Path, rehearsals: int = 200, pairs: int = 400):
    """The LLM's own accuracy on en.test, with en.pool and en.train as seeds. `unsigned` lacks the signed features."""
    base, (pool, train, test) = load_settings(), read(folder, "pool", "train", "test")
    split = Split(as_cases(pool + train, "pool", base), [], [], as_cases(test[:pairs], "test", base), rehearsed=True)
    embedder, with_sign, guesses = make_embedder(base.embedder), Features.with_sign, {}

    async def play(policy):
        # The rivals learn nothing from answers, and one rehearsal is enough to have the evidence gathered.
        contender = Contender.named(policy, base.changed(rehearsal={"labels": rehearsals if policy == "bandit" else 1}))
        async with aclosing(Account(base, cache)) as account:
            decisions = (await run(contender, split, embedder, account.caller(contender.settings))).test
        return answers_of(zip(split.test, decisions, strict=True))["llm"]

    for name in ("knn", "knn-ordered", "bandit", "bandit unsigned"):
        unsigned = patch.object(Features, "with_sign", staticmethod(lambda rows, sign: with_sign(rows, 0)))
        with unsigned if "unsigned" in name else nullcontext():
            guesses[name] = asyncio.run(play(name.split()[0]))
        gaps = {f"less {other}": paired_difference(guesses[name], guesses[other]) for other in list(guesses)[:-1]}
        yield {"policy": name, "accuracy": fmean(guess.right for guess in guesses[name]), **gaps}
