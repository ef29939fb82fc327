"""Reads a column of dates as people write them. A date that its whole column leaves ambiguous is refused."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import cached_property

import dateutil.parser

from streamer.errors import Reject
from streamer.records.events import from_unix_time

_ADVICE = "say how to read it with --date-format, such as '%d/%m/%Y %H:%M'"
_NUMBER = re.compile(r"\d+([.,]\d+)?")
_DAY_AND_MONTH = re.compile(r"(?<![\d/.-])(\d\d?)([/.-]) ?(\d\d?)\2 ?(\d{4}|\d\d)\b")
_EAST_ASIAN = re.compile(r"(\d{4})[年년] ?(\d\d?)[月월] ?(\d\d?)[日일]")
_ZONES = {"PST": -8, "PDT": -7, "MDT": -6, "EST": -5, "EDT": -4, "CET": 1, "CEST": 2, "JST": 9}  # in hours
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_SPREADSHEET_DAYS = range(32_874, 58_441)  # from 1990 to 2059


class DateColumn:
    def __init__(self, name: str, date_format: str | None, cells: Callable[[], Iterable[object]]) -> None:
        """`cells` gives the whole column. It is called only if a date such as 03/04/2026 needs it."""
        self._name = name
        self._format = date_format
        self._cells = cells

    def read(self, cell: object) -> datetime:
        """Raise Reject if the cell is no date, or could be two."""
        if isinstance(cell, date):
            return cell if isinstance(cell, datetime) else datetime.combine(cell, time())
        text = str(cell).strip()
        try:
            if self._format and (isinstance(cell, str) or not _NUMBER.fullmatch(text) or len(text) == 8):
                return datetime.strptime(text, self._format)
            if _NUMBER.fullmatch(text) and not re.fullmatch(r"(19|20)\d{6}(\d{4}|\d{6})?", text):
                return _from_number(text.replace(",", "."))
            if text[4:5] == "-":
                with suppress(ValueError):  # This is many times quicker, where it works.
                    return datetime.fromisoformat(text)
            return self._parse(text)
        except (ValueError, OverflowError):
            raise Reject("invalid", f"{self._name}: cannot read '{text[:40]}' as a date; {_ADVICE}") from None

    def _parse(self, given: str) -> datetime:
        text = _EAST_ASIAN.sub(r"\1-\2-\3", given[:100])
        text = re.sub(r"\b(GMT|UTC)(?=[+-]\d)", "", text)  # dateutil reads UTC+8 the POSIX way, as 8 hours behind.
        # Two readings that differ in what they assume: a date that is whole and clear comes out the same.
        month_first = dateutil.parser.parse(text, default=datetime(2000, 1, 1), tzinfos=_offset_of)
        may_start_with_day = not re.match(r"\d{4}", text)
        day_first = dateutil.parser.parse(
            text, default=datetime(2004, 3, 3), dayfirst=may_start_with_day, tzinfos=_offset_of
        )
        short = _DAY_AND_MONTH.search(text)
        if short and len(short[4]) == 2 and self._may_start_with_year:
            raise Reject("invalid", f"{self._name}: '{given[:40]}' may start with its day or its year; {_ADVICE}")
        if month_first == day_first:
            return day_first
        if short and self._is_day_first is not None:
            return day_first if self._is_day_first else month_first
        raise Reject("invalid", f"{self._name}: '{given[:40]}' is ambiguous; {_ADVICE}")

    @cached_property
    def _may_start_with_year(self) -> bool:
        """Whether all dates such as 26/04/03 start with a recent year, or some end with a number that is none."""
        this_year = date.today().year % 100
        dates = (_DAY_AND_MONTH.search(cell) for cell in self._cells() if isinstance(cell, str))
        ends = {(int(found[1]), int(found[4])) for found in dates if found and len(found[4]) == 2}
        starts_with_years = all(20 <= first <= this_year for first, _ in ends)
        return starts_with_years or not all(15 <= last <= this_year + 1 for _, last in ends)

    @cached_property
    def _is_day_first(self) -> bool | None:
        """A number over 12 shows which is the day. With none, dots do: no country writes month.day.year."""
        orders: set[bool] = set()
        separators = set()
        for cell in self._cells():
            if isinstance(cell, str) and (found := _DAY_AND_MONTH.search(cell)):
                separators.add(found[2])
                if max(int(found[1]), int(found[3])) > 12:
                    orders.add(int(found[1]) > 12)
        if len(orders) == 1:
            return orders.pop()
        return True if not orders and separators == {"."} else None


def _from_number(text: str) -> datetime:
    """Read a spreadsheet's count of days, or Unix time in any unit."""
    if int(float(text)) in _SPREADSHEET_DAYS:
        return _SPREADSHEET_EPOCH + timedelta(seconds=round(float(text) * 86_400))
    moment = from_unix_time(text)
    if not isinstance(moment, datetime):
        raise ValueError("zero is no date")
    return moment


def _offset_of(zone: str | None, offset: int | None) -> int | None:
    if zone in _ZONES and offset is None:
        return 3_600 * _ZONES[zone]
    if zone and offset is None:
        raise ValueError("names such as CST stand for several time zones")
    return offset
