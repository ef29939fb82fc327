"""Works out which labels stand in files of judged pairs, or in the rows that are given to `Engine`."""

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
    labels: list[ExpertLabel]  # every source's standing labels, oldest first. Each has a pair and a label
    notes: list[str]  # remarks on the files, for the user


def read_judged(tables: Sequence[Table], rule: Resolve) -> Judged:
    """Read the files as one. Unless every row has a date, a later file's labels count as later."""
    given: list[ExpertLabel] = []
    notes: list[str] = []
    for table in tables:
        own_labels, own_notes = read_labels(table, rule)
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

    Files often reuse ids, so the same id with another pair is taken as another event. A row that has only an id applies
    to every pair that this id has had so far. `origin` names the rows in an error message.
    """
    pairs_of: dict[str, dict[str, ExpertLabel]] = defaultdict(dict)  # for each id, a row with each of its pairs
    with_pairs: list[ExpertLabel] = []
    keys: list[str] = []
    for label in (labels[place] for place in oldest_first(labels)):
        known = pairs_of[label.event_id]
        if label.pair:
            known[label.pair.hash] = label
        elif label.label and not known:
            raise Stop(f"{origin}: the row for '{label.event_id}' has no query and ad. Every row needs its pair.")
        for pair_hash in [label.pair.hash] if label.pair else known:
            texts = {"query": known[pair_hash].query, "ad": known[pair_hash].ad}
            with_pairs.append(label if label.pair else ExpertLabel(**dict(label) | texts))
            keys.append(digest(label.event_id, pair_hash))
    places = chain.from_iterable(standing_places(with_pairs, keys).values())
    return [with_pairs[place] for place in sorted(places)]


def by_pair(labels: Iterable[ExpertLabel]) -> list[list[ExpertLabel]]:
    """Return each pair's standing labels, whatever their ids: one for each source, oldest first."""
    with_pairs = [label for label in labels if label.pair]
    pair_hashes = [label.pair.hash for label in with_pairs if label.pair]
    places_by_pair = standing_places(with_pairs, pair_hashes)
    return [[with_pairs[place] for place in places] for places in places_by_pair.values() if places]
