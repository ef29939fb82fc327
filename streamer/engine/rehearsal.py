"""Learns from labelled pairs that were never events, by deciding them as if they were new.

It says what is due, and turns results into records of the log. Its caller asks the LLM, and appends those records.
"""

from collections.abc import Iterable, Mapping, Sequence

from streamer.embedding.vectors import pack
from streamer.engine.planner import hidden_query
from streamer.errors import Reject
from streamer.evidence.neighbourhood import Candidates, Neighbourhood, neighbourhoods
from streamer.evidence.pool import Exclusion, Member
from streamer.learning.replica import Replica
from streamer.learning.updates import Rehearsal, Update
from streamer.llm.cost import Cost, estimate
from streamer.records.decisions import Decision
from streamer.records.events import Ad, Event
from streamer.records.pairs import LABELS
from streamer.selection.features import Features
from streamer.settings import Settings

_MOST_TRIES_PER_OUTCOME = 2  # or an LLM that gives no answer for most pairs would be asked about the whole pool


class Rehearser:
    def __init__(self, settings: Settings, replica: Replica) -> None:
        self._settings = settings
        self._replica = replica
        self._features = Features(replica.pool.dimension)

    def gather_evidence(self, limit: int) -> list[Update]:
        """For pairs that have none. It costs no call, so far more pairs get this than get an answer."""
        settings, replica = self._settings, self._replica
        real = replica.model.real_outcomes.total()
        if real >= settings.outcomes_wanted:
            return []
        room = settings.calibration.window - real - replica.rehearsals.count(None)[0]
        if not (members := self._members(None, min(limit, room))):
            return []
        found = self._neighbourhoods(members)
        return self._records(
            {m: Rehearsal(pair_hash=m.pair_hash, evidence=one.evidence) for m, one in zip(members, found, strict=True)}
        )

    def due(self) -> list[Event]:
        """The pairs to ask about, so that the present LLM and prompt have `rehearsal.labels` outcomes.

        Labelled pairs that a student decided come on top of those.
        """
        key = self._replica.prompt_key
        lacking = self._settings.rehearsal_calls - self._replica.model.real_outcomes[key]
        asked, answered = self._replica.rehearsals.count(key)
        members = self._members(key, min(lacking - answered, _MOST_TRIES_PER_OUTCOME * lacking - asked))
        if self._settings.skip.disagreement and self._settings.rehearsal_calls:
            spared = self._replica.rehearsals.spared(key, self._settings.calibration.window)
            members += filter(None, map(self._replica.pool.get, spared))
        return [Event(event_id=m.id, query=m.query, ad=Ad(title=m.ad)) for m in dict.fromkeys(members)]

    def cost(self, events: Sequence[Event]) -> Cost:
        pool = self._replica.pool
        judged = [member.judged for label in LABELS for member in pool.after(-1, label, 50)]
        return estimate(self._settings, [event.pair for event in events], judged, len(events))

    def records(self, outcomes: Iterable[tuple[Event, Decision | Reject]]) -> list[Update]:
        rehearsals = {}
        for event, outcome in outcomes:
            if (member := self._replica.pool.get(event.event_id)) and member.pair_hash == event.pair.hash:
                rehearsals[member] = self._rehearsal(member, outcome)
        return self._records(rehearsals)

    def _rehearsal(self, member: Member, outcome: Decision | Reject) -> Rehearsal:
        pool, key = self._replica.pool, self._replica.prompt_key
        if isinstance(outcome, Reject):
            (found,) = self._neighbourhoods([member])
            return Rehearsal(pair_hash=member.pair_hash, evidence=found.evidence, prompt_key=key)
        shown = [m._replace(label=one.label) for one in outcome.demonstrations if (m := pool.find(one.pair_hash))]
        features = None
        if shown and len(shown) == len(outcome.demonstrations):
            (vectors,) = pool.vectors([member])
            features = pack(self._features.trial_row(vectors, outcome.evidence, Candidates.of(vectors, shown, pool)))
        return Rehearsal(
            pair_hash=member.pair_hash, evidence=outcome.evidence, prompt_key=key, llm=outcome.llm, features=features
        )

    def _neighbourhoods(self, members: Sequence[Member]) -> list[Neighbourhood]:
        pool, pairs = self._replica.pool, [member.pair for member in members]
        exclusions = [Exclusion(m.id, m.pair_hash, query=hidden_query(m.pair)) for m in members]
        return neighbourhoods(pool, pairs, pool.vectors(members), exclusions, self._settings.selection.neighbours)

    def _members(self, prompt_key: str | None, count: int) -> list[Member]:
        hashes = self._replica.rehearsals.unrehearsed(prompt_key, count) if count > 0 else []
        return [member for pair_hash in hashes if (member := self._replica.pool.find(pair_hash))]

    def _records(self, rehearsals: Mapping[Member, Rehearsal]) -> list[Update]:
        records = self._replica.records.get([member.id for member in rehearsals])
        line = {"line": self._settings.scale.line}
        return [
            records[member.id].model_copy(
                update={"rehearsal": rehearsal.model_copy(update=line), "vectors": member.vectors}
            )
            for member, rehearsal in rehearsals.items()
        ]
