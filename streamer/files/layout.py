"""Which of a file's columns holds which field, whatever the file calls them."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from streamer.errors import Stop
from streamer.records.pairs import LABELS
from streamer.records.scale import Scale

TEXT_FIELDS = ("query", "ad", "title", "description", "keywords")
LABEL_FIELDS = ("label", "grade", "reason", "source", "labeled_at", "decision_id")
FIELDS = ("event_id", *TEXT_FIELDS, "ad_id", "url", "locale", "metadata", *LABEL_FIELDS)
RETRACT = "retract"
_JOINABLE = ("ad", "title", "description", "keywords", "label", "grade")
_ALIASES = {"adtitle": "title", "addescription": "description", "adurl": "url", "labelledat": "labeled_at"}
# Only for suggestions: these are too loose to act on.
_LIKELY = {
    "query": "query|search|term|keyword|suche",
    "title": "title|headline|product|item|name|creative|text|^ad",
    "label": "label|verdict|judg|relevan|rating|grade|class",
}


def _plain(name: object) -> str:
    """`Event ID`, `event-id` and `eventId` are one name."""
    return re.sub(r"[\s\0._-]+", "", str(name)).casefold()


_USUAL = {_plain(name): name for name in FIELDS} | _ALIASES


@dataclass(frozen=True)
class Layout:
    """How a file differs from the plain form."""

    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)  # each field's columns, by name or number
    label_values: Mapping[str, str] = field(default_factory=dict)  # the file's to ours
    date_format: str | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    scale: Scale = field(default_factory=Scale)

    def __post_init__(self) -> None:
        for name, columns in self.columns.items():
            if name not in FIELDS:
                raise Stop(f"--column: '{name}' is no field. Write FIELD=COLUMN, with one of {', '.join(FIELDS)}.")
            if len(columns) > 1 and name not in _JOINABLE:
                raise Stop(f"--column {name} is given twice. Only an ad's text and judges' labels can have several.")
        known = ", ".join(dict.fromkeys((*self.scale.grades, *LABELS, RETRACT)))
        for name in self.label_values.values():
            if name not in (*LABELS, RETRACT) and not self.scale.find(name):
                raise Stop(f"--label-value: '{name}' is no label. Write VALUE=LABEL, with one of {known}.")

    @property
    def is_by_number(self) -> bool:
        return bool(self.columns) and all(name.isdecimal() for names in self.columns.values() for name in names)

    @property
    def has_judges(self) -> bool:
        """Whether each has a column."""
        return any(len(self.columns.get(name, ())) > 1 for name in ("label", "grade"))

    def is_header(self, cells: Iterable[object]) -> bool:
        given = {_plain(name) for names in self.columns.values() for name in names if not name.isdecimal()}
        return len({name for name in map(_plain, cells) if name in _USUAL or name in given}) >= 2

    def absent(self, headings: Sequence[str]) -> set[str]:
        """The columns that were named, and that are not among these."""
        return {name for names in self.columns.values() for name in names if not matching_headings(name, headings)}

    def sources(self, headings: Sequence[str]) -> dict[str, list[str]]:
        """Each field's headings. A field whose named columns are all absent is looked for under its usual name."""
        found = {
            f: [h for name in names for h in matching_headings(name, headings)] for f, names in self.columns.items()
        }
        found = {name: columns for name, columns in found.items() if columns}
        named, taken = set(found), {heading for columns in found.values() for heading in columns}
        for heading in headings:
            if (name := _USUAL.get(_plain(heading))) and name not in named and heading not in taken:
                found.setdefault(name, []).append(heading)
        if not self.scale and "label" not in found:
            found.pop("grade", None)  # it may hold the labels, and is then offered as such
        return found


def matching_headings(name: str, headings: Sequence[str]) -> list[str]:
    found = [heading for heading in headings if _plain(heading) == _plain(name)]
    return found or (list(headings[int(name) - 1 : int(name)]) if name.isdecimal() and int(name) else [])


def missing_fields(found: Collection[str], *, labelled: bool) -> list[str]:
    """A label may name its pair by `event_id` alone."""
    texts = ["query"] * ("query" not in found) + ["title"] * set(TEXT_FIELDS[1:]).isdisjoint(found)
    if not labelled:
        return texts
    return ([] if len(texts) == 2 and "event_id" in found else texts) + ["label"] * {"label", "grade"}.isdisjoint(found)


def advice(missing: Sequence[str], headings: Sequence[str], used: Collection[str]) -> str:
    """The columns found, and options that would map them."""
    free, guesses = [heading for heading in headings if heading not in used], {}
    for name in missing:
        if likely := next((heading for heading in free if re.search(_LIKELY[name], heading.lower())), None):
            guesses[name] = free.pop(free.index(likely))
    guesses |= {name: free.pop(0) if free else "NAME" for name in missing if name not in guesses}
    options = " ".join(f"--column {shlex.quote(f'{name}={guesses[name][:40]}')}" for name in missing)
    text = f"It has: {', '.join(repr(heading[:40]) for heading in headings[:30])}. Name yours, as in: {options}"
    if used:
        return text
    numbered = " ".join(f"--column {name}={number}" for number, name in enumerate(missing, 1))
    return f"{text}\nIf it has no header, give their numbers: {numbered}"
