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
from openpyxl.cell.cell import WriteOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.datavalidation import DataValidation

from streamer.errors import Stop
from streamer.files.columns import Columns, cell_text
from streamer.files.escapes import escaped
from streamer.files.workbook_process import EXACT_DIGITS

MAX_CELL_CHARS = 32_767
# A workbook writes a character as _xHHHH_ if XML cannot hold it. So it must also escape text that looks like that.
_NEEDS_A_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}[_\x00-\x1f\ufffe\uffff])")
_FIRST_DAY = date(1900, 3, 1)  # Spreadsheets disagree about the days before it.


def write_xlsx(path: Path, columns: Columns, rows: Iterable[Sequence[Any]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.freeze_panes = "A2"
    for number, name in enumerate(columns.kinds, 1):
        if choices := columns.choices.get(name):
            cells = f"{get_column_letter(number)}2:{get_column_letter(number)}1048576"
            sheet.data_validations.append(DataValidation("list", f'"{",".join(choices)}"', sqref=cells))
    try:
        for row in chain([columns.headings], rows):
            sheet.append([_cell(sheet, value) for value in row])
    except BaseException:
        with suppress(Exception):  # A sheet that is left open fails again as it is collected, with a traceback.
            sheet.close()
        raise
    book.save(path)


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
