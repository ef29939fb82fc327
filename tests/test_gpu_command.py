"""`make gpu`, with tiny models and the CPU in place of a GPU."""

import os
import subprocess
import sys

import pytest

from benchmarks import ROOT, embedding, stand_ins
from benchmarks.gpu import checks
from benchmarks.gpu.runner import run
from streamer.evidence import gpu_copy
from tests.support import fake_faiss_gpu


@pytest.fixture
def tiny(monkeypatch):
    for name in ("MINILM", "BERT_24", "SMOLLM"):
        monkeypatch.setattr(stand_ins, name, stand_ins.Shape(48, 1, 3, 48, 4_000, initializer_range=0.1))
    for name, size in {"COMPARED_PAIRS": 16, "TRAINING_PAIRS": 384, "PROMPTS": 3, "INDEXED": 1_200}.items():
        monkeypatch.setattr(checks, name, size)
    monkeypatch.setattr("streamer.student.cross_encoder._LEARNING_RATE", 0.005)
    monkeypatch.setattr("streamer.evidence.index.gpu_number", lambda device: 0)
    monkeypatch.setattr(gpu_copy, "_PROGRAM", fake_faiss_gpu.__file__)
    # sentence-transformers is not among the tests' dependencies.
    monkeypatch.setattr(embedding, "peer_python", lambda: sys.executable)
    monkeypatch.setattr(embedding, "peer_at_its_best", lambda *_: (1e9, "float16", 512))


def only(monkeypatch, *names):
    chosen = {name: checks.all_checks(8)[name] for name in names}
    monkeypatch.setattr(checks, "all_checks", lambda pairs: chosen)


def test_every_check_runs(tiny, capsys):
    failure = run("cpu", 8)
    output = capsys.readouterr().out
    assert failure is None, output
    assert "13 passed, 0 failed, 0 skipped" in output
    assert output.count("The target of 2 times is MISSED") == 2


def test_an_index_that_falls_back_to_the_cpu_fails(tiny, monkeypatch, capsys):
    monkeypatch.setenv("TEST_GPU_FAULT", "abort at search")
    only(monkeypatch, "index")
    assert run("cpu", 8) == "FAILED: see above."
    assert "the GPU could not serve it" in capsys.readouterr().out


def test_a_missing_library_is_named_and_a_run_that_compares_nothing_fails(tiny, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "structlog", None)
    only(monkeypatch, "embedder")
    assert "every comparison was skipped" in run("cpu", 8)
    assert "skipped  embedder: structlog is not installed" in capsys.readouterr().out


def test_it_fails_with_no_gpu():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = ["make", "gpu", f"PYTHON={sys.executable}", "ARGS="]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert "there is no GPU to check" in result.stderr
