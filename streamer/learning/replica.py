"""The model as a function of the log.

Invariants:
- Applying a record replaces whatever its key contributed. So the state depends only on the last record of each
  key: not on what was seen twice, or never seen because of compaction.
- One thread applies, refits and checkpoints. Others read `pool` and `records`, or take `model`, which is immutable.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import structlog

from streamer.errors import Stop
from streamer.evidence.calibration import Calibrator
from streamer.evidence.index import gpu_number
from streamer.evidence.index_builder import IndexBuilder
from streamer.evidence.pool import Member, Pool
from streamer.learning import control, reward
from streamer.learning.checkpoint import Checkpoint, Header
from streamer.learning.judging import judge_tallies, meaning_of, resolved
from streamer.learning.quality import Quality
from streamer.learning.record_store import RecordStore
from streamer.learning.rehearsal_store import RehearsalStore
from streamer.learning.reward_sums import RewardSums
from streamer.learning.updates import Update, read_update
from streamer.llm.prompt import prompt_key_for, wording_for
from streamer.records.pairs import Label
from streamer.selection.features import Features
from streamer.selection.ridge import Fit
from streamer.settings import Settings

log = structlog.get_logger()


class Entry(NamedTuple):
    offset: int
    key: str
    value: bytes | None


@dataclass(frozen=True)
class Model:
    generation: str
    version: int  # the offset of the log that it reflects
    fit: Fit
    calibrator: Calibrator
    comparison: control.Comparison
    quality: Quality
    digest: int  # of the exact sums behind θ, and small enough to be a metric
    tallies: Counter[str]
    pool_sizes: Counter[Label]
    real_outcomes: Counter[str | None]  # of a fair sample of labelled decisions, by prompt key

    @property
    def is_calibrated(self) -> bool:
        return self.calibrator.with_llm is not None


class Replica:
    def __init__(
        self, settings: Settings, dimension: int, generation: str, topic_id: str = "", folder: Path | None = None
    ) -> None:
        self.generation = generation
        self.settings = settings
        self.prompt_key = prompt_key_for(settings)
        self._checkpoint = Checkpoint(
            folder, Header(topic_id=topic_id, generation=generation, meaning=meaning_of(settings))
        )
        self.offset = self._checkpoint.header.offset
        self.tallies = Counter(self._checkpoint.header.tallies)
        self.records = RecordStore(self._checkpoint.db, settings.calibration.window)
        self.rehearsals = RehearsalStore(self._checkpoint.db)
        self.pool = Pool(self._checkpoint.db, dimension, gpu_number(settings.embedder.device))
        if self.offset and not self.last_checkpoint.prompt_key:
            self._migrate_pool()
        if self.offset and not self.last_checkpoint.counts_judges:
            for record in chain.from_iterable(self.records.containing("{")):
                self._count(judge_tallies(record, settings.scale), 1)
        self.index_builder = IndexBuilder(self.pool, folder)
        self._features = Features(dimension)
        self._sums = RewardSums(self._features.size, self.prompt_key)
        self._restore_sums()
        self._learned = False
        self.model = self._fit()

    def _migrate_pool(self) -> None:
        """From format 1, so that it equals a pool that is rebuilt from the log."""
        for key in self.records.read_differently_in_format_1():
            if member := self.pool.get(key):
                record = self.records.get([key])[key].model_copy(update={"vectors": member.vectors})
                self.pool.replace(key, _member(member.slot, record))

    def _restore_sums(self) -> None:
        saved, same_prompt = self._checkpoint.sums(), self.last_checkpoint.prompt_key == self.prompt_key
        self._sums_changed = not (saved and same_prompt)
        if saved:
            self._sums.load(saved, with_own=same_prompt)
        if saved and not same_prompt:
            for records in self.records.containing(wording_for(self.settings).version):
                self._sums.add([(row, 1) for record in records for row in reward.reward_rows(record)], own_only=True)
        if self._sums_changed:
            self.checkpoint()

    @property
    def last_checkpoint(self) -> Header:
        return self._checkpoint.header

    def apply(self, entries: Iterable[Entry]) -> int:
        """Returns how many were malformed."""
        reward_rows: list[tuple[reward.RewardRow, int]] = []
        refused = 0
        for entry in entries:
            if entry.offset < self.offset:
                continue
            new = self._read(entry)
            refused += entry.value is not None and not new
            for record, direction in ((self.records.replace(entry.key, entry.offset, new), -1), (new, 1)):
                if record:
                    counted = ["records", *reward.tallies(record), *control.tallies(record)]
                    self._count(
                        [*dict.fromkeys(counted, 1).items(), *judge_tallies(record, self.settings.scale)], direction
                    )
                    self._learned |= bool(record.trial or record.rehearsal)
                    reward_rows += [(row, direction) for row in reward.reward_rows(record)]
            self.rehearsals.replace(entry.key, new)
            self.pool.replace(entry.key, _member(entry.offset, new) if new else None)
            self.offset = entry.offset + 1
        self.pool.index_new()
        if reward_rows:
            self._sums.add(reward_rows)
            self._sums_changed = True
        return refused

    def _count(self, counts: Iterable[tuple[str, int]], direction: int) -> None:
        for name, count in counts:
            self.tallies[name] += direction * count

    def skip_to(self, offset: int) -> None:
        """Pass offsets that hold no record: transaction markers, and aborted or compacted records."""
        self.offset = max(self.offset, offset)

    def refit(self) -> None:
        counts: dict[str, Any] = {"tallies": self.tallies.copy(), "pool_sizes": self.pool.sizes}
        self.model = self._fit() if self._learned else replace(self.model, version=self.offset, **counts)
        self._learned = False

    def checkpoint(self) -> None:
        now = {
            "offset": self.offset,
            "tallies": dict(self.tallies),
            "prompt_key": self.prompt_key,
            "counts_judges": True,
            "written_at": time.time(),
        }
        sums = self._sums.to_bytes() if self._sums_changed else None
        self._checkpoint.commit(self.last_checkpoint.model_copy(update=now), sums)
        self._sums_changed = False

    def close(self) -> None:
        self._checkpoint.db.close()

    def _read(self, entry: Entry) -> Update | None:
        """An unusable record empties its key: after compaction, a new replica would see no earlier one either."""
        if entry.value is None:
            return None
        try:
            update = resolved(read_update(entry.value), self.settings)
        except ValueError:
            return self._refuse(entry)
        if update.generation != self.generation:
            raise Stop(
                f"model-updates was built with another embedder (generation {update.generation}; this worker's is "
                f"{self.generation}). Restore the embedder settings, or run `streamer migrate` with the new ones."
            )
        features = [part.features for part in (update.trial, update.rehearsal) if part and part.features is not None]
        awaited = update.trial and update.trial.awaited
        whole = (
            update.event_id == entry.key
            and len(update.vectors or b"") == (4 * self.pool.dimension if update.pair else 0)
            and (not awaited or 0 <= awaited.missing < len(awaited.demonstrations))
            and all(len(row) == 2 * self._features.size for row in features)
        )
        return update if whole else self._refuse(entry)

    def _refuse(self, entry: Entry) -> Update | None:
        log.error("refusing a malformed record of model-updates", offset=entry.offset)
        return None

    def _fit(self) -> Model:
        judged = self.records.outcomes()
        sampled = [outcome for outcome, scored in judged if scored.review != "uncertain"]
        real, counts = [outcome for outcome, _ in judged], Counter(outcome.prompt_key for outcome in sampled)
        # Rehearsals only make up for what real decisions lack.
        wanted, window = self.settings.outcomes_wanted, self.settings.calibration.window
        answered = self.rehearsals.outcomes(self.prompt_key, wanted - counts[self.prompt_key])
        # Without these, the calibrator would meet only the pairs that a student finds hard.
        spared = sum(outcome.ask_chance < 1 and not outcome.prompt_key for outcome in real)
        answered = [outcome for outcome in answered if outcome.ask_chance == 1 or not spared]
        answered += self.rehearsals.outcomes_of_spared(self.prompt_key, spared) if spared else []
        answered += (outcome for outcome in real if outcome.prompt_key == self.prompt_key)
        seeds = self.rehearsals.outcomes(None, window - len(sampled) if len(sampled) < wanted else 0)
        # Accuracy is of this LLM and prompt's decisions, and of those that needed no call since its first.
        since = dropwhile(lambda one: one[0].prompt_key != self.prompt_key, judged)
        sums = self._sums.weighted(self._features.intercept)
        return Model(
            generation=self.generation,
            version=self.offset,
            fit=self._features.fit(sums, self._sums.rows(self._features.intercept), self.settings.bandit),
            calibrator=Calibrator.fit(seeds + real, answered, sampled, self.settings),
            comparison=control.Comparison.of(self.tallies),
            quality=Quality.of([scored for outcome, scored in since if outcome.prompt_key in (self.prompt_key, None)]),
            digest=int(hashlib.sha256(sums.data).hexdigest()[:12], 16),
            tallies=self.tallies.copy(),
            pool_sizes=self.pool.sizes,
            real_outcomes=counts,
        )


def _member(slot: int, update: Update) -> Member | None:
    label, labeled_at_us = update.judgment.label, update.judgment.version.labeled_at_us
    if not (label and update.pair and update.vectors):
        return None
    member = Member.of(slot, labeled_at_us, update.event_id, update.pair, label, update.vectors)
    return member._replace(grade=update.judgment.grade, reason=update.judgment.reason)
