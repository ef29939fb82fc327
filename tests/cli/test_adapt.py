import random
import re

import pytest
import torch
from transformers import AutoModel, AutoTokenizer, BertConfig
from typer.testing import CliRunner

from streamer.cli.app import app
from streamer.embedding.encoder import Encoder
from streamer.errors import Stop
from streamer.settings.sections import EmbedderSettings

JARGON = {"red": "seven", "blue": "window", "green": "river", "black": "music", "white": "table", "gold": "paper"}


def test_it_learns_a_shops_own_words_and_saves_a_new_embedder(tmp_path, monkeypatch):
    tokenizer, old, new = AutoTokenizer.from_pretrained(EmbedderSettings().model), tmp_path / "old", tmp_path / "new"
    tiny = BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    torch.manual_seed(0)
    AutoModel.from_config(tiny).save_pretrained(old)
    tokenizer.save_pretrained(old)
    monkeypatch.setenv("STREAMER_EMBEDDER__MODEL", str(old))
    monkeypatch.setenv("STREAMER_EMBEDDER__POOLING", "cls")
    rng, words = random.Random(0), list(JARGON)
    served = [f"{word} {n},{JARGON[word]}" for n, word in enumerate(rng.choices(words, k=400))]
    judged = [f"{a},{JARGON[b]},{'relevant' if a == b else 'irrelevant'}" for a in words for b in words]
    (tmp_path / "served.csv").write_text("\n".join(["query,title", *served]))
    (tmp_path / "judged.csv").write_text("\n".join(["query,title,label", *judged]))

    options = ["--out", new, "--labels", tmp_path / "judged.csv", "--epochs", 15, "--learning-rate", 5e-3]
    command = ["adapt-encoder", *map(str, [tmp_path / "served.csv", *options])]
    output = CliRunner().invoke(app, command, catch_exceptions=False).output
    rank_before, rank_after, auc_before, auc_after = map(float, re.findall(r" (\d\.\d{3})", output))
    assert rank_after > max(0.9, rank_before)
    assert auc_after > max(0.9, auc_before)
    assert Encoder(EmbedderSettings(model=str(new))).pooling == "cls"
    with pytest.raises(Stop, match="not empty"):
        CliRunner().invoke(app, command, catch_exceptions=False)
