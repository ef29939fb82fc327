"""Texts as long as real ones: queries of about 4 words and ads of about 18, from the demo's vocabulary."""

import random
import re

import numpy as np

from benchmarks import ROOT
from streamer.records.pairs import Pair

WORDS = sorted(set(re.findall(r"[a-z]+", (ROOT / "streamer/cli/demo/pairs.tsv").read_text(encoding="utf-8"))))


def text(seed, words):
    rng = random.Random(seed)
    return " ".join(rng.choices(WORDS, k=max(2, round(words * rng.lognormvariate(-0.08, 0.4)))))


def pair(query, ad):
    return {"query": text(f"query {query}", 4), "ad": {"title": text(f"ad {ad}", 18)}}


def distinct(count, name):
    return [{"event_id": f"{name}{n}", **pair(f"{name}{n}", f"{name}{n}")} for n in range(count)]


def plain_pairs(count):
    return [Pair(text(f"query {n}", 4), text(f"ad {n}", 18)) for n in range(count)]


def repeating(count, name):
    """Queries follow Zipf's law over 100,000. Each has 20 ads, which follow it too, from 50,000."""
    rng = np.random.default_rng(0)

    def zipf(size):
        weights = 1 / np.arange(1, size + 1)
        return rng.choice(size, count, p=weights / weights.sum()).tolist()

    drawn = enumerate(zip(zipf(100_000), zipf(20), strict=True))
    return [{"event_id": f"{name}{n}", **pair(query, (7 * query + ad) % 50_000)} for n, (query, ad) in drawn]


def labelled(events):
    return [event | {"label": ("relevant", "irrelevant")[n % 2]} for n, event in enumerate(events)]
