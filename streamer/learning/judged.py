"""The judged pairs that files, or rows given to `Engine`, come to."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from streamer.errors import Stop
from streamer.files.judged import Disputes, read_labels
from streamer.files.table import Table
from streamer.learning.standing import oldest_first, standing_places
from streamer.records.events import ExpertLabel
from streamer.records.judges import Resolve
from streamer.records.pairs import digest


class Judged(NamedTuple):
    labels: list[ExpertLabel]  # each source's, oldest first. Each has a pair and a label
    notes: list[str]


def read_judged(tables: Sequence[Table], rule: Resolve) -> Judged:
    """Read the files as one. Unless every row has a date, a later file's labels count as later."""
    given: list[ExpertLabel] = []
    notes: list[str] = []
    for table in tables:
        own_labels, own_notes = read_labels(table)
        given += (own_labels[place] for place in oldest_first(own_labels))
        notes += own_notes
    origin = ", ".join(str(table.path) for table in tables)
    labels = standing_rows(given, origin)
    if not labels:
        raise Stop(f"{origin} has no labelled pairs.")
    disputes = Disputes()
    for label in labels:
        disputes.add(label.pair.hash if label.pair else "", label)
    return Judged(labels, notes + disputes.notes(rule))


def standing_rows(labels: Sequence[ExpertLabel], origin: str) -> list[ExpertLabel]:
    """Return the labels that stand, oldest first, each with its pair.

    Files reuse ids, so one id with another pair is another event. A row with only an id is about all that id's pairs.
    """
    pairs_of: dict[str, dict[str, ExpertLabel]] = defaultdict(dict)  # for each id, a row with each of its pairs
    whole: list[ExpertLabel] = []
    keys: list[str] = []
    for label in (labels[place] for place in oldest_first(labels)):
        known = pairs_of[label.event_id]
        if label.pair:
            known[label.pair.hash] = label
        elif label.label and not known:
            raise Stop(f"{origin}: the row for '{label.event_id}' has no query and ad. Every row needs its pair.")
        for pair_hash in [label.pair.hash] if label.pair else known:
            texts = {"query": known[pair_hash].query, "ad": known[pair_hash].ad}
            whole.append(label if label.pair else ExpertLabel(**dict(label) | texts))
            keys.append(digest(label.event_id, pair_hash))
    return [whole[place] for place in sorted(chain.from_iterable(standing_places(whole, keys).values()))]


def by_pair(labels: Iterable[ExpertLabel]) -> list[list[ExpertLabel]]:
    """Return each pair's standing labels, whatever their ids: one for each source, oldest first."""
    whole = [label for label in labels if label.pair]
    pair_hashes = [label.pair.hash for label in whole if label.pair]
    return [[whole[place] for place in places] for places in standing_places(whole, pair_hashes).values() if places]
