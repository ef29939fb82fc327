"""Lexical retrieval by SQLite's BM25, which takes new members one at a time."""

import sqlite3

from streamer.evidence.lexical import terms
from streamer.evidence.neighbourhood import Neighbourhood
from streamer.evidence.pool import Member, Pool, key_of
from streamer.records.pairs import LABELS, Pair
from streamer.selection.policy import Belief, Pick, topped_up

_MAX_TERMS = 64


class Bm25:
    def __init__(self, pool: Pool, per_label: int) -> None:
        self._pool = pool
        self._per_label = per_label
        self._indexed = dict.fromkeys(LABELS, -1)
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute("CREATE VIRTUAL TABLE texts USING fts5(words, label UNINDEXED)")
        self._index_new()

    def select(self, neighbourhood: Neighbourhood, belief: Belief) -> list[Pick]:
        self._index_new()
        # Terms hold only letters and digits, so quoting makes them plain text to FTS5.
        words = list(dict.fromkeys(_terms(neighbourhood.pair)))[:_MAX_TERMS]
        match = " OR ".join(f'"{word}"' for word in words) or '""'
        found: dict[Member, float] = {}
        for label in LABELS:
            query = "SELECT rowid, -rank FROM texts(?) WHERE label = ? ORDER BY rank LIMIT ?"
            scores = dict(self._db.execute(query, [match, label, 4 * self._per_label + 8]))
            found |= {member: scores[key_of(member.pair_hash)] for member in self._pool.at(list(scores), label)}
        return topped_up(found, neighbourhood, self._per_label)

    def _index_new(self) -> None:
        for label in LABELS:
            while members := self._pool.after(self._indexed[label], label, 1_000):
                rows = [(key_of(member.pair_hash), " ".join(_terms(member.pair)), label) for member in members]
                self._db.executemany("REPLACE INTO texts (rowid, words, label) VALUES (?, ?, ?)", rows)
                self._indexed[label] = members[-1].slot


def _terms(pair: Pair) -> list[str]:
    return terms(f"{pair.plain.query} {pair.plain.ad}")
