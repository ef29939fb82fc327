"""Finds the rows of a labelled file that audits are about."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from streamer.errors import Reject
from streamer.files.cells import field_value, pair_of
from streamer.files.rows import RawRow
from streamer.files.table import Table
from streamer.files.writing import without_guard
from streamer.measuring.audit_file import LINE, Audit
from streamer.records.events import MAX_QUERY_CHARS
from streamer.records.pairs import Pair, normalise


class Matcher:
    """Finds each audit's row: by its line or id where the text agrees, or else at random among those of its text.

    Files number their rows alike, so an id with another query is no match. With the same query it is, since an audit
    may hold only a part of the ad.
    """

    def __init__(self, table: Table, audits: Sequence[Audit]) -> None:
        self._table, self._rng = table, random.Random(0)
        self._ids = {audit.event_id for audit in audits if not audit.pair}
        self._queries = {_query(audit.pair.query) for audit in audits if audit.pair}
        self._hashes = {_key(audit.pair) for audit in audits if audit.pair}
        self._by_text: dict[str, list[tuple[int, int, Any]]] = defaultdict(list)  # the row, its line and its id
        self._by_id: dict[Any, int] = {}
        self._by_id_and_query: dict[tuple[Any, str], int | None] = {
            (audit.event_id, _query(audit.pair.query)): None for audit in audits if audit.pair and audit.event_id
        }
        self._query = lru_cache(100_000)(_query)

    def see(self, row: int, raw: RawRow) -> None:
        sources = self._table.sources(raw)
        if self._ids and (event_id := _text("event_id", raw, sources)) in self._ids:
            self._by_id.setdefault(event_id, row)
        query = self._query(_text("query", raw, sources))
        if query not in self._queries:
            return
        with suppress(Reject):
            fields = self._table.read(raw).fields
            if (key := (fields.get("event_id"), query)) in self._by_id_and_query:
                self._by_id_and_query[key] = row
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
        if candidates:
            return self._rng.choice(candidates)
        return self._by_id_and_query.get((audit.event_id, _query(audit.pair.query)))


def _text(name: str, raw: RawRow, sources: Mapping[str, list[str]]) -> str:
    value = raw.cells[sources[name][0]] if name in sources else ""
    return value.strip() if isinstance(value, str) else str(field_value(name, [value]))


def _query(text: str) -> str:
    return normalise(without_guard(text).strip()[:MAX_QUERY_CHARS])


def _key(pair: Pair) -> str:
    """An audit may have been copied from a CSV, with the apostrophes that guard its formulas."""
    return Pair(without_guard(pair.query), without_guard(pair.ad)).hash
