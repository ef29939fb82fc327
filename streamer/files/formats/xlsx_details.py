"""Finds the cells of an .xlsx sheet that calamine gives as empty or as bare numbers, though a person sees more.

Those are errors such as `#N/A`, formulas with no saved value, and numbers that are shown with leading zeros.
"""

import html
import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce

from defusedxml.ElementTree import fromstring

from streamer.files.escapes import Formula

Details = dict[int, dict[int, str]]  # by row and column, from 0

_CELL = re.compile(r"<(?:\w+:)?c( [^>]*)(?<!/)>(.*?)</(?:\w+:)?c>", re.DOTALL)
_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')
_FORMULA = re.compile(r"<(?:\w+:)?f\b[^>]*>([^<]*)")
_VALUE = re.compile(r"<(?:\w+:)?v\b[^>]*>([^<]*)")
_REFERENCE = re.compile(r"([A-Z]+)(\d+)")
_ROW_END = re.compile(rb".*</(?:\w+:)?row>", re.DOTALL)


def details_of(content: bytes, sheet: str) -> Details:
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return {}
        widths = _padded_widths(archive)
        # Some libraries save every formula as 0, and ask the spreadsheet to work them out as it opens the file.
        zero_is_unsaved = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        signs = [' t="e"', "<f", ":f>", ":f ", *(f' s="{style}"' for style in widths)]
        details: Details = defaultdict(dict)
        for text in _whole_rows(archive, _path_of(archive, sheet)):
            for attributes, inner in _CELL.findall(text) if any(sign in text for sign in signs) else ():
                named = dict(_ATTRIBUTE.findall(attributes))
                shown = _shown(named, inner, widths, zero_is_unsaved)
                if shown and (reference := _REFERENCE.fullmatch(named.get("r", ""))):
                    column = reduce(lambda number, letter: 26 * number + ord(letter) - 64, reference[1], 0)
                    details[int(reference[2]) - 1][column - 1] = shown
        return details


def _shown(attributes: dict[str, str], inner: str, widths: dict[str, int], zero_is_unsaved: bool) -> str | None:
    kind = attributes.get("t", "n")
    value = "".join(_VALUE.findall(inner))
    formula = _FORMULA.search(inner)
    if kind == "e" and value:
        return value
    if formula and kind != "str" and (not value or (value == "0" and zero_is_unsaved)):
        return Formula("=" + html.unescape(formula[1]))
    if kind == "n" and value.isdecimal() and attributes.get("s", "") in widths:
        return value.zfill(widths[attributes["s"]])
    return None


def _padded_widths(archive: zipfile.ZipFile) -> dict[str, int]:
    """Return the width of each style that pads a number with zeros, as for 007 and for postcodes."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = fromstring(archive.read("xl/styles.xml"))
    codes = {one.get("numFmtId"): one.get("formatCode", "") for one in styles.iterfind("{*}numFmts/{*}numFmt")}
    used = [codes.get(one.get("numFmtId"), "") for one in styles.iterfind("{*}cellXfs/{*}xf")]
    return {str(style): len(code) for style, code in enumerate(used) if re.fullmatch("00+", code)}


def _path_of(archive: zipfile.ZipFile, name: str) -> str:
    sheets = fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    sheet = {one.get("name"): one for one in sheets}[name]
    link = next(value for key, value in sheet.attrib.items() if key.endswith("}id"))
    targets = {one.get("Id"): one.get("Target") for one in fromstring(archive.read("xl/_rels/workbook.xml.rels"))}
    return "xl/" + str(targets[link]).removeprefix("/").removeprefix("xl/")


def _whole_rows(archive: zipfile.ZipFile, path: str) -> Iterator[str]:
    rest = b""
    with archive.open(path) as file:
        for chunk in iter(partial(file.read, 1 << 20), b""):
            rows = _ROW_END.match(chunk)
            if rows:
                yield (rest + rows[0]).decode(errors="replace")
                rest = chunk[rows.end() :]
            else:
                rest += chunk
