"""Calibration and skipped calls with a strong LLM, whose recorded answers stand in for it.

The answers were given with no demonstrations, so this says nothing about selection.
"""

import asyncio
import json
from pathlib import Path

from streamer.embedding.embedder import make_embedder
from streamer.evaluation.cases import read_cases
from streamer.evaluation.experiment import Contender, Split, run
from streamer.evaluation.report import Report
from streamer.files.table import Layout, Table
from streamer.llm.prompt import wording_for
from streamer.records.decisions import Answer
from streamer.records.events import ExpertLabel
from streamer.records.pairs import likelier
from streamer.settings import load_settings


class Recording:
    def __init__(self, answers, files, settings):
        self._wording, self._model = wording_for(settings), settings.llm.model_name
        chances = {row["event_id"]: row["probability"] for row in map(json.loads, answers.read_text().splitlines())}
        rows = (row for path in files for row in Table(path, Layout()).all(ExpertLabel))
        self._chances = {self._wording.prompt(row.pair): chances[row.event_id] for row in rows}

    async def ask(self, prompt, *, insist=False):
        chance = self._chances[prompt]
        stamps = {"model": self._model, "prompt_version": self._wording.version}
        return Answer(**stamps, label=likelier(chance), probability=chance, prompt_tokens=0, completion_tokens=0)


def recorded(pool: Path, train: Path, test: Path, answers: Path, error_rates: str = "0.1"):
    """ANSWERS holds an `event_id` and a `probability` for each training and test pair."""
    base = load_settings()
    embedder, backend = make_embedder(base.embedder), Recording(answers, [train, test], base)
    seeds, trials, held_out = (read_cases(path, Layout(), str(n)) for n, path in enumerate((pool, train, test)))
    split = Split(seeds, trials, [], held_out)
    for rate in [None, *map(float, error_rates.split(","))]:
        settings = base.changed(skip={"error_rate": rate})
        result = asyncio.run(run(Contender("none"), split, settings, embedder, backend))
        report = Report(split, settings).figures({"none": result})
        row = report["policies"]["none"]
        figures = {"skip.error_rate": rate, "skipped": row["skipped_share"], "final": row["final"]["accuracy"]}
        figures["calibration_error"] = row["final"]["calibration_error"]
        if not rate:
            figures["llm"] = row["llm"]["accuracy"]
            figures["no_llm"] = report["baselines"]["no-llm"]["final"]["accuracy"]
            figures["surest_half_skipped"] = row["cost_curve"][5]["accuracy"]
        yield figures
