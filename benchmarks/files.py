"""`streamer label`, with the stub LLM that the worker's benchmarks use."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import chain, product
from pathlib import Path

import psutil

from benchmarks.rig import LONG_TAIL, POOL, Stopwatch, stub_llm
from benchmarks.traffic import distinct, pair, repeating
from streamer.files.columns import Columns
from streamer.files.writing import write_table
from tests.support.cluster import ROOT, variables
from tests.support.waiting import until


@contextmanager
def labelling(url, events, module="streamer", out="out.csv", **settings):
    with tempfile.TemporaryDirectory(prefix="streamer-bench-") as name:
        for file, rows in (("judged.csv", POOL), ("pairs.csv", events)):
            with (Path(name) / file).open("w", newline="") as text:
                cells = ((row["query"], row["ad"]["title"], row.get("label")) for row in rows)
                csv.writer(text).writerows(chain([("query", "title", "label")], cells))
        paths = Path(name) / "pairs.csv", "--labels", Path(name) / "judged.csv", "--out", Path(name) / out
        environment = os.environ | variables({"llm__base_url": url, "rehearsal__labels": 256} | settings)
        command = [sys.executable, "-m", module, "label", *paths]
        with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                process.kill()


def label_speed(events: int = 12_288, seconds: float = 40):
    """Rows a second with an instant LLM, from the rehearsal's end to the exit; and the share of slots kept busy."""
    for kind in (distinct, repeating):
        with stub_llm() as llm, labelling(llm.url, kind(events, "e")) as process:
            until(lambda: llm.totals()["calls"] >= 256)
            with Stopwatch() as watch:
                assert process.wait() == 0
            yield {"texts": kind.__name__, "rows_a_second": events / watch.seconds}
    with stub_llm(0.4, LONG_TAIL) as llm, labelling(llm.url, distinct(events, "e")):
        until(lambda: llm.totals()["calls"] >= 500)
        yield {"slots": 32, "busy": llm.load(seconds)[1] / 32}


def label_memory(sizes: str = "100000,1000000", distinct_share: float = 0.1, out: str = "out.csv"):
    """The peak, with the toy embedder."""
    for size in map(int, sizes.split(",")):
        events = (pair(n % 5_000, n % round(distinct_share * size)) for n in range(size))
        with stub_llm() as llm, labelling(llm.url, events, "tests.support.toy", out) as process, Stopwatch() as watch:
            peak = peak_memory(process)
        yield {"rows": size, "peak_mb": peak / 1e6, "seconds": watch.seconds}


def reading(sizes: str = "100000,1000000", suffixes: str = ".csv,.jsonl,.json,.parquet,.xlsx"):
    """The time and the peak memory of `label --dry-run`, which reads every row, in each format."""
    for suffix, size in product(suffixes.split(","), map(int, sizes.split(","))):
        with tempfile.TemporaryDirectory(prefix="streamer-bench-") as folder:
            events = (pair(n % 5_000, n) for n in range(size))
            rows = ({"query": one["query"], "title": one["ad"]["title"], "clicks": n} for n, one in enumerate(events))
            path = Path(folder) / f"pairs{suffix}"
            write_table(path, Columns({"query": {str}, "title": {str}, "clicks": {int}}), rows)
            command = [sys.executable, "-m", "streamer", "label", path, "--out", Path(folder) / "out.csv", "--dry-run"]
            before = sum(os.times()[2:4])  # of the children that have ended
            with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                peak = peak_memory(process)
        yield {"format": suffix, "rows": size, "peak_mb": peak / 1e6, "cpu_seconds": sum(os.times()[2:4]) - before}


def peak_memory(process):
    """Wait for a process, and return the most memory that it and its children held at once."""
    peak = 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            peak = max(peak, sum(one.memory_info().rss for one in (parent, *parent.children())))
        time.sleep(0.1)
    assert process.returncode == 0
    return peak
