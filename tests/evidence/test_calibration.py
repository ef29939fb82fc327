import random
from datetime import UTC, datetime

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from streamer.engine.answerers.answerer import Selection
from streamer.engine.answerers.llm import LlmAnswer
from streamer.engine.conclusion import conclude
from streamer.engine.review import Reviewer
from streamer.evidence.calibration import Calibrator, Outcome, SkipRule, answer_inputs
from streamer.evidence.logistic import fit_ridge
from streamer.records.decisions import Answer
from streamer.records.pairs import LABELS, likelier
from streamer.settings import Settings
from tests.support.fakes import SimulatedLlm, ToyEngine, copy_of, shop


def test_the_fit_and_its_left_out_losses_match_scikit_learns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 3))
    y = rng.random(80) < 1 / (1 + np.exp(-x @ [1, -0.5, 0]))
    reference = LogisticRegression(C=1 / 3, fit_intercept=False, tol=1e-9)
    weights, losses = fit_ridge(x, y.astype(float), np.full(3, 3.0))
    assert weights == pytest.approx(reference.fit(x, y).coef_[0], abs=1e-5)
    left_out = cross_val_predict(reference, x, y, cv=LeaveOneOut(), method="predict_proba")
    assert losses == pytest.approx(-np.log(left_out[range(80), y.astype(int)]), abs=0.01)


@pytest.mark.parametrize("with_probabilities", [True, False])
def test_useless_evidence_and_few_labels_leave_a_good_llms_labels_alone(with_probabilities):
    rng, changed = np.random.default_rng(0), []
    for _ in range(20):
        odds, noise = rng.normal(0.5, 2.5, 400), rng.normal(size=(400, 7))
        truths, fields = rng.random(400) < 1 / (1 + np.exp(-odds)), {"model": "m", "prompt_version": "p"}
        fields |= {"prompt_tokens": 1, "completion_tokens": 1}
        chances = 1 / (1 + np.exp(-odds))
        answers = [Answer(label=likelier(p), probability=p if with_probabilities else None, **fields) for p in chances]
        evidence = [dict(zip("abcdefg", row, strict=True)) for row in noise]
        outcomes = [Outcome(t, e, "", answer_inputs(a)) for t, e, a in zip(truths, evidence, answers, strict=True)]
        calibrator = Calibrator.fit([], outcomes[:100], [], Settings())
        changed += [likelier(calibrator.final(a, e)) != a.label for a, e in zip(answers, evidence, strict=True)][100:]
    assert np.mean(changed) < 0.02


def test_the_threshold_moves_the_line_before_and_after_calibration():
    engine, test = ToyEngine(shop(50, "pool"), calibration={"threshold": 0.7}), shop(100, "test")
    for _ in range(2):
        decisions = play(engine, test, learn=False)
        assert [d.label == "relevant" for d in decisions] == [d.probability >= 0.7 for d in decisions]
        play(engine, shop(200, "trial"))
        assert {d.label for d in decisions} == set(LABELS)


def biased(query, ad, shown):
    """Ranks well, and says `relevant` to everything."""
    return 0.95 if query.split()[0] in ad.split() else 0.6


def play(engine, cases, learn=True, judge=biased):
    decisions = engine.decide(cases, SimulatedLlm(judge, engine.settings))
    if learn:
        engine.teach(cases, decisions)
    return decisions


def accuracy(cases, answers):
    return np.mean([answer.label == one.truth for one, answer in zip(cases, answers, strict=True)])


def is_the_llms_own(decisions):
    return all((d.label, d.probability) == (d.llm.label, d.llm.probability) for d in decisions)


def test_the_llms_answer_stands_until_there_are_enough_labels_and_then_its_bias_goes():
    engine, test = ToyEngine(shop(50, "pool")), shop(300, "test")
    play(engine, shop(99, "early"))
    assert is_the_llms_own(play(engine, test, learn=False))
    play(engine, shop(200, "later"))
    decisions = play(engine, test, learn=False)
    assert accuracy(test, decisions) > accuracy(test, [d.llm for d in decisions]) + 0.15


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({}, True),
        ({"llm": {"model": "other"}}, False),
        ({"prompt": {"instruction": "Other."}}, False),
        ({"calibration": {"enabled": False}}, False),
    ],
)
def test_another_replica_agrees_unless_its_llm_or_prompt_differs(change, kept):
    engine = ToyEngine(shop(50, "pool"))
    (decision, *_) = play(engine, shop(150, "trial"))
    other = copy_of(engine, Settings(**change))
    ours, theirs = (one.model.calibrator.final(decision.llm, decision.evidence) for one in (engine.replica, other))
    assert ours is not None
    assert theirs == (ours if kept else None)


def test_evidence_never_includes_the_pairs_own_label():
    pool, cases = shop(50, "pool"), shop(1, "new")
    copy = cases[0]._replace(event=cases[0].event.model_copy(update={"event_id": "copy"}))
    knowing = ToyEngine([*pool, copy], skip={"expert_pairs": False})
    assert knowing.plan(cases)[0].evidence == ToyEngine(pool).plan(cases)[0].evidence


