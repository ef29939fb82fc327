"""What every policy promises."""

import asyncio
from collections import Counter

import pytest

from streamer.evaluation.cases import Split
from streamer.evaluation.experiment import POLICIES, Contender, trained_rival
from streamer.evidence.lexical import overlap
from streamer.llm.caller import Caller
from streamer.records.pairs import Pair
from streamer.settings import Settings
from tests.support.fakes import SimulatedLlm, ToyEngine, case, shop

CHOOSERS = [name for name in POLICIES if name != "none"]


def picks(name, pool, cases, **selection):
    settings = Contender.named(name, Settings(selection=selection)).settings
    engine = ToyEngine(pool, **settings.model_dump())
    caller = Caller(SimulatedLlm(lambda query, ad, shown: len(str(shown)) % 10 / 10), settings)
    training = trained_rival(name, Split(pool, pool, [], []), settings, engine.replica.pool, engine.embedder, caller)
    if rival := asyncio.run(training):
        engine.rival = name, rival
    return [[pick.member for pick in plan.picks] for plan in engine.plan(cases)]


@pytest.mark.parametrize("name", CHOOSERS)
def test_it_picks_so_many_of_each_label_and_the_same_again(name):
    pool, cases = shop(80, "pool"), shop(10, "new")
    chosen = picks(name, pool, cases, per_label=4)
    assert chosen == picks(name, pool, cases, per_label=4)
    for members in chosen:
        assert Counter(member.label for member in set(members)) == {"relevant": 4, "irrelevant": 4}


@pytest.mark.parametrize("name", CHOOSERS)
@pytest.mark.parametrize(("relevant", "irrelevant"), [(0, 0), (1, 0), (0, 2), (1, 1), (2, 5)])
def test_a_small_pool_gives_no_phantom_or_repeated_demonstration(name, relevant, irrelevant):
    labels = ["relevant"] * relevant + ["irrelevant"] * irrelevant
    pool = [case(f"p{n}", f"query{n}", f"ad{n}", label) for n, label in enumerate(labels)]
    if not pool and name == "q-learning":
        pytest.skip("`evaluate` refuses an empty pool")
    (members,) = picks(name, pool, [case("new", "query0", "other")])
    assert len({member.id for member in members}) == len(members) == relevant + min(irrelevant, 3)


@pytest.mark.parametrize("name", CHOOSERS)
def test_a_pair_is_never_its_own_demonstration_and_copies_count_once(name):
    own = [case(f"own{n}", "Red  SHOES", "ｒｅｄ runner") for n in range(40)]
    copies = [case(f"copy{n}", "red shoes", "red boots") for n in range(40)]
    others = [case("same-id", "red", "shoes"), case("a", "hat", "cap"), case("b", "pan", "pot")]
    (members,) = picks(name, own + copies + others, [case("same-id", "red shoes", "Red Runner")])
    assert sorted(member.ad for member in members) == ["cap", "pot", "red boots"]


def test_none_shows_nothing_and_static_always_the_same():
    pool, cases = shop(40, "pool"), shop(5, "new")
    assert picks("none", pool, cases) == [[]] * 5
    assert len({tuple(members) for members in picks("static", pool, cases)}) == 1
    assert picks("random", pool, cases) != picks("random", pool, cases, seed=1)


def test_bm25_prefers_the_rare_word_and_takes_its_own_syntax_as_text():
    pool = [case(f"p{n}", "shoes", f"shoes model{n}") for n in range(20)] + [case("rare", "gaiters", "wool")]
    (members,) = picks("bm25", pool, [case("new", 'shoes NEAR("gaiters" *', "AND OR -x:")], per_label=1)
    assert [member.id for member in members] == ["rare"]


@pytest.mark.parametrize(
    ("query", "ad", "share"),
    [("Red shoes", "SHOES, red!", 1), ("cat", "dog", 0), ("東京タワー", "東京の地図", 0.25), ("!!", "x", 0)],
)
def test_overlap_in_any_script(query, ad, share):
    assert overlap(Pair(query, ad)) == share
