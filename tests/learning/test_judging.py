"""Several judges and grades, from labels to replicas."""

import json
import math
from contextlib import closing
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.engine.rehearsal import Rehearser
from streamer.engine.review import tie_request
from streamer.evidence.grading import Grader
from streamer.learning.join import DecisionsInMemory, Joiner
from streamer.learning.replica import Replica
from streamer.learning.updates import Entry, Version
from streamer.records.events import ExpertLabel
from streamer.records.judges import agreement
from streamer.records.parsing import graded
from streamer.settings import Settings
from tests.learning.test_join import CASES, NOW_MS, SEEDS, decisions, reused
from tests.support.checks import conforms
from tests.support.fakes import DIGITS, SimulatedLlm, ToyEngine, WordEmbedder, case, copy_of, shop

VOTE = Settings(scale=DIGITS, labels={"resolve": "vote"})


def said(time, source, what, number=0, **pair):
    """`what` is a grade, `withdraw`, or None to retract all."""
    fields = {"withdraw": True} if what == "withdraw" else {"label": None} if what is None else {"grade": what}
    label = ExpertLabel(**graded({"event_id": f"e{number}", "source": source, **fields, **pair}, VOTE.scale))
    return label, Version(time, time, 0, time)


def learned(batches, settings=VOTE):
    replica, log, ties = Replica(settings, 4, "generation"), [], []
    joiner = Joiner(replica, WordEmbedder(4), timedelta(days=7))

    def append(updates):
        log.extend([Entry(len(log) + n, update.event_id, update.to_json()) for n, update in enumerate(updates)])
        replica.apply(log)
        return updates

    for batch in [SEEDS, *batches]:
        append(joiner.merge(batch, DecisionsInMemory(decisions())).updates)
        ties += append(joiner.ties_to_review())
    replica.refit()
    return replica, log, ties


def verdict(replica, number=0):
    member = replica.pool.get(f"e{number}")
    return member and (member.label, member.grade)


ONE = st.tuples(st.sampled_from("abc"), st.sampled_from([0, 1, 2, 3, 3, "withdraw", None]), st.integers(0, 1))


@given(st.lists(ONE, min_size=1, max_size=9), st.randoms(use_true_random=False))
def test_any_order_and_any_learners_settings_give_the_same_model_as_a_plain_count(history, rng):
    labels = [said(time, *one) for time, one in enumerate(history, 1)]
    shuffled = rng.sample(labels * 2, 2 * len(labels))
    in_order, _, _ = learned([labels])
    _, log, _ = learned([[one] for one in shuffled], Settings())
    follower = Replica(VOTE, 4, "generation")
    follower.apply(sorted({entry.key: entry for entry in log}.values()))
    follower.refit()
    assert (follower.model.digest, +follower.tallies) == (in_order.model.digest, +in_order.tallies)
    for number in (0, 1):
        standing = {}
        for source, what, _ in (one for one in history if one[2] == number):
            standing = {} if what is None else standing | {source: what}
        lead = sum(1 if grade >= 2 else -1 for grade in standing.values() if grade != "withdraw")
        expected = "relevant" if lead > 0 else "irrelevant" if lead else None
        assert (verdict(follower, number) or [None])[0] == expected


def test_a_tie_leaves_the_pool_and_asks_once_and_a_third_judge_ends_it():
    tie = [[said(1, "a", 3)], [said(2, "b", 0)], [said(2, "b", 0)]]
    replica, log, ties = learned(tie)
    assert (verdict(replica), replica.tallies["tied"], replica.model.fit.rows, len(ties)) == (None, 1, 0, 1)
    assert conforms(json.loads(log[-1].value), "model-updates")
    assert conforms(tie_request(ties[0]).model_dump(mode="json"), "review-requests")
    replica, _, _ = learned([*tie, [said(3, "c", 1)]])
    assert (verdict(replica), replica.model.fit.rows) == (("irrelevant", None), 1)


