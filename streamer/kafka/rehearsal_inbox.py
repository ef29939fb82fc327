"""Carries rehearsals to the learner, through the summary topic, from workers that it cannot rehearse for.

During a roll-out the learner still has the old LLM or prompt. It alone writes the log, so the new workers make their
own calls and hand it the results. These hold an event's id and numbers, and no text of the pair.
"""

from collections.abc import Mapping
from contextlib import ExitStack, suppress

import orjson

from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.topics import Topics
from streamer.kafka.writer import Outgoing
from streamer.learning.updates import Rehearsal
from streamer.records.pairs import digest

_BATCH = 500


def _prefix(generation: str) -> str:
    """Evidence and features mean nothing to a learner that has another embedder."""
    return f"rehearsal/{generation}/"


def inbox_entry(topics: Topics, generation: str, event_id: str, rehearsal: Rehearsal) -> Outgoing:
    key = _prefix(generation) + digest(rehearsal.reference or "", event_id)
    facts = {"event_id": event_id, "rehearsal": orjson.Fragment(rehearsal.to_json())}
    return KeyValueTopic(topics, topics.summary).entry(key, **facts)


class RehearsalInbox:
    """The learner's end. What one term leaves in it, the next one finds."""

    def __init__(self, topics: Topics, generation: str, stack: ExitStack) -> None:
        self._prefix = _prefix(generation).encode()
        self._ends = topics.ends(topics.summary)
        self._reader = stack.enter_context(topics.reading(topics.summary, "rehearsals"))
        self._waiting: dict[bytes, bytes] = {}

    def take(self) -> tuple[Mapping[str, Rehearsal], list[Outgoing]]:
        """Return rehearsals by event id, and the records that remove them once they are logged. It never waits."""
        for record in self._reader.read(_BATCH, 0):
            if record.key and record.key.startswith(self._prefix):
                self._waiting.pop(record.key, None)
                if record.value:
                    self._waiting[record.key] = record.value
        rehearsals: dict[str, Rehearsal] = {}
        removals = []
        for key in list(self._waiting) if self._reader.reached(self._ends) else ():
            with suppress(ValueError, KeyError, TypeError):  # no worker wrote it, so it is only removed
                facts = orjson.loads(self._waiting[key])
                if facts["event_id"] in rehearsals:  # under another reference. It has its turn next time
                    continue
                rehearsals[facts["event_id"]] = Rehearsal.model_validate_json(orjson.dumps(facts["rehearsal"]))
            del self._waiting[key]
            removals.append(Outgoing(self._reader.topic, key, None))
        return rehearsals, removals
