"""Writes an Excel workbook."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from itertools import chain
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.cell import Cell, WriteOnlyCell
from openpyxl.styles import Alignment
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.datavalidation import DataValidation

from streamer.errors import Stop
from streamer.files.columns import Columns, cell_text
from streamer.files.escapes import escaped
from streamer.files.formats.workbook_process import EXACT_DIGITS

MAX_CELL_CHARS = 32_767
# A workbook writes a character as _xHHHH_ if XML cannot hold it. So it must also escape text that looks like that.
_NEEDS_A_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}[_\x00-\x1f\ufffe\uffff])")
_USUAL_WIDTH = 14
_GUIDELINES_WIDTH = 110
_LONGEST_LINE = 4_000
_WRAPPED = Alignment(vertical="top", wrap_text=True)
_ON_ONE_LINE = Alignment(vertical="top", horizontal="left")
_FIRST_DAY = date(1900, 3, 1)  # Spreadsheets disagree about the days before it.


def write_xlsx(path: Path, columns: Columns, rows: Iterable[Sequence[Any]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.freeze_panes = "A2"
    for number, name in enumerate(columns.kinds if columns.widths else (), 1):
        sheet.column_dimensions[get_column_letter(number)].width = columns.widths.get(name, _USUAL_WIDTH)
    if columns.guidelines or columns.choices:
        _add_guidelines(book, sheet, columns)
    try:
        for row in chain([columns.headings], rows):
            sheet.append(_cells(sheet, columns, row))
    except BaseException:
        with suppress(Exception):  # A sheet that is left open fails again as it is collected, with a traceback.
            sheet.close()
        raise
    book.save(path)


def _cells(sheet: Any, columns: Columns, row: Sequence[Any]) -> list[Any]:
    cells = [_cell(sheet, value) for value in row]
    if not columns.widths:
        return cells
    return [_laid_out(sheet, cell, name in columns.widths) for cell, name in zip(cells, columns.kinds, strict=True)]


def _add_guidelines(book: Any, table: Any, columns: Columns) -> None:
    """The choices are listed on that sheet too, since a drop-down that lists its own can hold only 255 characters."""
    sheet = book.create_sheet("Guidelines")
    sheet.column_dimensions["A"].width = _GUIDELINES_WIDTH
    lines = list(columns.guidelines)
    for number, name in enumerate(columns.kinds, 1):
        if choices := columns.choices.get(name):
            lines += ["", f"Put one of these in the {name} column, or leave it empty:"]
            listed = f"Guidelines!$A${len(lines) + 1}:$A${len(lines) + len(choices)}"
            lines += choices
            letter = get_column_letter(number)
            rule = DataValidation("list", listed, sqref=f"{letter}2:{letter}1048576", allow_blank=True)
            rule.showErrorMessage = True
            rule.error = "Choose from the list, or leave the cell empty."
            table.data_validations.append(rule)
    for line in lines:
        sheet.append([_laid_out(sheet, _cell(sheet, line[:_LONGEST_LINE]), wraps=True)])


def _laid_out(sheet: Any, value: Any, wraps: bool) -> Any:
    """A cell that is formatted as text keeps what a judge types, such as the grade 1-2, from becoming a date."""
    cell = value if isinstance(value, Cell) else WriteOnlyCell(sheet, value)
    cell.alignment = _WRAPPED if wraps else _ON_ONE_LINE
    if cell.data_type == "s":
        cell.number_format = "@"
    return cell


def stored_text(value: object) -> str:
    """Return the text that a workbook holds for a value. Raise Stop if that is too long for a cell."""
    text = _NEEDS_A_CODE.sub(lambda found: f"_x{ord(found[0]):04X}_", escaped(cell_text(value), formulas=False))
    if len(text) > MAX_CELL_CHARS:
        raise Stop(f"a cell has {len(text):,} characters, and Excel holds {MAX_CELL_CHARS:,}. Write .csv or .parquet.")
    return text


def _cell(sheet: Any, value: Any) -> Any:
    if value is None or _is_held_exactly(value):
        return value
    cell = WriteOnlyCell(sheet, stored_text(value) or None)
    cell.data_type = "s"  # Otherwise text that starts with = would be a formula.
    return cell


def _is_held_exactly(value: object) -> bool:
    if isinstance(value, datetime | time) and (value.tzinfo or value.microsecond % 1_000):
        return False
    if isinstance(value, date):
        return value.toordinal() >= _FIRST_DAY.toordinal()
    if isinstance(value, int):
        return len(str(abs(value))) <= EXACT_DIGITS
    return isinstance(value, time) or (isinstance(value, float) and math.isfinite(value))