def test_withdrawing_brings_back_what_was_overwritten_with_its_own_pair():
    first = said(1, "a", 3, query=CASES[0].event.query, ad=CASES[0].event.ad)
    second, latest = said(2, "b", 0, query="other", ad="text"), Settings(scale=DIGITS)
    assert learned([[first], [second]], latest)[0].pool.get("e0").query == "other"
    replica, _, _ = learned([[first], [second], [said(3, "b", "withdraw")]], latest)
    assert (verdict(replica), replica.pool.get("e0").pair) == (("relevant", "3"), CASES[0].event.pair)
    assert replica.model.digest == learned([[first]], latest)[0].model.digest
    assert list(agreement(replica.tallies)["sources"]) == ["", "a"]


def test_moving_a_grade_across_the_line_rebuilds_the_pool_and_drops_what_was_earned(tmp_path):
    def of_grade(one):
        return one._replace(grade="2" if one.truth == "relevant" else "0")

    engine, traffic = ToyEngine(map(of_grade, shop(20, "seed")), scale=DIGITS), list(map(of_grade, shop(10, "e")))
    llm = SimulatedLlm(lambda *_: 0.7, engine.settings)
    engine.rehearse(llm)
    engine.teach(traffic, engine.decide(traffic, llm))
    with closing(copy_of(engine, engine.settings, tmp_path)) as before:
        assert (before.model.fit.rows, before.tallies["rehearsed"]) == (30, 20)
        before.checkpoint()
    moved = copy_of(engine, Settings(scale={"relevant": [3], "irrelevant": [0, 1, 2]}), tmp_path)
    assert +moved.pool.sizes == {"irrelevant": 30}
    assert (moved.model.fit.rows, moved.tallies["scale_changed"], moved.model.quality.labels) == (0, 10, 0)
    assert len(Rehearser(moved.settings, moved).due()) == 30


def test_an_experts_reason_reaches_the_prompt_also_after_a_restart(tmp_path):
    engine = ToyEngine([case("one", "kettle", "steel kettle")._replace(reason="It is one.")])
    with closing(copy_of(engine, engine.settings, tmp_path)) as replica:
        replica.checkpoint()
    again = Replica(engine.settings, 16, engine.replica.generation, "topic", tmp_path)
    engine.replica = again
    (plan,) = engine.plan([case("new", "kettle", "jug")])
    assert "<Label>relevant</Label>\n<Reason>It is one.</Reason>" in plan.prompt.body


@pytest.mark.parametrize("size", [30, 400])
def test_the_grader_finds_the_penalised_optimum(size):
    rng, scale = np.random.default_rng(0), VOTE.scale
    rows = [
        ({f"grade:{k}:{g}": rng.random() for k in ("llm", "close") for g in scale.grades}, str(rng.integers(4)))
        for _ in range(size)
    ]

    def loss(weights):
        total = (weights[0] - 1) ** 2 / 2 + sum(weights[1:3] ** 2) / 2 + 15 * sum(weights[3:] ** 2)
        for inputs, truth in rows:
            odds = {
                g: (inputs[f"grade:llm:{g}"] + 0.02) ** weights[0]
                * math.exp(weights[2] * inputs[f"grade:close:{g}"] + bias)
                for g, bias in zip(scale.grades, weights[3:], strict=True)
            }
            total -= math.log(odds[truth] / sum(odds[g] for g in scale.on(scale.side(truth))))
        return total

    fitted = np.array(Grader.fit(scale, rows, 20).weights)
    assert all(loss(fitted) <= loss(fitted + step) for step in 0.01 * np.vstack([np.eye(7), -np.eye(7)]))


def test_ties_from_before_the_vote_was_turned_on_are_reviewed_too():
    _, log, ties = learned([[said(1, "a", 3), said(2, "b", 0)]], Settings())
    (voting := Replica(VOTE, 4, "generation")).apply(log)
    assert (ties, [one.event_id for one in Joiner(voting, WordEmbedder(4), timedelta(days=7)).ties_to_review()]) == (
        [],
        ["e0"],
    )


def test_a_replay_passes_over_a_label_that_was_ambiguous():
    replica, _, _ = learned([[said(NOW_MS + 90_000, "b", 3, query=CASES[0].event.query, ad=CASES[0].event.ad)]])
    joiner, earlier = Joiner(replica, WordEmbedder(4), timedelta(days=7)), [said(NOW_MS + 60_000, "a", 0)]
    assert joiner.merge_overwritten(earlier, DecisionsInMemory(decisions()))
    assert not joiner.merge_overwritten(earlier, DecisionsInMemory([*decisions(), reused(30)]))
