"""The checks that stop a command before it uses any row of a file that would be misread."""

import json
import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from streamer.errors import Stop
from streamer.files.advice import advice, names_an_ad
from streamer.files.columns import cell_text
from streamer.files.layout import AD_FIELDS, IGNORE, Layout, cell_at, missing_fields
from streamer.files.rows import heading_of, is_filled
from streamer.files.saved import SavedTable
from streamer.records.damage import has_bad_bytes
from streamer.records.plain_text import is_placeholder


def check_header(saved: SavedTable) -> None:
    headings = [heading_of(name) for name in saved.head.headings]
    if any("\0" in heading for heading in headings[:1]):
        raise Stop(f"{saved.path} is not UTF-8. If it is UTF-16, give {_encoding_option(saved, 'utf-16-le')}.")
    if has_bad_bytes(headings):
        raise _another_encoding(saved)


def check_fields(saved: SavedTable, layout: Layout, *, labelled: bool) -> None:
    """Raise Stop if a field that is needed has no column, or if a column is about to be taken by mistake."""
    headings = saved.head.headings
    sources = layout.sources(headings)
    named = layout.named(headings)
    asked = [source for name in AD_FIELDS for source in named.get(name, ())]
    used = {source for found in sources.values() for source in found}
    missing = missing_fields(sources, labelled=labelled)
    rivals = [] if asked else _likelier_ads(saved, sources, used)
    if missing:
        how = advice([*missing, "title"] if rivals else missing, headings, saved.head.rows(), used)
        raise Stop(f"{saved.path} has no column for {' or '.join(missing)}. {how}")
    if rivals:
        taken = [(name, source) for name in AD_FIELDS for source in sources.get(name, ())]
        raise Stop(
            f"{saved.path}: every row would have the same ad, though {rivals[0]!r} varies. If that is the ad, give "
            f"{_options([('title', rivals[0])])}\nIf there is only one ad, give {_options(taken)}"
        )
    unasked = {source: name for name in AD_FIELDS[1:] if name not in named for source in sources.get(name, ())}
    constant = [source for source in unasked if _never_varies(saved, [source])] if asked else []
    if constant and not _never_varies(saved, asked):
        raise Stop(
            f"{saved.path}: every row has the same {' and '.join(map(repr, constant))}, which would be taken as part "
            f"of each ad. If it is not, give {_options([(IGNORE, source) for source in constant])}\n"
            f"If it is, name it: {_options([(unasked[source], source) for source in constant])}"
        )


def _likelier_ads(saved: SavedTable, sources: Mapping[str, list[str]], used: Collection[str]) -> list[str]:
    """Return columns that seem to hold ads that vary, if every row would otherwise get the same ad."""
    taken = [source for name in AD_FIELDS for source in sources.get(name, ())]
    others = [name for name in saved.head.headings if name not in used and names_an_ad(name)]
    return others if taken and others and _never_varies(saved, taken) and not _never_varies(saved, others) else []


def _never_varies(saved: SavedTable, sources: Sequence[str]) -> bool:
    """Return whether these columns hold the same text wherever they hold any, and that is in most rows."""
    seen: set[tuple[str, ...]] = set()
    filled = total = 0
    for row in saved.rows():
        total += 1
        texts = tuple(cell_text(cell_at(source, row.cells)) for source in sources)
        if any(is_filled(text) and not is_placeholder(text) for text in texts):
            seen.add(texts)
            filled += 1
        if len(seen) > 1:
            return False
    return filled > 1 and 2 * filled > total


def check_encoding(saved: SavedTable, used: Collection[str], ignored: Collection[str]) -> None:
    """Explain the bytes of a file that did not decode. In a column that is used, they spoil only their own rows."""
    bad: Counter[str] = Counter()
    good: Counter[str] = Counter()
    for row in saved.rows():
        for heading, cell in row.cells.items():
            text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)
            if not text.isascii():
                (bad if has_bad_bytes(text) else good)[heading] += 1
    spoiled = [heading for heading in bad if heading not in ignored]
    is_partly_right = saved.encoding == "UTF-8" and any(count >= bad[heading] for heading, count in good.items())
    if spoiled and not is_partly_right:
        raise _another_encoding(saved)
    if unused := [heading for heading in spoiled if heading not in used]:
        raise Stop(
            f"{saved.path}: the column {', '.join(map(repr, unused))} is not UTF-8, though the rest of the file is. "
            f"It is not used, so remove it, or give {_options([(IGNORE, heading) for heading in unused])}"
        )


def _another_encoding(saved: SavedTable) -> Stop:
    return Stop(
        f"{saved.path} is not {saved.encoding}. Excel saves in cp1252 in Western Europe and the Americas, cp1250 in "
        "Central Europe, cp1251 for Cyrillic, cp932 in Japan, gbk in China and cp949 in Korea. A wrong one garbles the "
        f"text, so give yours, as in {_encoding_option(saved, 'cp1252')}"
    )


def _encoding_option(saved: SavedTable, encoding: str) -> str:
    return f"--encoding {shlex.quote(f'{saved.path}={encoding}')}"


def _options(columns: Sequence[tuple[str, str]]) -> str:
    return " ".join(f"--column {shlex.quote(f'{field}={heading_of(source)}')}" for field, source in columns)
