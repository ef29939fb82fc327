"""Lexical matching that needs no language setting."""

import re

from streamer.records.pairs import Pair, normalise

# Thai, kana, Han and Hangul are written without spaces, or in blocks: their unit is two characters.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_RUNS = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")


def _windows(text: str, width: int) -> list[str]:
    return [text[start : start + width] for start in range(max(1, len(text) - width + 1))]


def terms(text: str) -> list[str]:
    found: list[str] = []
    for unspaced, word in _RUNS.findall(normalise(text)):
        found += [word] if word else _windows(unspaced, 2)
    return found


def overlap(pair: Pair) -> float:
    """The share of the query's fragments found in the ad. Fragments forgive plurals, typos and compounds."""
    fragments: set[str] = set()
    for unspaced, word in _RUNS.findall(normalise(pair.plain.query)):
        fragments.update(_windows(f" {word} ", 3) if word else _windows(unspaced, 2))
    ad = f" {' '.join(unspaced or word for unspaced, word in _RUNS.findall(normalise(pair.plain.ad)))} "
    return sum(fragment in ad for fragment in fragments) / max(1, len(fragments))
