import pytest

from streamer.llm.known_good import KnownGood
from streamer.llm.prompt import wording_for
from streamer.records.pairs import Pair
from streamer.settings import Settings


def test_every_probe_is_as_long_as_an_ordinary_prompt_and_every_other_one_shares_no_text_with_it():
    known = KnownGood(Settings())
    known.add(ordinary := wording_for(Settings()).prompt(Pair("q", "a"), [(Pair("q", "long " * 99), "relevant")] * 6))
    probes = [known.probe(failures).body for failures in range(2)]
    assert [len(body) / len(ordinary.body) for body in probes] == pytest.approx([1, 1.05], abs=0.05)
    assert ["long" in body for body in probes] == [True, False]
