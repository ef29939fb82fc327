import json

import pytest

from streamer.errors import Stop
from streamer.evaluation.experiment import POLICIES
from streamer.records.pairs import LABELS
from tests.support.cluster import as_label
from tests.support.fakes import save_csv, shop
from tests.support.stub_llm import chance_for, completion, error

TEST = shop(40, "test")


@pytest.fixture
def evaluate(offline, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMER_CALIBRATION__MIN_LABELS", "20")
    files = []
    for name, cases in {"pool": shop(30, "pool"), "train": shop(50, "train"), "test": TEST}.items():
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
    options = "--policies", policies, "--trials", "30"
    report = evaluate(*options)
    accuracy = sum((chance_for(c.event.pair.ad) >= 0.5) == (c.truth == "relevant") for c in TEST) / len(TEST)
    assert list(report["policies"]) == policies.split(",")
    assert {row["llm"]["accuracy"] for row in report["policies"].values()} == {accuracy}
    bandit = report["policies"]["bandit"]
    assert bandit["final"]["accuracy"] > accuracy
    assert bandit["tokens"] == {"prompt": 4_000, "completion": 240}
    assert sum(group["pairs"] for group in bandit["final"]["by_query"].values()) == 40
    assert bandit["cost_curve"][0] == {"call_share": 1, "accuracy": bandit["final"]["accuracy"]}
    assert bandit["cost_curve"][-1] == {"call_share": 0, "accuracy": report["baselines"]["no-llm"]["final"]["accuracy"]}
    assert report["baselines"]["majority"]["final"]["accuracy"] == sum(c.truth == "relevant" for c in TEST) / 40
    page = (tmp_path / "report.html").read_text()
    assert (page.count("<figure>"), "<i>" in page, "http" in page) == (3, False, False)

    calls = len(llm.asked)
    assert evaluate(*options) == report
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


def test_a_policy_that_a_worker_cannot_run_is_not_passed_off_as_deployed(evaluate, tmp_path):
    verdict = evaluate("--policies", "knn@a", "--trials", "0", "--test-limit", "5")["verdict"]
    assert (verdict["policy"], verdict["deployed_policy"]) == ("knn@a", "knn")
    assert "deploy.toml has knn, which was not scored" in (tmp_path / "report.html").read_text()


def test_a_rival_that_leaves_pairs_unanswered_is_no_cheaper_and_says_so(evaluate, llm, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMER_BUDGET__PROMPT_PRICE", "2")
    (tmp_path / "none").write_text('[llm]\nmodel = "shy"\nanswer_attempts = 1')  # The file has a policy's name.
    shy = {case.event.pair.ad for case in TEST[::4]}
    llm.respond = lambda ad, body: completion("Hmm.") if body["model"] == "shy" and ad in shy else None
    report = evaluate("--policies", "none", "--trials", "0", "--compare", "none")
    rival = report["comparison"]
    assert (rival["unanswered"], rival["recommended"], list(report["policies"])) == (10, False, ["none", "./none"])
    assert rival["million_pairs"] == {"calls": 1_000_000, "prompt_tokens": 100_000_000, "price": 200}
    assert [flip["after"] for flip in rival["flips"]] == [None] * 10
    page = (tmp_path / "report.html").read_text()
    assert "10 pairs got no answer" in page
    assert "policy none (no demonstrations)" in page
    assert "shy" not in (tmp_path / "deploy.toml").read_text()


def test_a_small_balanced_file_is_not_certain_and_its_commoner_label_scores_half(offline, tmp_path):
    cases = shop(80, "judged")
    balanced = [one for label in LABELS for one in [case for case in cases if case.truth == label][:12]]
    said = offline("evaluate", save_csv("judged.csv", balanced), "--out", ".", "--policies", "none,knn")
    gain = json.loads((tmp_path / "report.json").read_text())["verdict"]["gains"]["demonstrations"]
    assert (gain["difference"], gain["finding"]) == (0, "unclear")
    assert gain["low"] < -0.1 < 0.1 < gain["high"]
    assert "commoner label scores 50.0%" in said


def test_all_policies_share_one_budget(evaluate, llm, monkeypatch):
    monkeypatch.setenv("STREAMER_BUDGET__PROMPT_PRICE", "10000")  # 1 a call
    monkeypatch.setenv("STREAMER_BUDGET__SPEND_PER_DAY", "60")
    with pytest.raises(Stop, match="spend_per_day"):
        evaluate("--policies", "none,knn", "--trials", "0")
    assert len(llm.asked) == 60


def test_a_report_never_takes_the_place_of_its_input(offline):
    with pytest.raises(Stop, match="another --out"):
        offline("evaluate", save_csv("pairs.csv", shop(30, "judged")), "--out", ".")
