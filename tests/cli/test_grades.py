"""A scale, reasons and several judges, through `label`, `evaluate` and the Python API."""

import csv
import json
from pathlib import Path

import pytest

import streamer
from streamer.evaluation.grades import grade_scores
from streamer.records.scale import Scale
from streamer.settings import load_settings
from tests.support.fakes import DIGITS, ESCI, matching, read_csv, save_csv, shop
from tests.support.stub_llm import grading


@pytest.fixture
def graded(offline, llm, monkeypatch):
    """The experts call a complement what the LLM calls a substitute. A third judge is careless."""
    llm.respond = grading
    monkeypatch.setenv("STREAMER_SCALE", json.dumps(ESCI))
    with Path("judged.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["query", "title", "label", "source"])
        for number, one in enumerate(shop(250, "judged")):
            texts = one.event.query, one.event.ad.title
            grade = "Exact" if (matching(*texts) > 0.5) == (number % 25 > 0) else "Complement"
            writer.writerows([(*texts, grade, "a"), (*texts, grade, "b"), (*texts, "Exact", "careless")])
    monkeypatch.setenv("STREAMER_LABELS__RESOLVE", "vote")
    return offline


def test_label_learns_the_experts_grades_and_gives_reasons(graded, monkeypatch):
    monkeypatch.setenv("STREAMER_LLM__REASONS", "true")
    save_csv("pairs.csv", shop(40, "row"), labelled=False)
    graded("label", "pairs.csv", "--labels", "judged.csv", "--out", "out.csv")
    rows = read_csv("out.csv")
    assert list(rows[0]) == ["query", "title", "label", "grade", "probability", "decided_by", "reason", "error"]
    assert {(row["label"], row["grade"]) for row in rows} == {("relevant", "Exact"), ("irrelevant", "Complement")}
    assert all(row["reason"] == f"It is <b>{row['title']}</b>." for row in rows)


def test_evaluate_scores_grades_and_judges_and_shows_reasons_as_text(graded, monkeypatch):
    monkeypatch.setenv("STREAMER_LLM__REASONS", "true")
    said = graded("evaluate", "judged.csv", "--out", "r", "--policies", "knn", "--test-limit", 100)
    verdict = json.loads(Path("r/report.json").read_text())["verdict"]
    assert verdict["grades"]["final"]["accuracy"] > 0.85 > verdict["grades"]["llm"]["accuracy"]
    judges = verdict["judges"]["sources"]
    assert judges["a"]["labels"] == 100
    assert judges["careless"]["with_judges"] < judges["a"]["with_judges"] < judges["a"]["with_model"]
    assert all(words in said for words in ("macro-F1", "weighted kappa", "Two judges agree", "careless 100 labels"))
    assert "It is &lt;b&gt;" in Path("r/report.html").read_text()
    monkeypatch.delenv("STREAMER_SCALE")
    assert load_settings(Path("r/deploy.toml")).scale == Scale(**ESCI)


def test_a_student_gives_grades_too(graded):
    rows = [{"query": one.event.query, "title": one.event.ad.title} for one in shop(600, "row")]
    with streamer.Engine({"skip": {"disagreement": 0.1}, "student": {"min_answers": 150}}) as engine:
        results = engine.label(rows[:400]) + engine.label(rows[400:])
    taken = {(result.label, result.grade) for result in results if result.decided_by == "student"}
    assert taken == {("relevant", "Exact"), ("irrelevant", "Substitute")}


def test_the_scores_equal_those_worked_out_by_hand():
    found = grade_scores([("3", "3"), ("3", "2"), ("0", "0"), ("1", "3")], Scale(**DIGITS))
    assert found["confusion"] == [[1, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]]
    assert found["macro_f1"] == pytest.approx((0.5 + 0 + 0 + 1) / 4)
    by_chance = sum((truth - given) ** 2 for truth in (3, 3, 0, 1) for given in (3, 2, 0, 3)) / 16
    assert found["weighted_kappa"] == pytest.approx(1 - (1 + 4) / 4 / by_chance)
