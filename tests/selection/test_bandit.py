import random

import numpy as np
import pytest

from streamer.embedding.vectors import joined
from streamer.evidence.neighbourhood import Candidates
from streamer.selection.features import Features
from tests.support.fakes import SimulatedLlm, ToyEngine, case, shop


def shown(engine, cases):
    return [[pick.member for pick in plan.picks] for plan in engine.plan(cases)]


def test_with_no_rewards_it_selects_as_knn_does_with_the_nearest_last():
    pool, cases = shop(200, "pool"), shop(40, "new")
    bandit, knn = ToyEngine(pool), ToyEngine(pool, selection={"policy": "knn"})
    assert shown(bandit, cases) == shown(knn, cases)

    vectors = knn.embedder.embed([one.event.pair for one in [cases[0], *pool]]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest_first = [pool[n] for n in np.argsort(-(vectors[1:] @ vectors[0]))]
    best = [one for label in ("relevant", "irrelevant") for one in [c for c in nearest_first if c.truth == label][:3]]
    expected = [one.event.event_id for one in reversed(nearest_first) if one in best]
    assert [member.id for member in shown(knn, cases)[0]] == expected


def world(count, name, styles=("",)):
    """Queries of two kinds. Only the pool's ads have a style, and it has nothing to do with their nearness."""
    rng = random.Random(name)
    return [
        case(
            f"{name}{n}",
            f"{rng.choice(['garden', 'office'])} thing{rng.randrange(12)}",
            f"{rng.choice(styles)} {'good' if n % 2 else 'bad'} item{rng.randrange(12)} {name}{n}",
            "relevant" if n % 2 else "irrelevant",
        )
        for n in range(count)
    ]


def trained(policy, helpful_style):
    """The LLM is right as often as its demonstrations are in the style that helps this query."""
    rng = random.Random(0)

    def judge(query, ad, demonstrations):
        share = np.mean([helpful_style(query) in text for _, text, _ in demonstrations])
        right = np.clip(0.1 + 0.8 * share + rng.gauss(0, 0.1), 0.01, 0.99)
        return right if "good" in ad else 1 - right

    bandit = {"lambda_state": 1, "lambda_action": 1, "lambda_mutual": 1}
    engine = ToyEngine(world(400, "pool", ("plain", "fancy")), 32, selection={"policy": policy}, bandit=bandit)
    llm, trials, test = SimulatedLlm(judge), world(800, "trial", ("plain", "fancy")), world(200, "test")
    for start in range(0, len(trials), 50):
        engine.teach(trials[start : start + 50], engine.decide(trials[start : start + 50], llm))
    return engine, np.mean([d.llm.label == c.truth for c, d in zip(test, engine.decide(test, llm), strict=True)])


def test_it_beats_knn_against_an_llm_with_a_planted_preference():
    _, knn = trained("knn", lambda query: "fancy")
    _, bandit = trained("bandit", lambda query: "fancy")
    assert knn < 0.7
    assert bandit > 0.9


def test_two_kinds_of_query_learn_different_demonstrations():
    engine, accuracy = trained("bandit", lambda query: "fancy" if "garden" in query else "plain")
    test = world(100, "test")
    fancy = {"garden": [], "office": []}
    for one, members in zip(test, shown(engine, test), strict=True):
        fancy[one.event.query.split()[0]] += ["fancy" in member.ad for member in members]
    assert np.mean(fancy["garden"]) > 0.65
    assert np.mean(fancy["office"]) < 0.35
    assert accuracy > 0.85


def rewarded(**sections):
    engine, trials = ToyEngine(shop(200, "pool"), **sections), shop(60, "trial")
    llm = SimulatedLlm(lambda query, ad, demonstrations: len(str(demonstrations)) % 10 / 10)
    engine.teach(trials, engine.decide(trials, llm))
    return engine


def test_a_hashed_share_of_events_explores_and_only_those_get_the_confidence_term():
    engine, cases = rewarded(bandit={"explore_share": 0.3}), shop(300, "new")
    plans = engine.plan(cases)
    assert np.mean([plan.explored for plan in plans]) == pytest.approx(0.3, abs=0.08)
    assert [plan.explored for plan in engine.plan(cases)] == [plan.explored for plan in plans]
    assert all((pick.bonus > 0) == plan.explored for plan in plans for pick in plan.picks)


def test_the_pool_wide_search_follows_the_terms_that_are_linear_in_the_demonstration():
    engine = rewarded(bandit={"pool_wide": True, "explore_share": 0, "lambda_action": 0.01}, selection={"shortlist": 3})
    features, pool, theta = Features(16), engine.replica.pool, engine.replica.model.fit.theta.copy()
    theta[features.similarity + 1 :] = 0
    vectors = engine.embedder.embed([shop(1, "new")[0].event.pair])[0]
    everyone = Candidates.of(vectors, pool.after(-1, "relevant", 1_000), pool)
    scores = features.rows(vectors, {"cosine": 0, "overlap": 0}, everyone, 0) @ theta
    products = joined(everyone.vectors) @ features.best_direction(theta, vectors)
    assert np.ptp(scores - products) < 1e-5

    narrow = rewarded(bandit={"explore_share": 0, "lambda_action": 0.01}, selection={"shortlist": 3})
    wide, near = ([sum(p.score for p in plan.picks) for plan in one.plan(shop(20, "new"))] for one in (engine, narrow))
    assert np.all(np.array(wide) >= np.array(near) - 1e-6)
    assert sum(wide) > sum(near)


def test_the_signed_features_help_with_an_llm_that_copies_its_last_demonstration(monkeypatch):
    def accuracy():
        engine, test = ToyEngine(shop(400, "pool")), shop(300, "test")
        llm = SimulatedLlm(lambda query, ad, shown: 0.8 if shown[-1][2] == "relevant" else 0.2)
        engine.rehearse(llm)
        return np.mean([d.llm.label == one.truth for one, d in zip(test, engine.decide(test, llm), strict=True)])

    signed, with_sign = accuracy(), Features.with_sign
    monkeypatch.setattr(Features, "with_sign", staticmethod(lambda rows, sign: with_sign(rows, 0)))
    assert signed > accuracy() + 0.1


def test_scores_equal_the_rows_times_theta():
    engine, features, theta = ToyEngine(shop(30, "pool")), Features(16), np.random.default_rng(0).normal(size=67)
    (plan,) = engine.plan(shop(1, "new"))
    inputs = (
        plan.question.neighbourhood.vectors,
        plan.evidence,
        Candidates.of(plan.question.neighbourhood.vectors, [p.member for p in plan.picks], engine.replica.pool),
        0.4,
    )
    assert features.scores(theta, *inputs) == pytest.approx(features.rows(*inputs) @ theta, abs=1e-4)
