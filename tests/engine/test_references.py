"""What is learned under one server, model, prompt and selection is kept apart from the others', and is not lost."""

import pytest

from streamer.engine.rehearsal import Rehearser
from tests.support.fakes import SimulatedLlm, ToyEngine, WordEmbedder, copy_of, matching, save_csv, shop

SMALL = {"calibration": {"min_labels": 40, "window": 100}, "review": {"uncertain_per_hour": 0}}


def restarted(engine, **changes):
    """The engine, on the same log with other settings."""
    other = ToyEngine([], **SMALL)
    other.settings = engine.settings.changed(**changes)
    other.replica = other.log.replica = other.log._joiner._replica = copy_of(engine, other.settings)
    other.log.rehearser = Rehearser(other.settings, other.replica)
    return other


@pytest.mark.parametrize(
    ("change", "is_another"),
    [
        ({"llm": {"base_url": "http://127.0.0.1:10/v1"}}, True),
        ({"selection": {"policy": "bandit"}}, True),
        ({"llm": {"extra_body": {"service_tier": "flex"}}}, False),
    ],
)
def test_another_reference_is_rehearsed_before_it_counts_as_calibrated(change, is_another):
    engine = ToyEngine(shop(60, "seed"), selection={"policy": "none"}, **SMALL)
    engine.rehearse(SimulatedLlm(matching))
    other = restarted(engine, **change)
    assert (other.replica.model.is_calibrated, len(other.log.rehearser.due())) == (not is_another, 60 * is_another)


@pytest.mark.parametrize("real", [0, 100], ids=["rehearsals", "real decisions"])
def test_a_roll_back_finds_its_calibration_however_long_the_other_model_served(real):
    first, cases = ToyEngine(shop(60, "seed"), **SMALL), shop(real, "a")
    first.teach(cases, first.decide(cases, SimulatedLlm(matching)))
    first.rehearse(SimulatedLlm(matching))

    second, cases = restarted(first, llm={"model": "b"}), shop(150, "b")
    second.rehearse(SimulatedLlm(lambda *_: 0.6))
    second.teach(cases, second.decide(cases, SimulatedLlm(lambda *_: 0.6)))
    back = restarted(second, llm={"model": first.settings.llm.model_name})
    before, after = first.replica.model.calibrator.with_llm, back.replica.model.calibrator.with_llm
    assert after.weights == pytest.approx(before.weights)
    assert back.replica.outcomes.count_rehearsed(back.replica.keys.reference)[1] == (0 if real else 60)


def test_a_pair_keeps_the_rehearsals_of_its_last_four_references():
    engine = ToyEngine(shop(10, "seed"), **SMALL)
    for model in "abcdeb":
        engine = restarted(engine, llm={"model": model})
        engine.rehearse(SimulatedLlm(matching, engine.settings))
    assert [one.llm.model for one in engine.replica.records.get(["seed0"])["seed0"].rehearsals] == list("bcde")


def test_another_llm_inherits_no_fallback():
    engine, cases = ToyEngine(shop(40, "pool"), control={"share": 0.5}, **SMALL), shop(200, "e")
    is_knn = {plan.event.pair.ad: plan.policy == "knn" for plan in engine.plan(cases)}
    is_relevant = {one.event.pair.ad: one.truth == "relevant" for one in cases}
    engine.teach(
        cases, engine.decide(cases, SimulatedLlm(lambda query, ad, shown: float(is_relevant[ad] == is_knn[ad])))
    )
    assert restarted(engine).replica.model.comparison.fallback
    assert not restarted(engine, llm={"model": "b"}).replica.model.comparison.fallback


def test_a_file_is_labelled_again_for_another_server_or_embedder_and_not_for_a_password(offline, llm, monkeypatch):
    def calls(**variables):
        before = len(llm.asked)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        offline("label", "pairs.csv", "--labels", "judged.csv", "--out", "out.csv")
        return len(llm.asked) - before

    save_csv("pairs.csv", shop(10, "row"), labelled=False)
    save_csv("judged.csv", shop(30, "judged"))
    monkeypatch.delenv("STREAMER_LLM__BASE_URL")
    assert calls(OPENAI_BASE_URL=llm.url) == 40
    assert calls(OPENAI_BASE_URL=llm.url.replace("//", "//user:secret@")) == 0
    assert calls(STREAMER_LLM__EXTRA_BODY='{"service_tier": "flex"}') == 0
    assert calls(OPENAI_BASE_URL=llm.url.replace("127.0.0.1", "localhost")) == 40
    monkeypatch.setattr("streamer.jobs.label.make_embedder", lambda settings: WordEmbedder(8, "new weights"))
    assert calls() > 10
