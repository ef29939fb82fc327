"""Prints how many seconds sentence-transformers takes to embed some texts, for each precision and batch size.

The job comes on standard input, and the timings go to standard output, both as JSON.
"""

import json
import sys
import time

import torch
import transformers

from benchmarks.peers.model import load


def seconds(model, texts, batch_size):
    started = time.perf_counter()
    model.encode(texts, batch_size=batch_size, normalize_embeddings=True)
    return time.perf_counter() - started


transformers.logging.disable_progress_bar()
job = json.load(sys.stdin)
timings = []
for precision in job["precisions"]:
    model = load(job["model"], precision, job["device"])
    for batch_size in job["batch_sizes"]:
        try:
            best = min(seconds(model, job["texts"], batch_size) for _ in range(job["passes"]))
        except torch.OutOfMemoryError:
            continue
        timings.append({"precision": precision, "batch_size": batch_size, "seconds": best})
print(json.dumps(timings))
