"""The expert-labelled pairs that can be demonstrations.

Invariants:
- A member's slot is the log offset of its record. Slots only grow: a changed member leaves and comes back.
- An index names pairs, not members, so it has one entry however often a pair is labelled. Of a pair's members the
  most recently labelled speaks for it.
- Texts and vectors live in SQLite, and only the indexes and a cache in memory. An index may still name a pair that has
  left, or changed its label; it is simply not found.
- Callers hold `lock`, which also guards the connection.
"""

import random
import sqlite3
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import orjson
from cachetools import FIFOCache

from streamer.checksums import checksum, verified
from streamer.events import LABELS, Label, Pair
from streamer.selection.index import VectorIndex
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
_NEWEST_OF_EACH = """slot IN (
    SELECT (SELECT slot FROM pool WHERE pair_hash = value ORDER BY labeled_at_us DESC, slot DESC LIMIT 1)
    FROM json_each(?))"""


def key_of(pair_hash: str) -> int:
    """The hash as a signed integer, which is a pair's id in an index."""
    return int.from_bytes(bytes.fromhex(pair_hash), signed=True)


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
    """What a pair may not be shown: itself under any id, and pairs that have been set aside."""

    id: str
    pair_hash: str
    set_aside: Collection[str] = ()

    def allows(self, member: Member) -> bool:
        return member.id != self.id and member.pair_hash != self.pair_hash and member.pair_hash not in self.set_aside


def distinct(members: Iterable[Member], own: Own) -> list[Member]:
    """One member per pair, in the order given. Where labels disagree, the newest speaks."""
    by_pair: dict[str, Member] = {}
    for member in filter(own.allows, members):
        rival = by_pair.setdefault(member.pair_hash, member)
        if (member.labeled_at_us, member.slot) > (rival.labeled_at_us, rival.slot):
            by_pair[member.pair_hash] = member
    return list(by_pair.values())


class Pool:
    def __init__(self, db: sqlite3.Connection, dimension: int, gpu: int | None = None) -> None:
        self._gpu = gpu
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
        self._recent.pop(key_of(pair.hash), None)
        self.sizes[label] += 1

    def remove(self, event_id: str) -> None:
        for pair_hash, label in self._db.execute(
            "DELETE FROM pool WHERE id = ? RETURNING pair_hash, label", [event_id]
        ):
            self._recent.pop(key_of(pair_hash), None)
            self.sizes[label] -= 1

    def index_new(self) -> None:
        for label, index in self.indexes.items():
            self.fill(index, label)

    def fill(self, index: VectorIndex, label: Label) -> None:
        """Add the members that `index` lacks. It takes the lock itself, and only to read each chunk."""
        while True:
            with self.lock:
                members = self.after(index.version, label, _CHUNK)
            if new := {key: member for member in members if (key := key_of(member.pair_hash)) not in index}:
                index.add(list(new), joined(self.vectors(list(new.values()))))
            if members:
                index.version = members[-1].slot
            if len(members) < _CHUNK:
                return

    def use(self, label: Label, index: VectorIndex) -> None:
        if self._gpu is not None:
            index.move_to_gpu(self._gpu)
        with self.lock:
            self.fill(index, label)
            self.indexes[label] = index

    def vectors(self, members: Sequence[Member]) -> Floats:
        return unpack(b"".join(member.vectors for member in members)).reshape(-1, 2, self.dimension)

    def nearest(self, label: Label, targets: Floats, owns: Sequence[Own], count: int) -> list[list[Member]]:
        """For each target, `count` distinct members or as many as there are, nearest first."""
        index = self.indexes[label]
        lists = []
        for row, (keys, own) in enumerate(zip(index.search(targets, count + 2), owns, strict=True)):
            asked = count + 2
            while len(members := list(filter(own.allows, self.at(keys, label)))) < count and len(keys) == asked:
                asked *= 4
                (keys,) = index.search(targets[row : row + 1], asked)
            lists.append(members[:count])
        return lists

    def at(self, keys: Sequence[int], label: Label) -> list[Member]:
        """The members that speak for these pairs, where they have this label."""
        found = {key: self._recent[key] for key in keys if key in self._recent}
        if missing := [key.to_bytes(8, signed=True).hex() for key in keys if key not in found]:
            for member in self._where(_NEWEST_OF_EACH, orjson.dumps(missing).decode()):
                key = key_of(member.pair_hash)
                found[key] = self._recent[key] = member
        return [found[key] for key in keys if key in found and found[key].label == label]

    def after(self, slot: int, label: Label, count: int) -> list[Member]:
        return self._where("label = ? AND slot > ? ORDER BY slot LIMIT ?", label, slot, count)

    def sample(self, label: Label, count: int, rng: random.Random) -> list[Member]:
        """`count` members at random, or all of them."""
        keys = self.indexes[label].ids
        drawn = count
        while True:
            members = self.at([keys[n] for n in rng.sample(range(len(keys)), min(drawn, len(keys)))], label)
            if len(members) >= count or drawn >= len(keys):
                return members[:count]
            drawn *= 2

    def find(self, pair_hash: str) -> Member | None:
        """The most recently labelled member that is this very pair."""
        return next(iter(self._where("pair_hash = ? ORDER BY labeled_at_us DESC, slot DESC LIMIT 1", pair_hash)), None)

    def _where(self, condition: str, *values: object) -> list[Member]:
        return list(map(Member._make, verified(self._db, f"SELECT * FROM pool WHERE {condition}", *values)))
