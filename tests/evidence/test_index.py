import ctypes
import sys

import faiss
import numpy as np
import psutil
import pytest

from streamer.embedding.vectors import pack
from streamer.evidence import gpu_copy
from streamer.evidence.database import Database
from streamer.evidence.index import VectorIndex, gpu_number
from streamer.evidence.index_builder import IndexBuilder
from streamer.evidence.pool import Exclusion, Member, Pool
from streamer.records.pairs import LABELS, Pair
from tests.support import fake_faiss_gpu
from tests.support.fakes import ToyEngine, case, shop


@pytest.fixture
def fake_gpu(monkeypatch):
    monkeypatch.setattr(gpu_copy, "_PROGRAM", fake_faiss_gpu.__file__)


def clustered(count, seed):
    rng = np.random.default_rng(seed)
    points = np.random.default_rng(0).normal(size=(50, 32))[rng.integers(50, size=count)]
    points += 0.5 * rng.normal(size=(count, 32))
    return (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("kind", "recall"), [("exact", 1), ("approximate", 0.95)])
def test_it_finds_what_brute_force_does_with_vectors_added_around_a_copy(fake_gpu, on_gpu, kind, recall, tmp_path):
    vectors, targets = clustered(3_000, 1), clustered(50, 2)
    index = VectorIndex.exact(32) if kind == "exact" else VectorIndex.approximate(vectors, 3_000)
    index.add(list(range(0, 4_000, 2)), vectors[:2_000])
    if kind == "approximate":
        assert index.tune(vectors[:200]) >= 0.98
    index.save(tmp_path / "index")
    index = VectorIndex.load(tmp_path / "index")
    if on_gpu:
        index.copy_to_gpu(0)
    index.add(list(range(4_000, 6_000, 2)), vectors[2_000:])

    truth = 2 * np.argsort(-targets @ vectors.T)[:, :10]
    hits = [len(set(found) & set(best)) for found, best in zip(index.search(targets, 10), truth, strict=True)]
    assert np.mean(hits) / 10 >= recall
    assert index.on_gpu == on_gpu
    assert (len(index), [n in index for n in (0, 1, 5_998, 6_000)]) == (3_000, [True, False, True, False])


def test_tuning_keeps_the_recall_on_data_with_no_clusters():
    vectors, targets = np.split(np.random.default_rng(0).normal(size=(3_100, 32)).astype(np.float32), [3_000])
    index = VectorIndex.approximate(vectors, 3_000)
    index.add(list(range(3_000)), vectors)
    index.tune(vectors[:200])
    truth = np.argsort(-targets @ vectors.T)[:, :16]
    assert np.mean([np.isin(best, found) for found, best in zip(index.search(targets, 16), truth, strict=True)]) > 0.95


def test_a_short_index_returns_no_placeholder():
    index, vectors = VectorIndex.exact(32), clustered(2, 1)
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


def test_a_card_is_named_only_with_a_driver_and_faiss_is_never_asked_to_count_them(monkeypatch):
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: pytest.fail("with a mismatched driver, this aborts"))
    monkeypatch.setattr(faiss, "StandardGpuResources", object, raising=False)
    load_library = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    assert [gpu_number(device) for device in ("auto", "cuda:1", "cpu", "mps")] == [0, 1, None, None]
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load_library("no-such-driver"))
    assert gpu_number("auto") is None


def test_a_search_that_widens_past_the_gpus_limit_finds_what_it_needs_and_keeps_the_gpu(fake_gpu, monkeypatch):
    monkeypatch.setattr("streamer.evidence.pool.EXACT_UP_TO", 100)
    pool = Pool(Database(None), 32, gpu=0)
    vectors = clustered(2_500, 1)
    for slot, vector in enumerate(vectors):
        pair = Pair("rare" if slot < 16 else "common", f"ad {slot}")
        pool.replace(str(slot), Member.of(slot, 0, str(slot), pair, "relevant", pack(np.stack([vector, vector]))))
    IndexBuilder(pool, None)
    (found,) = pool.nearest(vectors[-1:], [Exclusion("", "", query="common")], 16)
    assert {member.slot for member in found} == set(range(16))
    assert [pool._indexes[label].on_gpu for label in LABELS] == [True, False]


def test_an_index_that_probes_more_lists_than_a_gpu_can_stays_on_the_cpu(fake_gpu):
    vectors = clustered(100, 1)
    index = VectorIndex.approximate(vectors, 100)
    index.add(list(range(100)), vectors)
    index._index.nprobe = 2_049
    index.copy_to_gpu(0)
    assert not index.on_gpu
    assert index.search(vectors[:2], 1) == [[0], [1]]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("abort at start", "Abort"),
        ("no memory at copy", "out of memory"),
        ("no memory at add", "out of memory"),
        ("abort at search", "Abort"),
        ("hang at search", "no answer"),
    ],
)
def test_the_cpu_serves_with_nothing_lost_when_the_gpu_fails(fake_gpu, monkeypatch, capsys, fault, cause):
    monkeypatch.setenv("TEST_GPU_FAULT", fault)
    vectors = clustered(9_000, 1)  # more bytes than a socket holds, so that the sender meets the failure
    index = VectorIndex.exact(32)
    index.add(list(range(8_999)), vectors[:-1])
    index.copy_to_gpu(0)
    index.add([8_999], vectors[-1:])
    if cause == "no answer":
        index._gpu._socket.settimeout(0.01)
    assert index.search(vectors[[0, -1]], 1) == [[0], [8_999]]
    assert not index.on_gpu
    assert cause in capsys.readouterr().out


def test_a_gpu_process_that_cannot_start_leaves_the_index_on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    index = VectorIndex.exact(32)
    index.copy_to_gpu(0)
    assert not index.on_gpu


def test_the_gpu_process_ends_with_its_index(fake_gpu):
    index = VectorIndex.exact(32)
    index.copy_to_gpu(0)
    process = psutil.Process(index._gpu._process.pid)
    del index
    assert not process.is_running()
