"""The embedder alone, beside sentence-transformers on the same device: a GPU if there is one."""

import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.rig import PEER_PYTHON, Stopwatch, peer_precisions
from benchmarks.traffic import distinct
from streamer.embedding.embedder import make_embedder
from streamer.records.events import Event
from streamer.settings.sections import EmbedderSettings
from tests.support.cluster import ROOT

_BATCH = 128  # as in the worker


def large_bert(folder):
    """The published size. Random weights take as long as trained ones."""
    from transformers import AutoTokenizer, BertConfig, BertModel

    shape = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    BertModel(BertConfig(**shape)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(EmbedderSettings().model).save_pretrained(folder)
    return str(folder)


def embedding(pairs: int = 2_048):
    """Pairs a second with MiniLM, and with a 24-layer BERT on a sixteenth as many. Give a GPU 50,000 or more."""
    with tempfile.TemporaryDirectory(prefix="streamer-bench-") as name:
        models = {"MiniLM": (EmbedderSettings().model, pairs), "BERT-24": (large_bert(Path(name)), pairs // 16)}
        for title, (model, count) in models.items():
            warm_up, timed = ([Event(**e).pair for e in distinct(n, kind)] for n, kind in ((8, "warm"), (count, "e")))
            embedder = make_embedder(EmbedderSettings(model=model))
            embedder.embed(warm_up)
            with Stopwatch() as ours:
                for first in range(0, count, _BATCH):
                    embedder.embed(timed[first : first + _BATCH])
            texts = json.dumps([f"{pair.query} {pair.ad}" for pair in timed])
            command = [PEER_PYTHON, "-m", "benchmarks.peers.encode", model]
            theirs = {
                f"peer_{precision}": float(
                    subprocess.check_output([*command, precision], input=texts, text=True, cwd=ROOT)
                )
                for precision in peer_precisions(embedder.device)
            }
            where = {"device": embedder.device.type, "precision": embedder.precision}
            yield {"model": title, **where, "streamer": count / ours.seconds, **theirs}
