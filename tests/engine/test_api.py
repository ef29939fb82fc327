import asyncio
import re
import subprocess
import sys

import pytest

import streamer
from tests.support.cluster import ROOT
from tests.support.fakes import save_csv, shop
from tests.support.stub_llm import error


def test_the_documented_example_runs_inside_a_running_loop(offline, capsys):
    save_csv("judged.csv", shop(120, "judged"))
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/files.md").read_text(), re.DOTALL)

    async def as_in_a_notebook():
        exec(example, {})

    asyncio.run(as_in_a_notebook())
    assert re.search(r"^(ir)?relevant 0\.\d+ llm$", capsys.readouterr().out, re.MULTILINE)


def test_results_are_in_order_and_later_labels_win(offline, llm):
    kettle = {"Query": "kettle", "title": "Steel kettle"}
    with streamer.Engine({"rehearsal": {"labels": 0}}, cache="answers.sqlite") as engine:
        results = engine.label([kettle, {"query": "kettle", "title": float("nan")}, kettle])
        assert [result.decided_by for result in results] == ["llm", None, "cache"]
        assert results[1].error.startswith("invalid: title")
        for label in ("relevant", "irrelevant"):
            engine.learn([kettle | {"label": label}])
            assert engine.label([kettle]) == [streamer.Result(label, label == "relevant", "expert")]
        with pytest.raises(streamer.Stop, match="row 1: label"):
            engine.learn([kettle | {"label": "relevant"}, kettle | {"label": "maybe"}])
        with pytest.raises(streamer.Stop, match=r"no column for title.*Headline"):
            engine.label([{"query": "kettle", "Headline": "Steel kettle"}])
        assert (engine.label([]), llm.asked) == ([], ["Steel kettle"])
    with pytest.raises(streamer.Stop, match="closed"):
        engine.label([kettle])


def test_importing_the_package_imports_nothing_else():
    code = "import sys, streamer; print([name for name in ('numpy', 'pydantic') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_an_engine_goes_on_after_an_outage(offline, llm):
    rows, llm.respond = (
        [{"query": "kettle", "title": "Steel kettle"}],
        lambda ad, body: error(429, "insufficient_quota"),
    )
    with streamer.Engine() as engine:
        with pytest.raises(streamer.Stop, match="Add credit"):
            engine.label(rows)
        llm.respond = lambda ad, body: None
        assert engine.label(rows)[0].decided_by == "llm"
