import json

import pytest
from typer.testing import CliRunner

from streamer.cli.app import app
from streamer.errors import Stop
from streamer.evaluation.experiment import POLICIES
from tests.support.cluster import as_label
from tests.support.fakes import WordEmbedder, shop
from tests.support.stub_llm import chance_for, completion, error

TEST = shop(40, "test")


@pytest.fixture
def evaluate(llm, tmp_path, monkeypatch):
    monkeypatch.setattr("streamer.embedding.embedder.make_embedder", lambda settings: WordEmbedder())
    monkeypatch.setenv("STREAMER_LLM__BASE_URL", llm.url)
    files = []
    for name, cases in {"pool": shop(60, "pool"), "train": shop(120, "train"), "test": TEST}.items():
        # Each file numbers its rows from 0, and a locale is markup.
        extras = [{"event_id": n, "source": "ab"[n % 2], "locale": ["en", "<i>"][n % 2]} for n in range(len(cases))]
        lines = (json.dumps(as_label(case) | extra) for case, extra in zip(cases, extras, strict=True))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
        files += [f"--{name}", str(tmp_path / f"{name}.jsonl")]

    def run(*options):
        result = CliRunner().invoke(app, ["evaluate", *files, "--out", str(tmp_path), *options], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        report = tmp_path / "report.json"
        return json.loads(report.read_text()) if report.exists() else result.output

    return run


def test_every_policy_is_reported_and_a_second_run_calls_nothing(evaluate, llm, tmp_path):
    policies = ",".join([*POLICIES, "knn@a"])
    report = evaluate("--policies", policies)
    accuracy = sum((chance_for(c.event.pair.ad) >= 0.5) == (c.truth == "relevant") for c in TEST) / len(TEST)
    assert list(report["policies"]) == policies.split(",")
    assert {row["llm"]["accuracy"] for row in report["policies"].values()} == {accuracy}
    bandit = report["policies"]["bandit"]
    assert bandit["final"]["accuracy"] > accuracy + 0.1
    assert bandit["tokens"] == {"prompt": 4_000, "completion": 240}
    assert sum(group["pairs"] for group in bandit["final"]["by_query"].values()) == 40
    assert bandit["cost_curve"][0] == {"call_share": 1, "accuracy": bandit["final"]["accuracy"]}
    assert bandit["cost_curve"][-1] == {"call_share": 0, "accuracy": report["baselines"]["no-llm"]["final"]["accuracy"]}
    assert report["baselines"]["majority"]["final"]["accuracy"] == sum(c.truth == "relevant" for c in TEST) / 40
    page = (tmp_path / "report.html").read_text()
    assert (page.count("data:image/svg"), "<i>" in page, "http" in page) == (3, False, False)

    calls = len(llm.asked)
    assert evaluate("--policies", policies) == report
    assert len(llm.asked) == calls


def test_a_dry_run_calls_nothing_and_counts_what_a_run_then_spends(evaluate, llm):
    options = "--policies", "bandit", "--trials", "30", "--epochs", "2", "--per-label", "1", "--fit", "block"
    output = evaluate(*options, "--dry-run")
    assert (output.count("<Label>relevant"), llm.asked) == (1, [])
    assert output.split("total")[1].split()[0] == "100"
    assert evaluate(*options)["setup"]["settings"]["bandit"]["fit"] == "block"
    assert 70 <= len(llm.asked) <= 100  # a prompt that repeats is cached


def test_a_source_limits_the_demonstrations(evaluate, llm):
    bodies = []
    llm.respond = lambda ad, body: bodies.append(body["messages"][-1]["content"])
    evaluate("--policies", "knn@b", "--trials", "0")
    shown = [line for body in bodies for line in body.splitlines() if line.startswith("<Ad>") and "test" not in line]
    assert len(shown) == 6 * 40
    assert all(line.removesuffix("</Ad>")[-1] in "13579" for line in shown)


def test_an_unanswered_pair_counts_as_wrong_and_an_outage_stops_the_run(evaluate, llm):
    llm.respond = lambda ad, body: completion("Hmm.") if ad.endswith(("test0", "test1")) else None
    figures = evaluate("--policies", "none", "--trials", "0")["policies"]["none"]["llm"]
    assert (figures["pairs"], figures["completion_rate"]) == (40, 0.95)
    llm.respond = lambda ad, body: error(401)
    with pytest.raises(Stop, match="bad_key"):
        evaluate("--policies", "knn")


@pytest.mark.parametrize(("policies", "said"), [("best", "there is no 'best'"), ("knn@c", "Its sources: a, b")])
def test_a_wrong_policy_is_named(evaluate, policies, said):
    with pytest.raises(Stop, match=said):
        evaluate("--policies", policies)
