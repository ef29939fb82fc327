"""Reads and writes Excel workbooks."""

import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from datetime import date, datetime, time
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.datavalidation import DataValidation

from streamer.errors import Stop
from streamer.files.columns import Columns, cell_text
from streamer.files.layout import Layout
from streamer.files.rows import LINES_ABOVE_HEADER, RawRow, distinct_names, first_full_line, header_place

_MAX_CELL_CHARS = 32_767
_MAX_UNPACKED_BYTES = 4 << 30
_EXACT_DIGITS = 15
_UNCALCULATED = re.compile(rb'<c(?![^>]* t="str")[^>]*><f>[^<]*</f>(<v ?/>|<v></v>|</c>)')

warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it does not keep


def excel_rows(path: Path, layout: Layout) -> Iterator[RawRow]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise Stop(f"{path} unpacks to over {_MAX_UNPACKED_BYTES >> 30} GiB. Save it as CSV.")
            # A workbook that a script wrote has no values for its formulas. Their text is better than a blank.
            sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
            calculated = not any(_UNCALCULATED.search(archive.open(name).read(1 << 20)) for name in sheets)
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=calculated)) as book:
            yield from _rows(_sheet(book, path, layout), layout)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise Stop(f"cannot read {path} as a workbook ({error}). Save it as .xlsx, with no password.") from None


def _sheet(book: Any, path: Path, layout: Layout) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if layout.sheet in sheets or len(sheets) == 1:
        return sheets.get(layout.sheet) or book.worksheets[0]
    heads = {name: list(islice(_lines(sheet), LINES_ABOVE_HEADER)) for name, sheet in sheets.items()}
    shown = [name for name, head in heads.items() if sheets[name].sheet_state == "visible" and any(map(any, head))]
    likely = [name for name in shown if header_place(heads[name], layout) is not None] or shown
    if len(likely) != 1 or layout.sheet:
        raise Stop(f"{path} has the sheets {', '.join(map(repr, sheets))}. Choose one with --sheet NAME.")
    return sheets[likely[0]]


def _lines(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some writers state them wrongly
    return ([_shown(cell) for cell in row] for row in sheet.iter_rows())


def _shown(cell: Any) -> Any:
    if isinstance(cell.value, str):
        return unescape(cell.value)
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):  # as for 007, and for postcodes
        return str(cell.value).zfill(len(cell.number_format))
    if isinstance(cell.value, datetime) and cell.value.time() == time() and "h" not in cell.number_format.lower():
        return cell.value.date()
    return getattr(cell.value, "text", cell.value)  # of an array formula


def _rows(sheet: Any, layout: Layout) -> Iterator[RawRow]:
    if not (head := list(islice(_lines(sheet), LINES_ABOVE_HEADER))):
        return
    known = header_place(head, layout)
    place, has_header = first_full_line(head) if known is None else known, known is not None or not layout.is_by_number
    header = head[place] if has_header else []
    headings = [cell_text(cell) for cell in header]
    names = distinct_names(headings)
    for line, cells in islice(enumerate(_lines(sheet), 1), place, None):
        while cells and cells[-1] is None:
            cells = cells[:-1]
        if len(cells) > len(names):  # notes to the right of the table
            headings += ["" if has_header else str(number + 1) for number in range(len(names), len(cells))]
            names = distinct_names(headings)
        if not has_header or cells != header[: len(cells)]:
            yield RawRow(line, dict(zip_longest(names, cells)))


def write_excel(path: Path, columns: Columns, rows: Iterable[Sequence[Any]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.freeze_panes = "A2"
    for number, name in enumerate(columns.kinds, 1):
        if choices := columns.choices.get(name):
            cells = f"{get_column_letter(number)}2:{get_column_letter(number)}1048576"
            sheet.data_validations.append(DataValidation("list", f'"{",".join(choices)}"', sqref=cells))
    for row in chain([columns.headings], rows):
        sheet.append([_cell(sheet, value) for value in row])
    book.save(path)


def _cell(sheet: Any, value: Any) -> Any:
    is_number = isinstance(value, float) and math.isfinite(value)
    is_number |= isinstance(value, int) and abs(value) < 10**_EXACT_DIGITS
    if value is None or is_number or (isinstance(value, date | time) and not getattr(value, "tzinfo", None)):
        return value
    text = ILLEGAL_CHARACTERS_RE.sub(lambda found: f"_x{ord(found[0]):04X}_", cell_text(value))
    if len(text) > _MAX_CELL_CHARS:
        raise Stop(f"a cell has {len(text):,} characters, and Excel holds {_MAX_CELL_CHARS:,}. Write another format.")
    cell = WriteOnlyCell(sheet, text or None)
    cell.data_type = "s"  # or text that starts with = would be a formula
    return cell
