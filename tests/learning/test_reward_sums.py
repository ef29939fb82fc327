from contextlib import closing

import numpy as np
import pytest

from streamer.embedding.vectors import snap
from streamer.learning.replica import Replica
from streamer.learning.reward import RewardRow
from streamer.learning.reward_sums import RewardSums
from streamer.settings import Settings
from tests.support.fakes import SimulatedLlm, ToyEngine, copy_of, shop


def test_all_of_an_earlier_llms_rewards_weigh_as_much_as_fifty_of_this_ones():
    rng, sums = np.random.default_rng(0), RewardSums(2, "new")
    rows = snap(np.column_stack([np.ones(2_200), rng.uniform(-1, 1, 2_200)])).astype(float)
    prompt_keys = np.array(["old"] * 2_000 + ["new"] * 200)
    rewards = snap(0.5 + 0.25 * rows[:, 1] * np.where(prompt_keys == "new", 1, -1)).astype(float)
    sums.add(
        [
            (RewardRow(row, (reward, 0), prompt_key), 1)
            for row, reward, prompt_key in zip(rows, rewards, prompt_keys, strict=True)
        ]
    )
    weighted, roots = sums.weighted(0), np.sqrt(np.where(prompt_keys == "new", 1, 50 / 2_000))
    theta = np.linalg.solve(weighted[:, :2], weighted[:, 2])
    assert theta == pytest.approx(np.linalg.lstsq(rows * roots[:, None], rewards * roots)[0])
    assert theta[1] > 0.1


def test_a_checkpoint_of_another_prompt_gives_the_same_model_as_the_log(tmp_path):
    engine, cases, other = ToyEngine(shop(20, "pool")), shop(80, "e"), Settings(prompt={"instruction": "Other."})
    engine.teach(cases, engine.decide(cases, SimulatedLlm(lambda *_: 0.7)))
    with closing(copy_of(engine, other, tmp_path)) as changed:
        changed.checkpoint()
        assert changed.model.digest != engine.replica.model.digest
    for settings, digest in ((Settings(), engine.replica.model.digest), (other, changed.model.digest)) * 2:
        with closing(Replica(settings, 16, engine.replica.generation, "topic", tmp_path)) as reopened:
            assert (reopened.offset, reopened.model.digest) == (engine.replica.offset, digest)
