"""Reads JSON: an object to a line, an array of objects, or one object that wraps such an array."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count, islice

from streamer.errors import Reject, Stop
from streamer.files.layout import Layout
from streamer.files.parts import MAX_ROW_BYTES, Part, lines_of
from streamer.files.rows import Batch, RawRow, RowBatch
from streamer.records.damage import decode_tolerantly, has_bad_bytes
from streamer.records.parsing import MAX_NESTING

_BETWEEN_ITEMS = re.compile(r"[\s,\[\]]*")
_ROWS_IN_A_BATCH = 1_000


class JsonReader:
    def __init__(self, part: Part, layout: Layout) -> None:
        self._part = part
        self._layout = layout
        self._encoding = layout.encoding_of(part.path)

    def batches(self) -> Iterator[Batch]:
        start = next(self._part.text_chunks(self._encoding), "").lstrip()
        has_whole_lines = not re.match(r"\[|\{[^\n]*(?<=[\[{,])[ \t\r]*\n", start)
        chunks = self._lines() if has_whole_lines else self._items()
        numbers = count(1)
        batches = (batch for texts in chunks for batch in self._batches_of(texts, numbers))
        first = list(islice(batches, 2))
        if len(first) == 1 and not start.startswith("["):
            first = [self._unwrapped(first[0])]
        return chain(first, batches)

    def _lines(self) -> Iterator[list[str]]:
        return map(lines_of, self._part.line_chunks(self._encoding))

    def _items(self) -> Iterator[list[str]]:
        """Yield the text of each value in the file, or in its array, a chunk's worth at a time."""
        decoder = json.JSONDecoder(parse_int=str)  # It only finds where a value ends.
        rest = ""
        last_mark = first_mark = ""
        fault = "it ends too soon"
        for chunk in self._part.text_chunks(self._encoding):
            text = rest + chunk
            first_mark = first_mark or text.lstrip()[:1]
            last_mark = text.rstrip()[-1:] or last_mark
            items = []
            place = _skip_to_item(text, 0)
            try:
                while place < len(text):
                    _, end = decoder.raw_decode(text, place)
                    items.append(text[place:end])
                    place = _skip_to_item(text, end)
            except json.JSONDecodeError as error:  # Most often, the value goes on in the next chunk.
                fault = f"{error.msg}: {text[error.pos : error.pos + 20]!r}"
            except RecursionError:
                raise Stop(f"{self._part.path} has nesting deeper than {MAX_NESTING} levels, the limit.") from None
            rest = text[place:]
            yield items
            if len(rest) > MAX_ROW_BYTES:
                fault += f"; or one value has over {MAX_ROW_BYTES >> 20} MiB, the limit for a row"
                break
        if rest or (first_mark == "[" and last_mark != "]"):
            cause = fault if rest else "it ends too soon"
            raise Stop(f"{self._part.path} is not a valid JSON array ({cause}). Export it again, or as JSON Lines.")

    def _batches_of(self, texts: Iterable[str], numbers: Iterator[int]) -> Iterator[Batch]:
        numbered = ((number, text) for text, number in zip(texts, numbers, strict=False) if text.strip())
        while some := list(islice(numbered, _ROWS_IN_A_BATCH)):
            bad_bytes = any(has_bad_bytes(text) for _, text in some)
            yield self._batch([_row(number, text) for number, text in some], bad_bytes)

    def _batch(self, rows: list[RawRow], may_have_bad_bytes: bool) -> Batch:
        headings = list(dict.fromkeys(heading for row in rows for heading in row.cells))
        self._part.check_width(len(headings))
        return RowBatch.of(headings, rows, may_have_bad_bytes=may_have_bad_bytes)

    def _unwrapped(self, batch: Batch) -> Batch:
        """Return the rows inside a reply such as `{"results": [...]}`, or else the batch as it is."""
        with suppress(ValueError):
            (wrapper,) = batch.rows()
            (items,) = (value for value in wrapper.cells.values() if _is_table(value))
            if "query" not in self._layout.sources(batch.headings):
                rows = [RawRow(number, item) for number, item in enumerate(items, 1)]
                return self._batch(rows, batch.may_have_bad_bytes)
        return batch


def _skip_to_item(text: str, place: int) -> int:
    between = _BETWEEN_ITEMS.match(text, place)
    return between.end() if between else place


def _row(number: int, text: str) -> RawRow:
    try:
        return RawRow(number, decode_tolerantly(text.encode(errors="surrogateescape"), MAX_ROW_BYTES, float))
    except Reject as error:
        return RawRow(number, {}, error, text.strip())


def _is_table(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
