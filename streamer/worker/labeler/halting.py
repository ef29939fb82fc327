"""Tells a bad deployment from a burst of bad records. No I/O.

Failures are the events' own once some record has given a label under the present settings. Until then only a few may
become dead letters. A `worker.max_failure_share` that the user has set takes the place of this rule.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from streamer.errors import Reject
from streamer.llm.prompt import prompt_key_for
from streamer.records.decisions import Decision
from streamer.records.pairs import digest
from streamer.settings import Settings

WINDOW = 100
KNOWN_GOOD_PREFIX = "known-good/"
_INPUT_REASONS = ("invalid", "too_large")
_WAY_OUT = "or set worker.max_failure_share=1 to send them all to dead-letters"


class HaltRule:
    def __init__(self, settings: Settings, topic: str) -> None:
        self.share = settings.worker.max_failure_share
        fields = (f"{name}={path}" for name, path in sorted(settings.input.fields.items()))
        self._input = f"{KNOWN_GOOD_PREFIX}input/{digest(topic, *fields)}"
        # All that decides whether the server takes a prompt.
        llm, selection = settings.llm, settings.selection
        server = llm.base_url and (llm.base_url.host, llm.base_url.port, llm.base_url.path)
        shape = llm.backend, server, llm.max_tokens, selection.per_label, selection.policy == "none"
        self._llm = f"{KNOWN_GOOD_PREFIX}llm/{digest(prompt_key_for(settings), str(shape))}"
        self.known_good: frozenset[str] = frozenset()  # keys of the settings that have given a label
        self._recent: deque[Reject | None] = deque(maxlen=WINDOW)

    def learn(self, keys: Iterable[str]) -> None:
        self.known_good |= {self._input, self._llm}.intersection(keys)

    def learn_from(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions if len(self.known_good) < 2 else ():
            self.learn([self._input, self._llm] if decision.llm else [self._input])

    def halt_reason(self, failures: Sequence[Reject | None]) -> str | None:
        """Why these outcomes, in which None is a label, may not be committed."""
        if self.share is not None:
            return self._over_the_share(failures, self.share)
        unexplained = [failure for failure in (*self._recent, *failures) if failure and not self._is_own(failure)]
        if len(unexplained) < WINDOW:
            return None
        last = unexplained[-1]
        check = (
            "input.topic, input.fields and registry.url"
            if last.reason in _INPUT_REASONS
            else "the llm and prompt settings"
        )
        return (
            f"{WINDOW} events have failed, and none has been labelled with these settings ({last.reason}: {last}). "
            f"Check {check} and restart, {_WAY_OUT}"
        )

    def record(self, failures: Iterable[Reject | None]) -> None:
        self._recent.extend(f for f in failures if self.share is not None or (f and not self._is_own(f)))

    def _is_own(self, failure: Reject) -> bool:
        return (self._input if failure.reason in _INPUT_REASONS else self._llm) in self.known_good

    def _over_the_share(self, failures: Iterable[Reject | None], share: float) -> str | None:
        window = self._recent.copy()
        for failure in failures:
            window.append(failure)
            if failure and len(window) - window.count(None) > share * WINDOW:
                return f"most recent events fail ({failure.reason}: {failure}). Fix the cause and restart, {_WAY_OUT}"
        return None
