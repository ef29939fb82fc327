"""Tells a bad deployment from a burst of bad records. No I/O.

Failures are the events' own once the present settings are known to work for some record. Until then only a few may
become dead letters.
"""

from collections.abc import Iterable, Sequence

from streamer.errors import Reject
from streamer.llm.prompt import prompt_key_for
from streamer.records.decisions import Decision
from streamer.records.pairs import digest
from streamer.settings import Settings

KNOWN_GOOD_PREFIX = "known-good/"
_MOST_UNEXPLAINED = 100
_INPUT_REASONS = ("invalid", "too_large")


class HaltRule:
    def __init__(self, settings: Settings, topic: str) -> None:
        fields = (f"{name}={path}" for name, path in sorted(settings.input.fields.items()))
        self.input_key = f"{KNOWN_GOOD_PREFIX}input/{digest(topic, *fields)}"
        # All that decides whether the server takes a prompt.
        llm, selection = settings.llm, settings.selection
        server = llm.base_url and (llm.base_url.host, llm.base_url.port, llm.base_url.path)
        shape = llm.backend, server, llm.max_tokens, selection.per_label, selection.policy == "none"
        self._llm_key = f"{KNOWN_GOOD_PREFIX}llm/{digest(prompt_key_for(settings), str(shape))}"
        self.known_good: frozenset[str] = frozenset()  # keys of the settings that have worked
        self._committed: list[Reject] = []  # failures that nothing explained when they became dead letters

    def learn(self, keys: Iterable[str]) -> None:
        self.known_good |= {self.input_key, self._llm_key}.intersection(keys)

    def learn_from(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions if len(self.known_good) < 2 else ():
            self.learn([self.input_key, self._llm_key] if decision.llm else [self.input_key])

    def halt_reason(self, failures: Sequence[Reject]) -> str | None:
        """Return why these failures may not become dead letters, if they may not."""
        unexplained = self._unexplained(failures)
        if len(unexplained) < _MOST_UNEXPLAINED:
            return None
        last = unexplained[-1]
        is_input = last.reason in _INPUT_REASONS
        check = "input.topic, input.fields and registry.url" if is_input else "the llm and prompt settings"
        return (
            f"{_MOST_UNEXPLAINED} events have failed, and none has been labelled with these settings "
            f"({last.reason}: {last}). Check {check}, and restart. If they are right, send one good event"
        )

    def record(self, failures: Sequence[Reject]) -> None:
        self._committed = self._unexplained(failures)

    def _unexplained(self, failures: Sequence[Reject]) -> list[Reject]:
        return [failure for failure in (*self._committed, *failures) if self._key_of(failure) not in self.known_good]

    def _key_of(self, failure: Reject) -> str:
        return self.input_key if failure.reason in _INPUT_REASONS else self._llm_key
