"""Reads one sheet of an .xlsx, .xls or .ods workbook."""

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, zip_longest
from typing import Any

from streamer.errors import Stop
from streamer.files.columns import cell_text
from streamer.files.formats import workbook_process
from streamer.files.header import LINES_SEARCHED, find_start
from streamer.files.layout import Layout
from streamer.files.parts import Part
from streamer.files.rows import Batch, RawRow, RowBatch, distinct_names


class WorkbookReader:
    """The workbook is parsed once, into a temporary file that has no name, from which each reading takes its rows."""

    def __init__(self, part: Part, layout: Layout) -> None:
        self._part = part
        with suppress(zipfile.BadZipFile), part.open() as file, zipfile.ZipFile(file) as archive:
            part.check_unpacked_size(sum(member.file_size for member in archive.infolist()))
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._parse(layout.sheet or "")
        spans = self._index()
        heads = {sheet: self._page(pages[1])[:LINES_SEARCHED] for sheet, pages in spans.items() if pages[1:]}
        starts = {sheet: find_start(head, layout) for sheet, head in heads.items()}
        likely = [sheet for sheet in heads if starts[sheet].known_names] or list(heads)
        is_missing = layout.sheet and layout.sheet not in spans and len(spans) > 1
        if len(likely) > 1 or is_missing:
            raise Stop(f"{part.path} has the sheets {', '.join(map(repr, spans))}. Choose one with --sheet NAME.")
        if not likely:
            raise Stop(f"{part.path} has no rows.")
        self._spans = spans[likely[0]]
        self._start = starts[likely[0]]
        self._header = heads[likely[0]][self._start.place] if self._start.has_header else []

    def batches(self) -> Iterator[Batch]:
        headings = [cell_text(cell) for cell in self._header]
        lines = count(1)
        for span in self._spans:
            rows = [
                (line, cells)
                for cells, line in zip(self._page(span), lines, strict=False)
                if line > self._start.place and cells and cells != self._header
            ]
            # People write notes to the right of a table, under no heading.
            unheaded = range(len(headings), max((len(cells) for _, cells in rows), default=0))
            headings += ("" if self._start.has_header else str(number + 1) for number in unheaded)
            names = distinct_names(headings)
            yield RowBatch.of(names, (RawRow(line, dict(zip_longest(names, cells))) for line, cells in rows))

    def _parse(self, sheet: str) -> None:
        path = self._part.path
        # With -P, no module is imported from the user's folder.
        command = [sys.executable, "-P", "-m", workbook_process.__name__, str(path), sheet]
        child = subprocess.run(command, stdout=self._file, stderr=subprocess.PIPE, check=False)
        if child.returncode == workbook_process.UNREADABLE:
            cause = child.stderr.decode(errors="replace").partition("\n")[0][:100]
            raise Stop(
                f"cannot read {path} as a workbook ({cause}). Save it as .xlsx, with no password. "
                "If it is really text, rename it to end in .csv."
            )
        if child.returncode:
            raise Stop(
                f"{path} is damaged, or needs over {workbook_process.MAX_MEMORY_BYTES >> 30} GiB of memory, the limit. "
                "Delete any cells that are far from the table, or save it as CSV."
            )

    def _index(self) -> dict[str, list[range]]:
        """Return where each sheet's pages are in the temporary file. The first of each has no rows."""
        spans = defaultdict(list)
        size = self._file.seek(0, os.SEEK_END)
        start = self._file.seek(0)
        while start < size:
            sheet, _ = pickle.load(self._file)
            spans[sheet].append(range(start, self._file.tell()))
            start = self._file.tell()
        return spans

    def _page(self, span: range) -> tuple[list[Any], ...]:
        rows: tuple[list[Any], ...] = pickle.loads(os.pread(self._file.fileno(), len(span), span.start))[1]
        return rows
