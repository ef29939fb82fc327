"""Finds the rows of a labelled file that audits are about."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from streamer.errors import Reject
from streamer.files.cells import field_value, pair_of
from streamer.files.rows import RawRow
from streamer.files.table import Table
from streamer.files.writing import without_guard
from streamer.operations.measure.audit_file import LINE, Audit
from streamer.records.events import MAX_QUERY_CHARS
from streamer.records.pairs import Pair, normalise


class Matcher:
    """Finds each audit's row: by its line or id where the text agrees, or else at random among those of its text."""

    def __init__(self, table: Table, audits: Sequence[Audit]) -> None:
        self._table, self._rng = table, random.Random(0)
        self._ids = {audit.event_id for audit in audits if not audit.pair}
        self._queries = {normalise(without_guard(audit.pair.query)) for audit in audits if audit.pair}
        self._hashes = {_key(audit.pair) for audit in audits if audit.pair}
        self._by_text: dict[str, list[tuple[int, int, Any]]] = defaultdict(list)  # the row, its line and its id
        self._by_id: dict[Any, int] = {}
        self._is_wanted = lru_cache(100_000)(
            lambda query: normalise(without_guard(query).strip()[:MAX_QUERY_CHARS]) in self._queries
        )

    def see(self, row: int, raw: RawRow) -> None:
        sources = self._table.sources(raw)
        cell = {name: raw.cells[columns[0]] for name in ("query", "event_id") if (columns := sources.get(name))}
        event_id = field_value("event_id", [cell.get("event_id")]) if self._ids else None
        if event_id in self._ids:
            self._by_id.setdefault(event_id, row)
        query = cell.get("query")
        if not self._is_wanted(query if isinstance(query, str) else str(field_value("query", [query]))):
            return
        with suppress(Reject):
            fields = self._table.read(raw).fields
            if (pair_hash := _key(pair_of(fields))) in self._hashes:
                self._by_text[pair_hash].append((row, raw.line, fields.get("event_id")))

    def row_of(self, audit: Audit, is_preferred: Callable[[int], bool]) -> int | None:
        if not audit.pair:
            return self._by_id.get(audit.event_id)
        rows, line = self._by_text.get(_key(audit.pair), []), audit.number(LINE)
        candidates = (
            [row for row, at, _ in rows if at == line]
            or [row for row, _, event_id in rows if event_id and event_id == audit.event_id]
            or [row for row, _, _ in rows if is_preferred(row)]
            or [row for row, _, _ in rows]
        )
        return self._rng.choice(candidates) if candidates else None


def _key(pair: Pair) -> str:
    """An audit may have been copied from a CSV, with the apostrophes that guard its formulas."""
    return Pair(without_guard(pair.query), without_guard(pair.ad)).hash
