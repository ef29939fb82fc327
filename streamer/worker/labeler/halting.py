"""Tells a bad deployment from a burst of bad records. No I/O.

Failures are the events' own once the present settings are known to work for some record. Until then only a few may
become dead letters.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from streamer.errors import Reject
from streamer.keys import Keys
from streamer.records.decisions import Decision

_MOST_UNEXPLAINED = 100
_INPUT_REASONS = ("invalid", "too_large")
# Keys of the summary topic. Each holds only the settings that worked last, since the topic or the server may have
# changed since earlier ones did.
INPUT = "known-good/input"
LLM = "known-good/llm"


class HaltRule:
    def __init__(self, keys: Keys) -> None:
        self.settings_keys = {INPUT: keys.input, LLM: keys.halting}
        self.known_good: frozenset[str] = frozenset()  # INPUT and LLM, once their present settings have worked
        self._committed: list[Reject] = []  # failures that nothing explained when they became dead letters

    def vouched_for(self, summary: Mapping[str, Mapping[str, Any]]) -> frozenset[str]:
        """Return those of INPUT and LLM whose present settings the summary knows to have worked."""
        return frozenset(
            part for part, key in self.settings_keys.items() if summary.get(part, {}).get("settings") == key
        )

    def learn(self, parts: Iterable[str]) -> None:
        self.known_good = self.known_good.union(parts)

    def learn_from(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions if len(self.known_good) < len(self.settings_keys) else ():
            self.learn([INPUT, LLM] if decision.llm else [INPUT])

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
        return [
            failure
            for failure in (*self._committed, *failures)
            if (INPUT if failure.reason in _INPUT_REASONS else LLM) not in self.known_good
        ]
