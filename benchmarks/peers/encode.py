"""Prints how many texts a second sentence-transformers embeds. They come on standard input, as a JSON list."""

import json
import sys
import time

from benchmarks.peers.model import load

model, texts = load(*sys.argv[1:]), json.load(sys.stdin)
model.encode(texts[:8])
started = time.perf_counter()
model.encode(texts, normalize_embeddings=True)
print(len(texts) / (time.perf_counter() - started))
