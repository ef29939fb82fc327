"""Measures the output of `streamer label`, and draws its audit. Only a few cells of a row are read, to be quick."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from streamer.errors import Stop, counted
from streamer.files.columns import Columns
from streamer.files.layout import Layout, matching_headings
from streamer.files.rows import RawRow, is_filled
from streamer.files.table import Table
from streamer.files.writing import OWN_PREFIX, check_writable, write_table
from streamer.measuring.audit_file import DRAWN_BY, DRAWS, LINE, Audit, read_audits
from streamer.measuring.matcher import Matcher
from streamer.measuring.population import Population, Question, weight_reader
from streamer.records.pairs import LABELS
from streamer.records.paths import ABSENT, value_at
from streamer.settings import Settings

Cell = Callable[[Mapping[str, Any]], Any]
_SHEET = ("query", "ad", "title", "description", "keywords", "label", "event_id", LINE, DRAWS, DRAWN_BY)


class LabelledFile:
    def __init__(self, settings: Settings, path: Path, layout: Layout, question: Question) -> None:
        self._settings, self._table = settings, Table(path, layout, shares_layout=True)
        self.population = Population(question)

    def measure(self, audit_paths: Sequence[Path]) -> Population:
        population = self.population
        tables = [Table(path, self._table.layout, shares_layout=True) for path in audit_paths]
        audits, population.unanswered = read_audits(tables, self._settings)
        self._check_design(audits)
        matcher = Matcher(self._table, audits)
        for raw in self._rows():
            if audits:
                matcher.see(len(population) - 1, raw)
        unmatched = 0
        for audit in audits:
            if (row := matcher.row_of(audit, self._preferred(audit))) is None:
                unmatched += 1
            else:
                population.audit(row, audit.irrelevant, audit.number(DRAWS) or 1)
        if audits and unmatched == len(audits):
            raise Stop(f"no row of --audit has the id, or the query and ad, of a labelled row of {self._table.path}.")
        if unmatched:
            population.notes.append(f"Left out {counted(unmatched, 'audit')} that matched no labelled row.")
        return population

    def draw(self, count: int, out: Path, seed: int) -> int:
        """With weights, rows are drawn in proportion to them, and one may be drawn again. Returns the sheet's size."""
        check_writable(out)
        if out.exists():
            raise Stop(f"{out} exists, and may hold answers. Choose another --out.")
        lines, population, rng = [raw.line for raw in self._rows()], self.population, np.random.default_rng(seed)
        chances = np.array(population.weights) * ~np.array(population.known, bool)
        if not chances.any():
            raise Stop(f"{self._table.path} has no row to audit: experts decided them all, or they weigh nothing.")
        by_weight = population.question.weight
        size = count if by_weight else min(count, int(np.count_nonzero(chances)))
        draws = Counter(lines[row] for row in rng.choice(len(lines), size, bool(by_weight), chances / chances.sum()))
        found = {raw.line: self._table.read(raw).fields for raw in self._table.raw_rows() if raw.line in draws}
        # In the order drawn, so that a sheet that is answered only in part is still a fair sample.
        rows = [
            found[line] | {"label": "", LINE: line, DRAWS: n, DRAWN_BY: by_weight or ""} for line, n in draws.items()
        ]
        names = [name for name in _SHEET if any(name in row for row in rows)]
        columns = Columns({name: {str} for name in names}, choices={"label": self._settings.scale.grades or LABELS})
        write_table(out, columns, ({name: row.get(name, "") for name in names} for row in rows))
        return len(rows)

    def _rows(self) -> Iterator[RawRow]:
        """Those that have a label, each just after it has joined the population."""
        population, question, raws = self.population, self.population.question, self._table.raw_rows()
        if not (first := next(raws, None)):
            raise Stop(f"{self._table.path} has no rows.")
        probability, decided_by = self._own_column("probability"), self._own_column("decided_by", optional=True)
        by, weigh = (
            self._cell(name, option) for name, option in ((question.by_field, "--by"), (question.weight, "--weight"))
        )
        segment, weight, unlabelled = lru_cache(10_000)(question.segment), weight_reader(question.weight or ""), 0
        for raw in chain([first], raws):
            if raw.problem:
                raise Stop(f"{self._table.path}:{raw.line}: {raw.problem}")
            if not is_filled(stated := (cells := raw.cells).get(probability)):
                unlabelled += 1
                continue
            if (chance := _probability(stated)) is None:
                if self._table.read(raw).is_total:
                    continue
                raise Stop(f"{self._table.path}:{raw.line}: the probability must be a number from 0 to 1.")
            value = by(cells) if by else None
            name = segment(value) if isinstance(value, str | None) else question.segment(value)
            population.add(chance, cells.get(decided_by) == "expert", name, weight(weigh(cells)) if weigh else 1)
            yield raw
        if not population:
            raise Stop(f"no row of {self._table.path} has a label.")
        population.notes += self._table.notes
        if unlabelled:
            population.notes.append(f"Left out {counted(unlabelled, 'row')} with no label.")

    def _own_column(self, name: str, *, optional: bool = False) -> str:
        """Where the file had a column of that name, `label` gave its own a prefix."""
        prefixed = (matching_headings(OWN_PREFIX * times + name, self._table.headings) for times in range(3, -1, -1))
        if not (found := next(filter(None, prefixed), [""])[0]) and not optional:
            raise Stop(f"{self._table.path} has no column '{name}'. Give the output of `streamer label`.")
        return found

    def _cell(self, name: str | None, option: str) -> Cell | None:
        if not name:
            return None
        column, _, path = (name, "", "") if matching_headings(name, self._table.headings) else name.partition(".")
        if not (found := matching_headings(column, self._table.headings)):
            listed = ", ".join(self._table.headings[:30])
            raise Stop(f"{option}: {self._table.path} has no column '{column}'. It has: {listed}.")
        return (
            (lambda cells: value_at(path, cells.get(found[0]))) if path else lambda cells: cells.get(found[0], ABSENT)
        )

    def _preferred(self, audit: Audit) -> Callable[[int], bool]:
        """Of the rows with an audit's text, those of its own segment, if it names one."""
        population, question = self.population, self.population.question
        columns = matching_headings(question.by_field, list(audit.cells)) if question.by_field else []
        number = population.names.get(question.segment(audit.cells[columns[0]])) if columns else None
        return lambda row: population.segments[row] == number

    def _check_design(self, audits: Sequence[Audit]) -> None:
        drawn_by = {str(name).strip() for audit in audits if is_filled(name := audit.cells.get(DRAWN_BY))}
        if drawn_by - {self.population.question.weight}:
            raise Stop(f"the audit was drawn in proportion to {min(drawn_by)}, so give --weight '{min(drawn_by)}'.")
        if drawn_by and not all(is_filled(audit.cells.get(DRAWN_BY)) for audit in audits):
            raise Stop(f"only some audits were drawn in proportion to {min(drawn_by)}. Give those, or the others.")
        self.population.is_drawn_by_weight = bool(drawn_by)


def _probability(stated: Any) -> float | None:
    try:
        probability = float(stated.replace(",", ".") if isinstance(stated, str) else stated)
    except (ValueError, TypeError):
        return None
    return probability if 0 <= probability <= 1 else None
