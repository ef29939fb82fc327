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
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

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
from streamer.learning.reward_sums import RewardSums
from streamer.learning.updates import Update, read_update
from streamer.selection.features import Features
from streamer.selection.index import gpu_number
from streamer.selection.pool import Pool
from streamer.selection.ridge import Fit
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
        self.voice = voice(settings.llm.model_name, wording_for(settings).version)
        self._checkpoint = Checkpoint(folder, Header(topic_id=topic_id, generation=generation))
        self._db = self._checkpoint.db
        self.offset = self._checkpoint.header.offset
        self.tallies = Counter(self._checkpoint.header.tallies)
        self.pool = Pool(self._db, dimension, gpu_number(settings.embedder.device))
        self.upkeep = IndexUpkeep(self.pool, folder)
        self._features = Features(dimension)
        self._sums = RewardSums(self._features.size, self.voice)
        self._restore_sums()
        self._learned = False
        for _ in verified(self._db, f"SELECT * {_LATEST_JUDGED}", settings.calibration.window):
            pass  # once, since a refit reads only one column of them
        self.model = self._fit()

    def _restore_sums(self) -> None:
        saved, same_voice = self._checkpoint.sums(), self.last_checkpoint.voice == self.voice
        self._sums_changed = not (saved and same_voice)
        if saved:
            self._sums.load(saved, with_own=same_voice)
        if saved and not same_voice:
            version = wording_for(self._settings).version.encode()
            rows = verified(self._db, "SELECT * FROM records WHERE instr(body, ?)", version)
            lessons = ((lesson, 1) for *_, body in rows if (lesson := reward.lesson(read_update(body))))
            while batch := list(islice(lessons, 1_000)):
                self._sums.add(batch, own_only=True)
        if self._sums_changed:
            self.checkpoint()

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
            self._sums.add(lessons)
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
        now = {"offset": self.offset, "tallies": dict(self.tallies), "voice": self.voice, "written_at": time.time()}
        sums = self._sums.to_bytes() if self._sums_changed else None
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

    def no_longer_waiting(self, limit: int) -> list[str]:
        """Keys whose decision waited for a demonstration that has since come."""
        with self.pool.lock:
            return [
                key
                for (key,) in self._db.execute("SELECT id FROM waiting WHERE demonstration IS NULL LIMIT ?", [limit])
            ]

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
        features, awaited = (update.trial.features, update.trial.awaited) if update.trial else (None, None)
        whole = (
            update.event_id == entry.key
            and len(update.vectors or b"") == (4 * self.pool.dimension if update.pair else 0)
            and (not awaited or 0 <= awaited.missing < len(awaited.demonstrations))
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
        self._db.execute("DELETE FROM waiting WHERE id = ?", [key])
        self.pool.remove(key)
        return read_update(rows[0][-1])

    def _insert(self, slot: int, update: Update) -> None:
        judged = reward.judged(update)
        outcome = orjson.dumps(judged, default=tuple).decode() if judged else None
        row = slot, update.event_id, outcome, update.model_copy(update={"vectors": None}).to_json()
        self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", [*row, checksum(*row)])
        if awaited := update.trial and update.trial.awaited:
            missing = awaited.demonstrations[awaited.missing]
            self._db.execute("INSERT INTO waiting VALUES (?, ?, ?)", [update.event_id, missing.id, missing.pair_hash])
        self._db.executemany(
            "UPDATE waiting SET demonstration = NULL WHERE demonstration = ? AND pair_hash = ?",
            [(update.event_id, pair.hash) for pair in update.known_pairs],
        )
        label, version = update.judgment.label, update.judgment.version
        if label and update.pair and update.vectors:
            self.pool.add(slot, version.labeled_at_us, update.event_id, update.pair, label, update.vectors)

    def _fit(self) -> Model:
        with self.pool.lock:
            rows = self._db.execute(f"SELECT outcome {_LATEST_JUDGED}", [self._settings.calibration.window]).fetchall()
        parsed = (orjson.loads(row) for (row,) in reversed(rows))
        judged = [(Outcome(*outcome), Verdict(*verdict)) for outcome, verdict in parsed]
        sampled = [outcome for outcome, verdict in judged if verdict.review != "uncertain"]
        # The figures are this LLM and prompt's own, with the decisions that needed no call since it took over.
        since = dropwhile(lambda one: one[0].voice != self.voice, judged)
        sums = self._sums.weighted(self._features.intercept)
        return Model(
            version=self.offset,
            fit=self._features.fit(sums, self.tallies["rewarded"], self._settings.bandit),
            calibrator=Calibrator.fit([outcome for outcome, _ in judged], sampled, self.voice, self._settings),
            comparison=control.Comparison.of(self.tallies),
            quality=Quality.of([verdict for outcome, verdict in since if outcome.voice in (self.voice, None)]),
            digest=int(hashlib.sha256(sums.data).hexdigest()[:12], 16),
            tallies=self.tallies.copy(),
            pool_sizes=self.pool.sizes.copy(),
        )
