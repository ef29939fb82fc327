"""Writes an evaluation's folder."""

import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson

from streamer.evaluation.candidate import Candidate
from streamer.evaluation.cases import Case
from streamer.evaluation.page import render
from streamer.files.columns import Columns
from streamer.files.escapes import exact
from streamer.files.writing import write_table

FILES = ("report.html", "report.json", "pairs.csv", "deploy.toml")


def keep_earlier(out: Path) -> Path | None:
    """Copy an earlier report to a folder of its own, and return that. The new files then keep its permissions."""
    earlier = [out / name for name in FILES if (out / name).exists()]
    if not earlier:
        return None
    written = time.strftime("%Y-%m-%d-%H%M%S", time.gmtime(earlier[0].stat().st_mtime))
    folder = Path(tempfile.mkdtemp(prefix=f"earlier-{written}-", dir=out))
    for path in earlier:
        shutil.copy2(path, folder)
    return folder


def write_report(out: Path, report: Mapping[str, Any]) -> None:
    (out / "report.json").write_bytes(orjson.dumps(report, option=orjson.OPT_INDENT_2))
    (out / "report.html").write_text(render(report), encoding="utf-8")


def write_pairs(out: Path, test: Sequence[Case], candidates: Sequence[Candidate]) -> None:
    rows: list[dict[str, Any]] = []
    for number, case in enumerate(test):
        rows.append(
            {"event_id": case.given_id, "query": case.event.query, "ad": case.event.ad.text, "expert": case.truth}
        )
        for candidate in candidates:
            name = candidate.name
            said = candidate.run.test[number]
            rows[-1] |= {
                f"{name}_llm": said and said.llm and said.llm.label,
                f"{name}_label": said and said.label,
                f"{name}_probability": said and round(said.probability, 4),
            }
            if said and said.grade:
                rows[-1] |= {"expert_grade": case.grade, f"{name}_grade": said.grade}
    write_table(out / "pairs.csv", Columns({name: set() for row in rows for name in row}), map(exact, rows))