def test_skipped_pairs_keep_within_the_stated_error_rate_and_a_sample_is_still_asked():
    engine, test = ToyEngine(shop(50, "pool"), skip={"error_rate": 0.25, "check_share": 0.1}), shop(600, "test")
    play(engine, shop(600, "trial"))
    decisions = play(engine, test, learn=False)
    skipped = [(one, d) for one, d in zip(test, decisions, strict=True) if d.decided_by == "pool"]
    assert 0.1 < len(skipped) / len(test) < 0.95
    assert accuracy(*zip(*skipped, strict=True)) >= 0.75
    assert all(d.llm is None and not d.demonstrations for _, d in skipped)
    calibrator = engine.replica.model.calibrator
    assert any(d.llm and calibrator.instead_of_asking(d.evidence) is not None for d in decisions)


def test_nothing_is_skipped_by_default_or_on_useless_evidence():
    rng = random.Random(0)
    noise = [Outcome(rng.random() < 0.5, {"a": rng.random(), "query_labels": 0}, None, {}) for _ in range(500)]
    clear = [outcome._replace(relevant=outcome.evidence["a"] > 0.5) for outcome in noise]
    assert Calibrator.fit(noise, [], noise, Settings(skip={"error_rate": 0.1})).skip_rule is None
    assert Calibrator.fit(clear, [], clear, Settings()).skip_rule is None
    assert Calibrator.fit(clear, [], clear, Settings(skip={"error_rate": 0.1})).skip_rule


@pytest.mark.parametrize(("labels", "least_skipped"), [(100, 0), (400, 0.05), (3_000, 0.45)])
def test_the_bound_on_skipped_pairs_holds_in_95_of_100_fits(labels, least_skipped):
    rng, weights, names = np.random.default_rng(labels), np.array([2, 1, 1, 0, 0, 0, 0]), "abcdefg"
    population = rng.normal(size=(20_000, 7))
    truth, broken, skipped = 1 / (1 + np.exp(-population @ weights)), 0, []
    for _ in range(100):
        rows = rng.choice(len(population), labels)
        sample = [
            Outcome(rng.random() < truth[n], dict(zip(names, population[n], strict=True), query_labels=0), None, {})
            for n in rows
        ]
        sure = np.zeros(len(population), bool)
        if rule := SkipRule.certify(sample, 0.1):
            said = 1 / (1 + np.exp(-population @ [rule.model.weights[name] for name in names] - rule.model.bias))
            sure = np.abs(said - 0.5) >= rule.margins["unjudged"]
            broken += np.where(said >= 0.5, 1 - truth, truth)[sure].mean() > 0.1
        skipped.append(sure.mean())
    assert broken <= 5
    assert np.mean(skipped) >= least_skipped


def test_only_the_kinds_of_query_that_the_rule_was_certified_on_are_skipped():
    rng = random.Random(0)
    kinds = {
        "leaning": {"query_vote": 0.5, "query_labels": 1},
        "divided": {"query_vote": 0, "query_labels": 10},
        "unjudged": {"query_vote": 0, "query_labels": 0},
        "unjudged, and like a judged one": {"query_vote": 0.5, "query_labels": 0},
        "leaning, from an earlier release": {"query_vote": 0.5},
        "unknown, from an earlier release": {"query_vote": 0},
    }

    def outcomes(count, kind, right=0.98):
        evidence = [kinds[kind] | {"cosine": 2 * rng.choice((-1, 1)) + rng.random()} for _ in range(count)]
        return [Outcome((one["cosine"] > 0) == (rng.random() < right), one, None, {}) for one in evidence]

    def skipped(sample):
        calibrator = Calibrator(skip_rule=SkipRule.certify(rng.sample(sample, len(sample)), 0.15))
        tried = ((kind, one.evidence) for kind in list(kinds)[:4] for one in outcomes(20, kind))
        return {kind for kind, evidence in tried if calibrator.instead_of_asking(evidence) is not None}

    leaning = outcomes(600, "leaning")
    assert skipped(leaning) == skipped(leaning + outcomes(200, "unjudged", right=0.75)) == {"leaning"}
    assert skipped(outcomes(600, "divided")) == {"divided"}
    assert skipped(leaning + outcomes(600, "unjudged")) == {"leaning", "unjudged", "unjudged, and like a judged one"}
    assert skipped(outcomes(600, "leaning, from an earlier release")) == {"leaning"}
    assert skipped(outcomes(600, "unknown, from an earlier release")) == set()


def test_a_bare_label_is_uncertain_where_the_evidence_is_against_it():
    engine, cases = ToyEngine(shop(300, "pool"), review={"uncertain_per_hour": 600, "audit_share": 0}), shop(300, "new")
    bare = Answer(
        model="m", prompt_version="p", label="relevant", probability=None, prompt_tokens=1, completion_tokens=1
    )
    reviewer = Reviewer(engine.settings.review)
    answer, questions = LlmAnswer(bare, Selection("none")), [plan.question for plan in engine.plan(cases)]
    decisions = [conclude(one, answer.verdict(one, 0.5), "none", reviewer, datetime.now(UTC)) for one in questions]
    asked = [one for one, decision in zip(cases, decisions, strict=True) if decision.review == "uncertain"]
    assert len(asked) > 10
    assert np.mean([one.truth == "irrelevant" for one in asked]) > np.mean([one.truth == "irrelevant" for one in cases])


def test_another_prompts_accuracy_is_not_this_ones():
    engine = ToyEngine(shop(50, "pool"), review={"uncertain_per_hour": 0})
    play(engine, shop(30, "trial"))
    assert engine.replica.model.quality.labels == 30
    assert copy_of(engine, Settings(prompt={"instruction": "Other."})).model.quality.labels == 0
