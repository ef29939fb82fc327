"""Suggests the --column options for a file whose columns have other names. Its guesses are too loose to act on."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from streamer.files.rows import RawRow, heading_of

# For each field, patterns for a column's name, from the likeliest down. Names are matched in lower case.
_LIKELY = {
    "query": ("query|search.?term|suchbegriff|suchanfrage|検索語句", "search|term|suche", "keyword"),
    "title": (
        "headline|title|titel|titre|título|見出し",
        "(product|item|app|ad).?name|creative|ad.?(text|copy)|(^|[^a-z])ad$|anzeige",
        "product|item|text|name",
    ),
    "description": ("description|beschreibung|説明文",),
    "label": ("label|verdict|judge?ment|relevan|rating|grade|class", "choice|respons|answer"),
}
_ABOUT_A_FIELD = re.compile(
    r"(^|[^a-z])(ids?|sku|asin)$|(doc|item|product|ad|query|term)ids?$|status|type|position|pinned|url|strength|users?$"
    r"|suggest|predict"
)
_NO_TEXT = re.compile(
    rf"{_ABOUT_A_FIELD.pattern}|campaign|kampagne|group|gruppe|account|customer|advertiser|portfolio|currency|"
    r"date|datum|time|(^|[^a-z])(day|week|month)$"
)
_WORD = re.compile(r"(?<![\w-])[^\W\d_]+(?![\w-]*\d)")  # `SKU-1041` and `B07X` are no words.
_MOST_LISTED = 30
_ROWS_SAMPLED = 100


def looks_like_header(cells: Sequence[object]) -> bool:
    """Return whether one cell seems to name a query's column, and another an ad's."""
    names = [cell.lower() for cell in cells if isinstance(cell, str) and len(cell) < 40]
    queries = {name for name in names if re.search(_LIKELY["query"][0], name)}
    return bool(queries) and any(re.search("|".join(_LIKELY["title"]), name) for name in set(names) - queries)


def names_an_ad(heading: str) -> bool:
    name = heading.lower()
    return bool(re.search("|".join(_LIKELY["title"][:2]), name)) and not _NO_TEXT.search(name)


def advice(missing: Sequence[str], headings: Sequence[str], rows: Sequence[RawRow], used: Collection[str]) -> str:
    """Return the file's columns, and options that would give it the missing fields."""
    samples: dict[str, list[Any]] = {heading: [] for heading in headings if heading_of(heading)}
    for row in rows[:_ROWS_SAMPLED]:
        for path, value in _leaves(row.cells):
            samples.setdefault(path, []).append(value)
    holders = {name.partition(".")[0] for name in samples if name not in headings}
    free = [name for name in samples if not any(name == one or name.startswith(f"{one}.") for one in used)]
    free = [name for name in free if name not in holders]
    texts = [name for name in free if not _NO_TEXT.search(name.lower()) and _has_words(samples[name], rows)]
    guesses = _guesses(missing, free, texts, needs_ad=not any(re.search("title|^ad$", one.lower()) for one in used))
    listed = ", ".join(repr(heading_of(name)[:40]) for name in headings[:_MOST_LISTED] if heading_of(name))
    if holder := _holder_of_several(guesses.get("title", ()), rows[:_ROWS_SAMPLED]):
        return f"Its rows have several ads each, in {holder!r}. Export a row for each query and ad."
    has_ids = any(re.search(r"\d", str(values[:1])) for name, values in samples.items() if name in free)
    if "title" in missing and "title" not in guesses and has_ids:
        return f"It has ids, and no ad text: {listed}. Add each ad's text, in a column called title."
    options = " ".join(
        f"--column {shlex.quote(f'{field}={heading_of(name)}')}"
        for field in dict.fromkeys([*missing, *guesses])
        for name in guesses.get(field, ["NAME"])
    )
    text = f"It has: {listed}. Name yours, as in: {options}"
    if used or len(samples) > len(headings):  # Only JSON is nested, and it needs no header.
        return text
    numbered = " ".join(f"--column {field}={number}" for number, field in enumerate(missing, 1))
    return f"{text}\nIf it has no header, give their numbers: {numbered}"


def _holder_of_several(titles: Sequence[str], rows: Sequence[RawRow]) -> str | None:
    """Return the column in which a path to the title meets several ads. Several headlines are one ad."""
    for holder, _, path in (title.partition(".") for title in titles):
        lists = (cell for row in rows if isinstance(cell := row.cells.get(holder), list))
        if path and not re.search(_LIKELY["title"][0], holder.lower()) and any(len(ads) > 1 for ads in lists):
            return holder
    return None


def _guesses(missing: Sequence[str], free: list[str], texts: list[str], *, needs_ad: bool) -> dict[str, list[str]]:
    """Return likely columns for the missing fields, among the `free` ones, of which `texts` hold words.

    With `needs_ad`, a report whose query is being named is also offered its headlines and descriptions.
    """
    guesses: dict[str, list[str]] = {}
    named_well = [name for name in free if not _ABOUT_A_FIELD.search(name.lower())]

    def untaken(names: list[str]) -> list[str]:
        return [name for name in names if not any(name in taken for taken in guesses.values())]

    for field in ("label", "query", "title", "description"):
        is_wanted = field in missing or (field in ("title", "description") and needs_ad and "query" in missing)
        is_wanted |= field == "description" and "title" in guesses
        patterns = _LIKELY[field] if field in missing else _LIKELY[field][:1]
        for pattern in patterns if is_wanted else ():
            # The likeliest names need no words under them: a third headline may be empty in the first rows.
            is_likeliest = pattern == patterns[0]
            candidates = untaken(named_well if is_likeliest or field == "label" else texts)
            if likely := [name for name in candidates if re.search(pattern, name.lower())]:
                guesses[field] = likely if is_likeliest and field in ("title", "description") else likely[:1]
                break
    for field in missing:
        is_only_one_left = len(untaken(texts)) == 1
        if field not in guesses and untaken(texts) and (field != "label" or is_only_one_left):
            guesses[field] = untaken(texts)[:1]
    return guesses


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in a row with its path. A path goes through a list with no number."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        for inner in value[:20]:
            yield from _leaves(inner, path)
    elif value is not None:
        yield path, value


def _has_words(values: Sequence[Any], rows: Sequence[RawRow]) -> bool:
    """With no rows to look at, any column may hold text."""
    return not rows or any(isinstance(value, str) and _WORD.search(value[:200]) for value in values)
