"""Writes an evaluation's folder."""

import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import orjson
import tomli_w

from streamer.evaluation.cases import Case
from streamer.evaluation.experiment import Run
from streamer.evaluation.page import render
from streamer.files.columns import Columns
from streamer.files.escapes import exact
from streamer.files.writing import write_table
from streamer.settings import Settings
from streamer.settings.sections import PolicyName

FILES = ("report.html", "report.json", "pairs.csv", "deploy.toml")
_NOT_DEPLOYED = {"kafka", "input", "registry", "control", "review", "worker", "state", "metrics", "log"}


def keep_earlier(out: Path) -> Path | None:
    """Copy an earlier report to a folder of its own, and return that. The new files then keep its permissions."""
    if not (earlier := [out / name for name in FILES if (out / name).exists()]):
        return None
    written = time.strftime("%Y-%m-%d-%H%M%S", time.gmtime(earlier[0].stat().st_mtime))
    folder = Path(tempfile.mkdtemp(prefix=f"earlier-{written}-", dir=out))
    for path in earlier:
        shutil.copy2(path, folder)
    return folder


def write_report(out: Path, report: Mapping[str, Any]) -> None:
    (out / "report.json").write_bytes(orjson.dumps(report, option=orjson.OPT_INDENT_2))
    (out / "report.html").write_text(render(report), encoding="utf-8")


def write_pairs(out: Path, test: Sequence[Case], runs: Mapping[str, Run]) -> None:
    rows: list[dict[str, Any]] = []
    for number, case in enumerate(test):
        rows.append(
            {"event_id": case.given_id, "query": case.event.query, "ad": case.event.ad.text, "expert": case.truth}
        )
        for name, run in runs.items():
            said = run.test[number]
            rows[-1] |= {
                f"{name}_llm": said and said.llm and said.llm.label,
                f"{name}_label": said and said.label,
                f"{name}_probability": said and round(said.probability, 4),
            }
            if said and said.grade:
                rows[-1] |= {"expert_grade": case.grade, f"{name}_grade": said.grade}
    write_table(out / "pairs.csv", Columns({name: set() for row in rows for name in row}), map(exact, rows))


def write_settings(out: Path, settings: Settings, verdict: Mapping[str, Any]) -> None:
    """Reports get passed around, so whatever may hold a secret is left out."""
    secret = {"llm": {"base_url", "extra_body"}}
    tables = settings.model_dump(
        mode="json",
        include=Settings.model_fields.keys() - _NOT_DEPLOYED,
        exclude=secret,
        exclude_defaults=True,
        exclude_none=True,
    )
    tables = defaultdict(dict, {name: table for name, table in tables.items() if table})
    tables["llm"]["model"] = settings.llm.model_name
    if verdict["policy"] in get_args(PolicyName):
        tables["selection"]["policy"] = verdict["policy"]
    tables["calibration"] |= {"enabled": verdict["calibrate"], "threshold": settings.calibration.threshold}
    withheld = " and ".join(f"llm.{name}" for name in sorted(secret["llm"]) if getattr(settings.llm, name))
    heading = "# For `streamer label` and `streamer run`, as --config.\n" + f"# Add your {withheld}.\n" * bool(withheld)
    (out / "deploy.toml").write_text(f"{heading}\n{tomli_w.dumps(tables)}", encoding="utf-8")
