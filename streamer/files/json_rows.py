"""Reads JSON Lines, and a JSON array of objects."""

import json
from collections.abc import Iterator
from functools import partial
from typing import TextIO

import ijson

from streamer.errors import Reject, Stop
from streamer.files.rows import RawRow, undecoded
from streamer.records.parsing import decode


def json_rows(file: TextIO) -> Iterator[RawRow]:
    is_array = file.read(4_096).lstrip().startswith("[")
    file.seek(0)
    for number, text in enumerate(_items(file) if is_array else file, 1):
        if not text.strip():
            continue
        try:
            if problem := undecoded([text]):
                raise problem
            yield RawRow(number, decode(text.encode()))
        except Reject as error:
            yield RawRow(number, {}, error, text.strip())


def _items(file: TextIO) -> Iterator[str]:
    """Each as a line of JSON, so that it meets the same limits as one."""
    chunks = (text.encode(errors="surrogateescape") for text in iter(partial(file.read, 65_536), ""))
    try:
        for item in ijson.items(ijson.from_iter(chunks), "item"):
            yield json.dumps(item, default=float, ensure_ascii=False)
    except (ijson.JSONError, RecursionError) as error:
        cause = str(error).splitlines()[0][:80]
        raise Stop(f"{file.name} is not a valid JSON array ({cause}). If it is not UTF-8, give --encoding.") from None
