import io
import zipfile

import numpy as np
import pytest

from streamer.errors import Stop
from streamer.records.pairs import Pair
from streamer.settings import Settings
from streamer.student.network import Example, make_architecture

TINY = Settings(student={"model": "cross-encoder/ms-marco-TinyBERT-L2-v2"}, scale={"relevant": [1], "irrelevant": [0]})


def test_it_learns_a_rule_and_its_weights_load_in_transformers(tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    # Against all that the pretrained model believes: only green things are relevant.
    pairs = [Pair(f"red lamp {n}", f"{('red', 'green')[n % 2]} lamp, size {n}") for n in range(1_000)]
    architecture = make_architecture(TINY)
    weights = architecture.train(
        [Example(pair, n % 2, 1, (n % 2, 1 - n % 2)) for n, pair in enumerate(pairs[:960])], lambda *_: None
    )
    logits = architecture.load(weights).logits(pairs[960:])
    assert list(logits[:, 0] > 0) == list(logits[:, 1] > logits[:, 2]) == [False, True] * 20

    zipfile.ZipFile(io.BytesIO(weights)).extractall(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".json", ".safetensors", ".txt"}
    model, tokenizer = (kind.from_pretrained(tmp_path) for kind in (AutoModelForSequenceClassification, AutoTokenizer))
    inputs = tokenizer([p.query for p in pairs[960:]], [p.ad for p in pairs[960:]], padding=True, return_tensors="pt")
    assert model.dtype == torch.float32
    assert np.abs(model(**inputs).logits.detach().numpy() - logits).max() < 0.3


def test_a_model_that_cannot_be_had_is_named(tmp_path):
    with pytest.raises(Stop, match=r"student\.model: cannot load"):
        make_architecture(Settings(student={"model": str(tmp_path)})).fetch()
