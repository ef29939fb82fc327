"""Fetches single decisions back from `labeled-events`, by the places that the ledger keeps."""

from collections.abc import Collection, Iterator, Sequence

import structlog
from cachetools import LRUCache

from streamer.kafka.decisions import read_decision
from streamer.kafka.fetcher import Fetcher
from streamer.kafka.topics import Topics
from streamer.learning.join import Candidate
from streamer.learning.ledger import Ledger, Place
from streamer.records.decisions import Decision
from streamer.worker.monitor import metrics

log = structlog.get_logger()


class LoggedDecisions:
    def __init__(self, topics: Topics, ledger: Ledger) -> None:
        self._ledger = ledger
        # An id with thousands of decisions is read once, and not again for each of its labels.
        self._candidates: LRUCache[Place, Candidate] = LRUCache(100_000)
        self._decisions: LRUCache[Place, Decision] = LRUCache(1_024)
        self._places: dict[Candidate, Place] = {}  # of those offered since the last `load`
        self._fetcher, self._codec = Fetcher(topics.kafka, topics.decisions.name), topics.codec

    def candidates(self, event_ids: Collection[str]) -> list[Candidate]:
        return [found for found in self.at(self._ledger.find(event_ids)) if found.event_id in event_ids]

    def at(self, places: Sequence[Place]) -> list[Candidate]:
        found = {place: self._candidates[place] for place in places if place in self._candidates}
        for place, decision in self._fetch([place for place in places if place not in found]):
            found[place] = self._candidates[place] = Candidate.of(decision, decision.event_id)
        self._places |= {candidate: place for place, candidate in found.items()}
        return list(found.values())

    def load(self, candidates: Sequence[Candidate]) -> list[Decision]:
        places, self._places = [self._places[candidate] for candidate in candidates], {}
        at_hand = {place: self._decisions[place] for place in places if place in self._decisions}
        return list((at_hand | dict(self._fetch([place for place in places if place not in at_hand]))).values())

    def _fetch(self, places: Sequence[Place]) -> Iterator[tuple[Place, Decision]]:
        """Those that have aged out are counted, and left out."""
        lost = len(places)
        for record in self._fetcher.fetch(places) if places else ():
            lost -= 1
            if decision := read_decision(record, self._codec):
                self._decisions[place := Place(record.partition, record.offset)] = decision
                yield place, decision
        if lost:
            metrics.offsets_lost.inc(lost)
            log.error("decisions aged out within the join window; raise the topic's retention.ms", lost=lost)

    def close(self) -> None:
        self._fetcher.close()
