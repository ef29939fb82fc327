import json
import re
from pathlib import Path

import numpy as np
import pytest

from streamer.errors import Stop
from streamer.evaluation.experiment import POLICIES
from streamer.settings import load_settings
from tests.support.cluster import as_label
from tests.support.fakes import read_csv, save_csv, shop
from tests.support.stub_llm import chance_for, completion, error

TEST = shop(40, "test")


@pytest.fixture
def evaluate(offline, tmp_path):
    files = []
    for name, cases in {"pool": shop(60, "pool"), "train": shop(120, "train"), "test": TEST}.items():
        # Each file numbers its rows from 0, and a locale is markup.
        extras = [{"event_id": n, "source": "ab"[n % 2], "locale": ["en", "<i>"][n % 2]} for n in range(len(cases))]
        lines = (json.dumps(as_label(case) | extra) for case, extra in zip(cases, extras, strict=True))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
        files += [f"--{name}", str(tmp_path / f"{name}.jsonl")]

    def run(*options):
        output = offline("evaluate", *files, "--out", tmp_path, *options)
        report = tmp_path / "report.json"
        return json.loads(report.read_text()) if report.exists() else output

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
    assert evaluate("--policies", "none", "--trials", "0")["policies"]["none"]["llm"] == figures
    with pytest.raises(Stop, match="bad_key"):
        evaluate("--policies", "knn")


@pytest.mark.parametrize(("policies", "said"), [("best", "'best' is unknown"), ("knn@c", "Its sources: a, b")])
def test_a_wrong_policy_is_named(evaluate, policies, said):
    with pytest.raises(Stop, match=said):
        evaluate("--policies", policies)


def test_one_file_gives_a_verdict_every_pair_and_settings_and_is_not_paid_for_twice(offline, llm, monkeypatch):
    judged = shop(200, "judged")
    save_csv("judged.csv", judged)
    monkeypatch.setenv("STREAMER_BUDGET__PROMPT_PRICE", "2")
    monkeypatch.setenv("STREAMER_LLM__MODEL", "first")
    Path("other.toml").write_text('[llm]\nmodel = "oracle"\n[budget]\nprompt_price = 5')
    truths = {one.event.ad.title: one.truth for one in judged}
    llm.respond = lambda ad, body: completion(truths[ad]) if body["model"] == "oracle" else None
    command = "evaluate", "judged.csv", "--out", "report", "--policies", "none,knn", "--compare", "other.toml"
    assert re.search(r"total 2,200 [\d,]+ \d\.\d\d", offline(*command, "--dry-run"))

    said = offline(*command)
    report, pairs = json.loads(Path("report/report.json").read_text()), read_csv("report/pairs.csv")
    verdict, policy = report["verdict"], report["verdict"]["policy"]
    assert f"Accuracy {verdict['accuracy']['estimate']:.1%} agree" in said
    assert all(text in said for text in ("Calibration Better:", "With other.toml", "About 200.00", "in 5 folds"))
    assert sorted(row["ad"] for row in pairs) == sorted(truths)
    assert verdict["accuracy"]["estimate"] == np.mean([row[f"{policy}_label"] == row["expert"] for row in pairs])
    flagged = [row["expert"] == "irrelevant" for row in pairs if row[f"{policy}_label"] == "irrelevant"]
    assert verdict["irrelevant"]["precision"] == np.mean(flagged)
    assert list(report["policies"]["knn"]["final"]["by_query"]) == ["unseen"]
    assert (report["comparison"]["accuracy"]["estimate"], report["comparison"]["final"]["finding"]) == (1, "gain")
    assert verdict["disagreements"][0]["ad"] in Path("report/report.html").read_text()
    deployed = Path("report/deploy.toml")
    assert (load_settings(deployed).selection.policy, llm.url in deployed.read_text()) == (policy, False)

    monkeypatch.setenv("STREAMER_BUDGET__SPEND_PER_DAY", "0.000001")
    assert "This run made 0 calls" in (again := offline(*command))
    (earlier,) = Path("report").glob("earlier-*/report.json")
    assert (json.loads(earlier.read_text()), str(earlier.parent) in again) == (report, True)


def test_all_policies_share_one_budget(evaluate, llm, monkeypatch):
    monkeypatch.setenv("STREAMER_BUDGET__PROMPT_PRICE", "10000")  # 1 a call
    monkeypatch.setenv("STREAMER_BUDGET__SPEND_PER_DAY", "60")
    with pytest.raises(Stop, match="spend_per_day"):
        evaluate("--policies", "none,knn", "--trials", "0")
    assert len(llm.asked) == 60


def test_a_report_never_takes_the_place_of_its_input(offline):
    with pytest.raises(Stop, match="another --out"):
        offline("evaluate", save_csv("pairs.csv", shop(30, "judged")), "--out", ".")
