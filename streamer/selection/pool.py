"""The expert-labelled pairs that can be demonstrations.

Invariants:
- A member's slot is the log offset of its record. Slots only grow: a changed member leaves and comes back.
- Texts and vectors live in SQLite, and only the indexes and a cache in memory. An index may still name a slot that has
  left; it is simply not found.
- Callers hold `lock`, which also guards the connection.
"""

import random
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import orjson
from cachetools import FIFOCache

from streamer.checksums import checksum, verified
from streamer.events import LABELS, Label, Pair
from streamer.selection.index import VectorIndex, gpu_available
from streamer.selection.text import overlap
from streamer.vectors import Floats, joined, unpack

_CHUNK = 500  # read under the lock
_CACHED = 20_000
_COLUMNS = "slot, labeled_at_us, id, pair_hash, label, query, ad, overlap, vectors"
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS pool (
    slot INTEGER PRIMARY KEY, labeled_at_us INTEGER, id TEXT UNIQUE, pair_hash TEXT, label TEXT, query TEXT, ad TEXT,
    overlap REAL, vectors BLOB, crc INTEGER CHECK (crc = checksum({_COLUMNS})));
CREATE INDEX IF NOT EXISTS pool_by_pair ON pool (pair_hash, labeled_at_us);
CREATE INDEX IF NOT EXISTS pool_by_label ON pool (label);
"""


class Member(NamedTuple):
    slot: int
    labeled_at_us: int
    id: str
    pair_hash: str
    label: Label
    query: str
    ad: str
    overlap: float
    vectors: bytes

    @property
    def pair(self) -> Pair:
        return Pair(self.query, self.ad)


class Own(NamedTuple):
    """What marks a member as the very pair being labelled, which is never its own demonstration."""

    id: str
    pair_hash: str


def distinct(members: Iterable[Member], own: Own) -> list[Member]:
    """One member per pair, in the order given. Where labels disagree, the newest speaks."""
    by_pair: dict[str, Member] = {}
    for member in members:
        if member.id != own.id and member.pair_hash != own.pair_hash:
            rival = by_pair.setdefault(member.pair_hash, member)
            if (member.labeled_at_us, member.slot) > (rival.labeled_at_us, rival.slot):
                by_pair[member.pair_hash] = member
    return list(by_pair.values())


class Pool:
    def __init__(self, db: sqlite3.Connection, dimension: int) -> None:
        self.lock = threading.RLock()
        self.dimension = dimension
        self._db = db
        self._recent: FIFOCache[int, Member] = FIFOCache(_CACHED)
        db.executescript(_SCHEMA)
        self.sizes: Counter[Label] = Counter(dict(db.execute("SELECT label, count(*) FROM pool GROUP BY 1")))
        self.indexes = {label: VectorIndex.exact(dimension) for label in LABELS}

    def add(self, slot: int, labeled_at_us: int, event_id: str, pair: Pair, label: Label, vectors: bytes) -> None:
        """Searchable after the next `index_new`."""
        member = Member(slot, labeled_at_us, event_id, pair.hash, label, pair.query, pair.ad, overlap(pair), vectors)
        self._db.execute(f"INSERT INTO pool VALUES ({'?, ' * len(member)}?)", [*member, checksum(*member)])
        self.sizes[label] += 1

    def remove(self, event_id: str) -> None:
        for slot, label in self._db.execute("DELETE FROM pool WHERE id = ? RETURNING slot, label", [event_id]):
            self._recent.pop(slot, None)
            self.sizes[label] -= 1

    def index_new(self) -> None:
        for label, index in self.indexes.items():
            self.fill(index, label)

    def fill(self, index: VectorIndex, label: Label) -> None:
        """Add the members that `index` lacks. It takes the lock itself, and only to read each chunk."""
        while True:
            with self.lock:
                members = self.after(index.last_id, label, _CHUNK)
            if members:
                index.add([member.slot for member in members], joined(self.vectors(members)))
            if len(members) < _CHUNK:
                return

    def use(self, label: Label, index: VectorIndex) -> None:
        if gpu_available():
            index.move_to_gpu()
        with self.lock:
            self.fill(index, label)
            self.indexes[label] = index

    def vectors(self, members: Sequence[Member]) -> Floats:
        return unpack(b"".join(member.vectors for member in members)).reshape(-1, 2, self.dimension)

    def nearest(self, label: Label, targets: Floats, owns: Sequence[Own], count: int) -> list[list[Member]]:
        """For each target, `count` distinct members or as many as there are, nearest first."""
        index = self.indexes[label]
        lists = []
        for row, (slots, own) in enumerate(zip(index.search(targets, count + 2), owns, strict=True)):
            asked = count + 2
            while len(members := distinct(self.at(slots), own)) < count and len(slots) == asked:
                asked *= 4
                (slots,) = index.search(targets[row : row + 1], asked)
            lists.append(members[:count])
        return lists

    def at(self, slots: Sequence[int]) -> list[Member]:
        found = {slot: self._recent[slot] for slot in slots if slot in self._recent}
        if missing := [slot for slot in slots if slot not in found]:
            for member in self._where("slot IN (SELECT value FROM json_each(?))", orjson.dumps(missing).decode()):
                found[member.slot] = self._recent[member.slot] = member
        return [found[slot] for slot in slots if slot in found]

    def after(self, slot: int, label: Label, count: int) -> list[Member]:
        return self._where("label = ? AND slot > ? ORDER BY slot LIMIT ?", label, slot, count)

    def sample(self, label: Label, count: int, rng: random.Random) -> list[Member]:
        """`count` members at random, or all of them."""
        slots = self.indexes[label].ids
        drawn = count
        while True:
            members = self.at([slots[n] for n in rng.sample(range(len(slots)), min(drawn, len(slots)))])
            if len(members) >= count or drawn >= len(slots):
                return members[:count]
            drawn *= 2

    def find(self, pair_hash: str) -> Member | None:
        """The most recently labelled member that is this very pair."""
        return next(iter(self._where("pair_hash = ? ORDER BY labeled_at_us DESC, slot DESC LIMIT 1", pair_hash)), None)

    def _where(self, condition: str, *values: object) -> list[Member]:
        return list(map(Member._make, verified(self._db, f"SELECT * FROM pool WHERE {condition}", *values)))
