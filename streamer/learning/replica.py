"""The model as a function of the log.

Invariants:
- Applying a record replaces whatever its key contributed. So the state depends only on the last record of each
  key: not on what was seen twice, or never seen because of compaction.
- One thread applies, refits and checkpoints. Others read under `pool.lock`, or take `model`, which is immutable.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import structlog

from streamer.checksums import checksum, verified
from streamer.errors import Stop
from streamer.events import Label
from streamer.labeling.calibration import Calibrator, Outcome, voice
from streamer.labeling.prompt import wording_for
from streamer.learning import control, reward
from streamer.learning.checkpoint import Checkpoint, Header
from streamer.learning.quality import Quality, Verdict
from streamer.learning.updates import Update, read_update
from streamer.selection.features import Features
from streamer.selection.pool import Pool
from streamer.selection.ridge import Fit, Ridge
from streamer.selection.upkeep import IndexUpkeep
from streamer.settings import Settings

log = structlog.get_logger()

_LATEST_JUDGED = "FROM records WHERE outcome IS NOT NULL ORDER BY slot DESC LIMIT ?"


class Entry(NamedTuple):
    offset: int
    key: str
    value: bytes | None


@dataclass(frozen=True)
class Model:
    version: int  # the offset of the log that it reflects
    fit: Fit
    calibrator: Calibrator
    comparison: control.Comparison
    quality: Quality
    digest: int  # of the exact sums behind θ, and small enough to be a metric
    tallies: Counter[str]
    pool_sizes: Counter[Label]


class Replica:
    def __init__(
        self, settings: Settings, dimension: int, generation: str, topic_id: str = "", folder: Path | None = None
    ) -> None:
        self.generation = generation
        self._settings = settings
        self._voice = voice(settings.llm.model_name, wording_for(settings).version)
        self._checkpoint = Checkpoint(folder, Header(topic_id=topic_id, generation=generation))
        self._db = self._checkpoint.db
        self.offset = self._checkpoint.header.offset
        self.tallies = Counter(self._checkpoint.header.tallies)
        self.pool = Pool(self._db, dimension)
        self.upkeep = IndexUpkeep(self.pool, folder)
        self._features = Features(dimension)
        self._ridge = Ridge(self._features.size)
        sums = self._checkpoint.sums()
        self._sums_changed = not sums
        if sums:
            self._ridge.sums += np.frombuffer(sums).reshape(self._ridge.sums.shape)
        else:
            self.checkpoint()
        self._learned = False
        for _ in verified(self._db, f"SELECT * {_LATEST_JUDGED}", settings.calibration.window):
            pass  # once, since a refit reads only one column of them
        self.model = self._fit()

    @property
    def last_checkpoint(self) -> Header:
        return self._checkpoint.header

    def apply(self, entries: Iterable[Entry]) -> int:
        """Returns how many were malformed."""
        lessons: list[tuple[reward.Lesson, int]] = []
        refused = 0
        with self.pool.lock:
            for entry in entries:
                if entry.offset < self.offset:
                    continue
                new = self._read(entry)
                refused += entry.value is not None and not new
                for record, direction in ((self._remove(entry.key), -1), (new, 1)):
                    if record:
                        counted = ["records", *reward.tallies(record), *control.tallies(record)]
                        self.tallies.update(dict.fromkeys(counted, direction))
                        self._learned |= record.trial is not None
                        lessons += [(taught, direction)] if (taught := reward.lesson(record)) else []
                if new:
                    self._insert(entry.offset, new)
                self.offset = entry.offset + 1
            self.pool.index_new()
        if lessons:
            rows, rewards, directions = zip(*((*taught, direction) for taught, direction in lessons), strict=True)
            self._ridge.add(np.array(rows), np.array(rewards), np.array(directions))
            self._sums_changed = True
        return refused

    def skip_to(self, offset: int) -> None:
        """Pass offsets that hold no record: transaction markers, and aborted or compacted records."""
        self.offset = max(self.offset, offset)

    def refit(self) -> None:
        counts: dict[str, Any] = {"tallies": self.tallies.copy(), "pool_sizes": self.pool.sizes.copy()}
        self.model = self._fit() if self._learned else replace(self.model, version=self.offset, **counts)
        self._learned = False

    def checkpoint(self) -> None:
        now = {"offset": self.offset, "tallies": dict(self.tallies), "written_at": time.time()}
        sums = self._ridge.sums.tobytes() if self._sums_changed else None
        with self.pool.lock:
            self._checkpoint.commit(self.last_checkpoint.model_copy(update=now), sums)
        self._checkpoint.settle()
        self._sums_changed = False

    def close(self) -> None:
        with self.pool.lock:
            self._db.close()

    def records(self, keys: Collection[str]) -> dict[str, Update]:
        """The records of those keys that have one, less their vectors, which the pool keeps."""
        query = "SELECT * FROM records WHERE id IN (SELECT value FROM json_each(?))"
        with self.pool.lock:
            rows = list(verified(self._db, query, orjson.dumps(list(keys)).decode()))
        return {key: read_update(body) for _, key, _, body in rows}

    def _read(self, entry: Entry) -> Update | None:
        """An unusable record empties its key, as it would for a replica that compaction left nothing else."""
        if entry.value is None:
            return None
        try:
            update = read_update(entry.value)
        except ValueError:
            return self._refuse(entry)
        if update.generation != self.generation:
            raise Stop(
                f"model-updates was built with another embedder (generation {update.generation}; this worker's is "
                f"{self.generation}). Restore the embedder settings, or run `streamer migrate` with the new ones."
            )
        features = update.trial.features if update.trial else None
        whole = (
            update.event_id == entry.key
            and len(update.vectors or b"") == (4 * self.pool.dimension if update.pair else 0)
            and (features is None or len(features) == 2 * self._features.size)
        )
        return update if whole else self._refuse(entry)

    def _refuse(self, entry: Entry) -> Update | None:
        log.error("refusing a malformed record of model-updates", offset=entry.offset)
        return None

    def _remove(self, key: str) -> Update | None:
        rows = list(verified(self._db, "DELETE FROM records WHERE id = ? RETURNING *", key))
        if not rows:
            return None
        self.pool.remove(key)
        return read_update(rows[0][-1])

    def _insert(self, slot: int, update: Update) -> None:
        judged = reward.judged(update)
        outcome = orjson.dumps(judged, default=tuple).decode() if judged else None
        row = slot, update.event_id, outcome, update.model_copy(update={"vectors": None}).to_json()
        self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", [*row, checksum(*row)])
        label, version = update.judgment.label, update.judgment.version
        if label and update.pair and update.vectors:
            self.pool.add(slot, version.labeled_at_us, update.event_id, update.pair, label, update.vectors)

    def _fit(self) -> Model:
        with self.pool.lock:
            rows = self._db.execute(f"SELECT outcome {_LATEST_JUDGED}", [self._settings.calibration.window]).fetchall()
        judged = [orjson.loads(row) for (row,) in reversed(rows)]
        return Model(
            version=self.offset,
            fit=self._features.fit(self._ridge.sums, self.tallies["rewarded"], self._settings.bandit),
            calibrator=Calibrator.fit([Outcome(*outcome) for outcome, _ in judged], self._voice, self._settings),
            comparison=control.Comparison.of(self.tallies),
            quality=Quality.of([Verdict(*verdict) for _, verdict in judged]),
            digest=int(hashlib.sha256(self._ridge.sums.data).hexdigest()[:12], 16),
            tallies=self.tallies.copy(),
            pool_sizes=self.pool.sizes.copy(),
        )
