"""Measures the output of `streamer label`, and draws its audit. Only a few columns are read, to be quick."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamer.errors import Stop, counted
from streamer.files.arrays import Mask, column_at, filled, selected, where
from streamer.files.layout import OWN_PREFIX, TEXT_FIELDS, Layout, cell_at, matching_headings, matching_sources
from streamer.files.numbers import BadNumber, NumberColumn, amount_in
from streamer.files.rows import Batch, as_list, is_filled
from streamer.files.sheets import sheet_columns, sheet_row
from streamer.files.table import Table
from streamer.files.writing import check_folder, check_out, write_table
from streamer.llm.guidelines import guidelines_for
from streamer.measuring.audit_file import DRAWN_BY, DRAWN_FROM, DRAWS, FIRST_DRAW, LINE, Audit, read_audits
from streamer.measuring.fingerprint import Fingerprint
from streamer.measuring.matcher import Matcher
from streamer.measuring.population import Population, Question
from streamer.records.pairs import LABELS
from streamer.records.plain_text import is_placeholder
from streamer.settings import Settings

_SHEET = (*TEXT_FIELDS, "label", "event_id", LINE, DRAWS, FIRST_DRAW, DRAWN_BY, DRAWN_FROM)
_MOST_UNMATCHED = 0.05


class _Labelled(NamedTuple):
    """The rows of a batch that have a label, which have just joined the population."""

    batch: Batch
    mask: Mask
    first_row: int  # in the population


class LabelledFile:
    def __init__(self, settings: Settings, path: Path, layout: Layout, question: Question) -> None:
        self._settings = settings
        self._table = Table(path, layout, shares_layout=True)
        self._table.check_form()
        if not self._table.saved.head.lines:
            raise Stop(f"{path} has no rows.")
        self._check_rows(self._table.saved.head)
        self._probability = self._own_column("probability")
        if not self._probability:
            raise Stop(f"{path} has no column 'probability'. Give the output of `streamer label`.")
        self._decided_by = self._own_column("decided_by")
        self._by = self._source(question.by_field, "--by")
        self._weight = self._source(question.weight, "--weight")
        self.population = Population(
            question, partial(self._cells, self._by), partial(self._cells, self._weight), self._other_numbers
        )

    def measure(self, audit_paths: Sequence[Path]) -> Population:
        population = self.population
        tables = [Table(path, self._table.layout, shares_layout=True) for path in audit_paths]
        audits, population.unanswered = read_audits(tables, self._settings)
        self._check_design(audits)
        if any(audit.pair or DRAWN_FROM in audit.cells for audit in audits):
            self._table.check()
        matcher = Matcher(self._table, audits)
        drawn_from = {str(audit.cells.get(DRAWN_FROM) or "").partition("/")[0].strip() for audit in audits} - {""}
        fingerprint = Fingerprint()
        for labelled in self._read(fingerprint if drawn_from else None, by_weight=population.is_drawn_by_weight):
            matcher.see(*labelled)
        self._check_origin(drawn_from, fingerprint)
        unmatched = 0
        for audit in audits:
            row = matcher.row_of(audit, self._segment_of(audit), population.segment_of)
            if row is None:
                unmatched += 1
            else:
                population.audit(row, audit.irrelevant, audit.draws)
        if unmatched > _MOST_UNMATCHED * len(audits):
            raise Stop(
                f"{unmatched:,} of {counted(len(audits), 'audit')} match no labelled row of {self._table.path} by id "
                "or text, so the rest may be no fair sample. Check that they were drawn from this file. If "
                f"only one file is not UTF-8, name it, as in --encoding {shlex.quote(f'{audit_paths[0]}=cp1252')}"
            )
        if unmatched:
            population.notes.append(f"Left out {counted(unmatched, 'audit')} that matched no labelled row.")
        if audits and population.question.weight and not population.is_drawn_by_weight:
            population.notes.append("These audits take no account of the weights. Ones drawn with --weight tell more.")
        return population

    def draw(self, count: int, out: Path, seed: int) -> int:
        """Write a sheet of rows to audit, and return its size. With weights, a row may be drawn more than once."""
        check_out(out)
        check_folder(out)
        self._table.check()
        by_weight = self.population.question.weight or ""
        fingerprint = Fingerprint()
        read = self._read(fingerprint, by_weight=bool(by_weight))
        lines = np.concatenate([np.array(batch.lines, int)[mask] for batch, mask, _ in read])
        drawn = lines[self.population.draw(count, seed)].tolist()
        draws = Counter(drawn)
        first_draws = {line: number for number, line in reversed(list(enumerate(drawn, 1)))}
        if not draws:
            raise Stop(f"{self._table.path} has no row to audit: experts decided them all, or they weigh nothing.")
        found = {}
        for batch in self._table.batches():
            for raw in batch.rows([place for place, line in enumerate(batch.lines) if line in draws]):
                found[raw.line] = self._table.read(raw).fields.values
        # In the order drawn, so that a sheet that is answered only in part is still a fair sample.
        origin = {"label": "", DRAWN_BY: by_weight, DRAWN_FROM: str(fingerprint) + f"/{seed}/{count}" * bool(by_weight)}
        rows = [
            found[line] | origin | {LINE: line, DRAWS: times, FIRST_DRAW: first_draws[line]}
            for line, times in draws.items()
        ]
        names = [name for name in _SHEET if any(name in row for row in rows)]
        columns = sheet_columns(names, self._settings.scale.grades or LABELS, guidelines_for(self._settings))
        write_table(out, columns, (sheet_row(names, row) for row in rows))
        return len(rows)

    def _check_origin(self, drawn_from: set[str], fingerprint: Fingerprint) -> None:
        if drawn_from - {str(fingerprint)}:
            raise Stop(
                f"the audit was drawn from other rows or weights than those of {self._table.path}, so it is no sample "
                f"of them. Draw a new one. If only a few rows have changed, delete its {DRAWN_FROM} column."
            )

    def _read(self, fingerprint: Fingerprint | None, *, by_weight: bool) -> Iterator[_Labelled]:
        """Add the rows to the population, and to any fingerprint. A uniform draw does not depend on their weights."""
        population = self.population
        # No probability has thousands, so either mark is its decimal mark.
        probabilities = NumberColumn("the probability", tuple, decimal_mark=".,")
        unlabelled = 0
        for batch in _read_ahead(self._table.batches()):
            self._check_rows(batch)
            stated = column_at(self._probability, batch)
            deciders = column_at(self._decided_by, batch) if self._decided_by else None
            mask = filled(stated)
            unlabelled += int(np.count_nonzero(~mask))
            self._leave_out_totals(batch, mask, deciders)
            first_row = len(population)
            try:
                chances = probabilities.read(selected(stated, mask))
                unlabelled += int(np.isnan(chances).sum())  # `NULL`, from a database
                mask[np.flatnonzero(mask)[np.isnan(chances)]] = False
                chances = chances[~np.isnan(chances)]
                self._check_range(chances, batch, mask)
                population.extend(
                    chances,
                    where(deciders, _is_expert)[mask] if self._decided_by else np.zeros(len(chances), bool),
                    selected(column_at(self._by, batch), mask) if self._by else None,
                    selected(column_at(self._weight, batch), mask) if self._weight else None,
                )
            except BadNumber as error:
                raise Stop(f"{self._place_of(error.cell, batch)}: {error}") from None
            if fingerprint:
                weights = population.weights_from(first_row) if by_weight else np.ones(len(chances))
                fingerprint.add(selected(column_at(self._table.sources["query"][0], batch), mask), weights)
            yield _Labelled(batch, mask, first_row)
        if not population:
            raise Stop(f"no row of {self._table.path} has a label.")
        population.notes += self._table.notes
        if unlabelled:
            population.notes.append(f"Left out {counted(unlabelled, 'row')} with no label.")

    def _check_rows(self, batch: Batch) -> None:
        for raw in batch.bad_rows:
            raise Stop(f"{self._table.saved.place(raw.line)}: {raw.problem}")

    def _leave_out_totals(self, batch: Batch, mask: Mask, deciders: Any) -> None:
        """A total that a spreadsheet has added may sum the probabilities, but it names nobody who decided."""
        if deciders is not None:
            places = np.flatnonzero(mask & ~filled(deciders)).tolist()
        else:
            places = list(range(len(mask))[-1:])
        for place, raw in zip(places, batch.rows(places), strict=True):
            mask[place] &= not self._table.read(raw).is_total

    def _check_range(self, chances: NDArray[np.float64], batch: Batch, mask: Mask) -> None:
        for wrong in np.flatnonzero((chances < 0) | (chances > 1)):
            line = batch.lines[np.flatnonzero(mask)[wrong]]
            raise Stop(f"{self._table.saved.place(line)}: the probability must be a number from 0 to 1.")

    def _place_of(self, cell: object, batch: Batch) -> str:
        sources = [source for source in (self._probability, self._weight) if source]
        lines = (row.line for row in batch.rows() if any(cell_at(source, row.cells) == cell for source in sources))
        line = next(lines, None)
        return self._table.saved.place(line) if line else str(self._table.path)

    def _cells(self, source: str) -> Iterator[list[Any]]:
        return (as_list(column_at(source, batch)) for batch in self._table.batches())

    def _other_numbers(self) -> Iterator[list[Any]]:
        """Yield the cells of the other columns that hold only numbers."""

        def is_numeric(heading: str) -> bool:
            texts = [cell for cell in self._table.saved.head.column(heading) if isinstance(cell, str)]
            return all(amount_in(text).readings for text in texts if is_filled(text) and not is_placeholder(text))

        text_columns = {*chain.from_iterable(self._table.sources.values()), self._probability, self._weight}
        others = [heading for heading in self._table.headings if heading not in text_columns and is_numeric(heading)]
        for batch in self._table.batches():
            cells = [cell for heading in others for cell in as_list(column_at(heading, batch))]
            # `label` writes a point whatever the file's own mark is. A comma there is the mark of a spreadsheet.
            stated = as_list(column_at(self._probability, batch))
            yield cells + [cell for cell in stated if isinstance(cell, str) and "," in cell]

    def _own_column(self, name: str) -> str:
        """Where the file had a column of that name, `label` gave its own a prefix."""
        prefixed = (matching_headings(OWN_PREFIX * times + name, self._table.headings) for times in range(3, -1, -1))
        return next(filter(None, prefixed), [""])[0]

    def _source(self, name: str | None, option: str) -> str:
        if not name:
            return ""
        if found := matching_sources(name, self._table.headings):
            return found[0]
        listed = ", ".join(self._table.headings[:30])
        raise Stop(f"{option}: {self._table.path} has no column '{name.partition('.')[0]}'. It has: {listed}.")

    def _segment_of(self, audit: Audit) -> int | None:
        """Return the segment that an audit names, if it does."""
        segments, field = self.population.segments, self.population.question.by_field
        columns = matching_headings(field, list(audit.cells)) if field else []
        return segments.numbers.get(segments.name_of(audit.cells[columns[0]])) if columns else None

    def _check_design(self, audits: Sequence[Audit]) -> None:
        drawn_by = {str(name).strip() for audit in audits if is_filled(name := audit.cells.get(DRAWN_BY))}
        if drawn_by - {self.population.question.weight}:
            raise Stop(f"the audit was drawn in proportion to {min(drawn_by)}, so give --weight '{min(drawn_by)}'.")
        if drawn_by and not all(is_filled(audit.cells.get(DRAWN_BY)) for audit in audits):
            raise Stop(f"only some audits were drawn in proportion to {min(drawn_by)}. Give those, or the others.")
        self.population.is_drawn_by_weight = bool(drawn_by)


def _read_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Parse the next batch on another core, while the caller works on this one."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = thread.submit(next, batches, None)
            yield batch


def _is_expert(decided_by: object) -> bool:
    return str(decided_by).strip().lower() == "expert"
