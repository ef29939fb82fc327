"""Labels a file, with no Kafka: it lists the distinct pairs, decides those that have no result, and writes the rows."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from more_itertools import batched

from streamer.embedding.embedder import Embedder, make_embedder
from streamer.engine.account import Account, OnBilledProgress
from streamer.engine.local import LocalEngine, OnProgress, event_for
from streamer.engine.local_student import PopularPairs
from streamer.engine.pipeline import EMBED_BATCH
from streamer.engine.process import tune_process
from streamer.engine.request import Request
from streamer.engine.results import ListedPair, Result, Results, has_results, keeps_threshold
from streamer.errors import Reject, Stop
from streamer.files.cells import pair_of
from streamer.files.columns import Columns
from streamer.files.layout import Layout
from streamer.files.table import Row, Table, check_named_columns
from streamer.files.writing import OWN_PREFIX, check_writable, write_table
from streamer.learning.judged import Judged, read_judged
from streamer.learning.updates import generation_of
from streamer.llm.cost import Cost, estimate
from streamer.records.decisions import Decision
from streamer.records.events import ExpertLabel
from streamer.records.pairs import JudgedPair, Pair, likelier
from streamer.settings import Settings

# The embedder starts each stretch afresh, so that a resumed job computes the very vectors that a whole one does.
_STRETCH = 8_192


@dataclass
class Summary:
    rows: Counter[str] = field(default_factory=Counter)  # by label, or `failed`
    notes: list[str] = field(default_factory=list)
    bill: str = ""
    cost: Cost | None = None  # of a dry run
    student: dict[str, Any] | None = None


def label_file(
    settings: Settings,
    file: Path,
    labels: Sequence[Path],
    out: Path,
    layout: Layout,
    cache: Path | None = None,
    *,
    dry_run: bool = False,
    on_progress: OnBilledProgress = lambda *_: None,
) -> Summary:
    check_writable(out)
    if out.exists() and any(out.samefile(path) for path in (file, *labels)):
        raise Stop(f"--out {out} would overwrite an input. Choose another name.")
    table = Table(file, layout, shares_layout=bool(labels))
    judged_tables = [Table(path, layout, shares_layout=True) for path in labels]
    judged, notes = (
        read_judged(judged_tables, settings.labels.resolve)
        if judged_tables
        else Judged([], ["With no --labels, the LLM is on its own."])
    )
    store = cache or out.with_suffix(".answers.sqlite")

    async def run() -> Summary:
        async with aclosing(Account(settings, store if store.exists() or not dry_run else None)) as account:
            # Results are kept under the embedder's fingerprint. With none to look up, a dry run needs no model.
            embedder = make_embedder(settings.embedder) if not dry_run or has_results(account.db) else None
            job = LabelJob(
                settings,
                generation_of(embedder.fingerprint) if embedder else "",
                table,
                judged,
                account,
                lambda stage, done, total: on_progress(stage, done, total, account.bill()),
            )
            job.read()
            check_writable(out, job.rows)
            check_named_columns([table, *judged_tables])
            if dry_run or not embedder:
                cost = job.cost()
                return Summary(Counter(read=job.rows), notes + job.summary.notes, cost=cost)
            await job.decide(embedder)
            job.write(out)
            return Summary(job.summary.rows, notes + job.summary.notes, account.bill(), student=job.summary.student)

    return asyncio.run(run())


class LabelJob:
    def __init__(
        self,
        settings: Settings,
        generation: str,
        table: Table,
        judged: Sequence[ExpertLabel],
        account: Account,
        on_progress: OnProgress,
    ) -> None:
        self._on_progress = on_progress
        self._settings = settings
        self._table = table
        self._judged = judged
        self._account = account
        self._results = Results(account.db, settings, generation, judged)
        self._columns = Columns(parquet=table.path if table.is_parquet else None)
        self.rows = 0
        self.summary = Summary()

    def read(self) -> None:
        def pairs() -> Iterator[tuple[int, Pair]]:
            for row in self._table.rows():
                self.rows += 1
                self._columns.note(row.raw.cells)
                if isinstance(pair := _pair(row), Pair):
                    yield row.raw.line, pair
                if not self.rows % 1_000:
                    self._on_progress("reading", self.rows, max(self.rows, expected))

        expected = self._table.estimate_rows() or 0
        self._results.add_pairs(pairs())
        if not self.rows:
            raise Stop(f"{self._table.path} has no rows.")
        self.summary.notes += self._table.notes

    def cost(self) -> Cost:
        """Return the most that the job can cost. Answers that are already kept will cost nothing."""
        judged = {
            one.pair.hash: JudgedPair(one.pair, one.label, one.grade, one.reason)
            for one in self._judged
            if one.pair and one.label
        }
        known = judged if self._settings.skip.expert_pairs else {}
        calls = 0
        sample: list[Pair] = []
        for stretch in self._results.stretches(_STRETCH):
            asked = [one.pair for one in stretch if one.needs_result and one.pair.hash not in known]
            calls += len(asked)
            sample += asked[:: 1 + len(asked) // 100]
        rehearsals = min(len(judged), self._settings.rehearsal_calls) if calls else 0
        if rehearsals:
            self.summary.notes.append(
                f"{rehearsals:,} of the calls rehearse judged pairs; rehearsal.labels limits those."
            )
        calls += rehearsals
        return estimate(self._settings, sample, list(judged.values()), calls)

    async def decide(self, embedder: Embedder) -> None:
        total = sum(one.needs_result for stretch in self._results.stretches(_STRETCH) for one in stretch)
        if not total:
            return
        self._on_progress("learning", 0, 0)
        done = count(1)
        settings = self._settings.changed(skip={"cache_seconds": 0})  # Each pair is listed once, so none is a repeat.
        if not keeps_threshold(settings):
            settings = settings.changed(calibration={"threshold": 0.5})
        tune_process()
        engine = LocalEngine(settings, embedder, self._account.caller(settings), self._account.db)
        if engine.student:
            engine.student.on_step = partial(self._on_progress, "training")
        await engine.learn(self._judged, self._on_progress)
        if self._judged and settings.calibration.enabled and not engine.log.replica.model.is_calibrated:
            needed = f"{settings.calibration.min_labels} rehearsed pairs, with 10 of each label"
            self.summary.notes.append(f"The probabilities are the LLM's own: calibration takes {needed}.")

        def keep(pair: Pair, outcome: Decision | Reject) -> None:
            self._results.put(pair.hash, outcome)
            self._on_progress("labelling", next(done), total)

        popular = PopularPairs(self._results.pairs_by_rows())

        def request_for(listed: ListedPair) -> Request:
            pair = listed.pair
            is_popular = popular.take(listed.row_count)
            on_outcome = partial(keep, pair)
            return Request(
                event_for(pair), pair.hash, on_outcome, is_popular=is_popular, cancelled=not listed.needs_result
            )

        async def batches() -> AsyncIterator[list[Request]]:
            for stretch in self._results.stretches(_STRETCH):
                embedder.clear_cache()
                if any(one.needs_result for one in stretch):
                    for batch in batched(stretch, EMBED_BATCH):
                        yield list(map(request_for, batch))

        self._on_progress("labelling", 0, total)
        await engine.run(batches())
        if engine.student:
            self.summary.student = engine.student.certificate.figures() | engine.student.tally.savings()._asdict()
            self.summary.notes += (
                f"{message[0].upper()}{message[1:]}." for message in engine.student.failures.messages
            )

    def write(self, out: Path) -> None:
        wanted = ["label", *["grade"] * bool(self._settings.scale), "probability", "decided_by"]
        wanted += [*["reason"] * self._settings.llm.reasons, "error"]
        names = {self._free_name(field): field for field in wanted}
        self._columns.kinds |= {name: {float if name.endswith("probability") else str} for name in names}

        def rows() -> Iterator[dict[str, Any]]:
            for number, row in enumerate(self._table.rows(), 1):
                result = self._result(row)
                self.summary.rows[result.label or "failed"] += not row.is_total
                yield {**row.raw.cells, **{name: getattr(result, field) for name, field in names.items()}}
                if not number % 1_000:
                    self._on_progress("writing", number, self.rows)

        write_table(out, self._columns, rows())

    def _free_name(self, wanted: str) -> str:
        name, taken = wanted, {heading.strip().lower() for heading in self._columns.headings}
        while name in taken:
            name = OWN_PREFIX + name
        if name != wanted:
            self.summary.notes.append(f"{self._table.path} has a column '{wanted}' of its own, so ours is '{name}'.")
        return name

    def _result(self, row: Row) -> Result:
        if isinstance(pair := _pair(row), Reject):
            unplaced = f". The rest of the row: {row.raw.unplaced[:10_000]}" if row.raw.unplaced else ""
            return Result(error=f"{pair.reason}: {pair}{unplaced}")
        if not (result := self._results.get(row.raw.line, pair)):
            raise Stop(f"{self._table.path} changed while it was being labelled. Run this again: the answers are kept.")
        threshold = self._settings.calibration.threshold
        if result.probability is None or threshold == 0.5:
            return result
        return result._replace(label=likelier(result.probability, threshold))


def _pair(row: Row) -> Pair | Reject:
    try:
        return Reject("passed_over", "a total") if row.is_total else row.problem or pair_of(row.fields)
    except Reject as error:
        return error
