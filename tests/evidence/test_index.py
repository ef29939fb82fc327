import sys

import faiss
import numpy as np
import pytest

from streamer.evidence.index import VectorIndex, gpu_number
from streamer.evidence.index_builder import IndexBuilder
from streamer.records.pairs import LABELS
from tests.support.fakes import ToyEngine, case, shop

DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.skipif(gpu_number("auto") is None, reason="no GPU"))]


def clustered(count, seed):
    rng = np.random.default_rng(seed)
    points = np.random.default_rng(0).normal(size=(50, 32))[rng.integers(50, size=count)]
    points += 0.5 * rng.normal(size=(count, 32))
    return (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "recall"), [("exact", 1), ("approximate", 0.95)])
def test_it_finds_what_brute_force_does_with_vectors_added_before_and_after_a_move(device, kind, recall, tmp_path):
    vectors, targets = clustered(3_000, 1), clustered(50, 2)
    index = VectorIndex.exact(32) if kind == "exact" else VectorIndex.approximate(vectors, 3_000)
    index.add(list(range(0, 4_000, 2)), vectors[:2_000])
    if kind == "approximate":
        assert index.tune(vectors[:200]) >= 0.98
    index.save(tmp_path / "index")
    index = VectorIndex.load(tmp_path / "index")
    if device == "gpu":
        index.move_to_gpu(0)
    index.add(list(range(4_000, 6_000, 2)), vectors[2_000:])

    truth = 2 * np.argsort(-targets @ vectors.T)[:, :10]
    hits = [len(set(found) & set(best)) for found, best in zip(index.search(targets, 10), truth, strict=True)]
    assert np.mean(hits) / 10 >= recall
    assert (len(index), [n in index for n in (0, 1, 5_998, 6_000)]) == (3_000, [True, False, True, False])


def test_tuning_keeps_the_recall_on_data_with_no_clusters():
    vectors, targets = np.split(np.random.default_rng(0).normal(size=(3_100, 32)).astype(np.float32), [3_000])
    index = VectorIndex.approximate(vectors, 3_000)
    index.add(list(range(3_000)), vectors)
    index.tune(vectors[:200])
    truth = np.argsort(-targets @ vectors.T)[:, :16]
    assert np.mean([np.isin(best, found) for found, best in zip(index.search(targets, 16), truth, strict=True)]) > 0.95


@pytest.mark.parametrize("device", DEVICES)
def test_a_short_index_returns_no_placeholder(device):
    index, vectors = VectorIndex.exact(32), clustered(2, 1)
    if device == "gpu":
        index.move_to_gpu(0)
    assert index.search(vectors, 5) == [[], []]
    index.add([7, 9], vectors)
    assert index.search(vectors, 5) == [[7, 9], [9, 7]]


def test_a_growing_pool_turns_approximate_and_a_saved_index_is_reused_unless_corrupt(tmp_path, capsys):
    engine, cases = ToyEngine(shop(600, "pool")), shop(20, "new")
    pool = engine.replica.pool

    def chosen():
        return {(n, pick.member.id) for n, plan in enumerate(engine.plan(cases)) for pick in plan.picks}

    exact = chosen()
    IndexBuilder(pool, tmp_path, exact_up_to=100).rebuild_due()
    assert capsys.readouterr().out.count("exact=False") == 2
    assert len(chosen() & exact) > 0.9 * len(exact)

    approximate = chosen()
    IndexBuilder(pool, tmp_path, exact_up_to=100).rebuild_due()
    assert "rebuilt" not in capsys.readouterr().out
    saved = next(tmp_path.glob("*.faiss"))
    saved.write_bytes(saved.read_bytes()[:500])
    IndexBuilder(pool, tmp_path, exact_up_to=100).rebuild_due()
    assert "corrupt" in capsys.readouterr().out
    assert chosen() == approximate


def test_a_pair_labelled_again_and_again_is_indexed_once_and_its_newest_label_speaks():
    engine = ToyEngine([*shop(40, "pool"), *(case(f"twin{n}", "thing1", "thing1 twin") for n in range(300))])
    for label in ("irrelevant", "relevant") * 3:
        engine.teach([case("flipping", "thing1", "thing1 flipping", label)])
    assert sum(engine.replica.pool.indexed(label)[0] for label in LABELS) == 43
    shown = {pick.member.id: pick.member.label for pick in engine.plan([case("new", "thing1", "thing1")])[0].picks}
    assert (len(shown), shown["twin299"], shown["flipping"]) == (6, "relevant", "relevant")


def test_only_a_cuda_build_moves_an_index_and_only_if_the_embedder_may_use_it(monkeypatch):
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 2)
    monkeypatch.setattr(faiss, "StandardGpuResources", object, raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    assert [gpu_number(device) for device in ("auto", "cuda:1", "cuda:2", "cpu")] == [0, 1, None, None]
    monkeypatch.setattr(sys, "platform", "darwin")
    assert gpu_number("auto") is None
