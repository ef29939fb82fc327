"""The form of request that a server accepts, worked out from its refusals. No I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from streamer.llm.openai_errors import Failure
from streamer.settings.sections import LlmSettings

_ROOM_TO_REASON = 8  # times llm.max_tokens
_LEAST_ROOM = 16
_LEAST_LASTING_ROOM = 256
_OPTIONAL = re.compile(
    r"\b(top_logprobs|logprobs|temperature|max_tokens|max_completion_tokens|reasoning_effort|store)\b"
)
_STORE = re.compile(r"\bstore\b")
_UNKNOWN_FIELD = re.compile(r"support|unknown|unexpected|unrecogni|extra|allowed|permitted")
_ECHOED_REQUEST = re.compile(r"""messages\\*["']: ?\[""")
_ECHOED_FIELD = re.compile(_OPTIONAL.pattern + r"""\\*["']: ?(true|false|\d|\\*["'])""")
# What to leave out, in turn, for a server that refuses a field without naming it. These are the newest fields.
_GUESSES = ({"reasoning_effort"}, {"store"}, {"reasoning_effort", "store"})
_NO_SYSTEM_ROLE = re.compile(
    r"roles must alternate|system (role|message|prompt|instruction)|developer instr|support 'system'"
)
_ROOM_DOES_NOT_FIT = re.compile(r"too large|too long|context[ _](length|size|window)|less than|at most|exceed|\bstream")
_MAY_BE_ABOUT_THE_FORM = ("bad_request", "forbidden", "key_withheld", "streaming_only")
_ABOUT_ROOM = re.compile(r"max_(completion_|new_)?tokens|in the completion|output tokens")


@dataclass(frozen=True)
class RequestForm:
    settings: LlmSettings
    dropped: frozenset[str] = frozenset()
    system_role: bool = True
    room: int | None = None  # for the answer, where the settings' own does not fit

    def body(self, instruction: str, question: str) -> dict[str, Any]:
        messages = [{"role": "system", "content": instruction}, {"role": "user", "content": question}]
        if not self.system_role:
            messages = [{"role": "user", "content": f"{instruction}\n\n{question}"}]
        fields = {"model": self.settings.model_name, "messages": messages, **self._options, **self.settings.extra_body}
        return {name: value for name, value in fields.items() if value is not None}

    def with_more_room(self) -> Self:
        return replace(self, room=_ROOM_TO_REASON * self._usual_room)

    def amended(self, failure: Failure) -> Self | None:
        """A form that might get past this refusal. Refusals can quote the prompt, so keep it only if it works."""
        if failure.status not in (400, 403, 422, 500):
            return None
        # An echo of the whole request names every field, whichever one is at fault.
        said = _ECHOED_FIELD.sub("", failure.said) if _ECHOED_REQUEST.search(failure.said) else failure.said
        if self.system_role and _NO_SYSTEM_ROLE.search(said):
            return replace(self, system_role=False)
        if _ABOUT_ROOM.search(said) and _ROOM_DOES_NOT_FIT.search(said):
            return replace(self, room=self._room // 4) if self._room // 4 >= _LEAST_ROOM else None
        if failure.status != 500 and failure.classify().reason not in _MAY_BE_ABOUT_THE_FORM:
            return None
        named = _OPTIONAL.findall(said)
        # "store" is an everyday word, in ads and in errors about other things.
        if not (failure.says(_STORE) and _UNKNOWN_FIELD.search(said)):
            named = [name for name in named if name != "store"]
        refused = [name for name in (failure.field("param"), *named) if name in self._droppable]
        return self._without(refused[0]) if refused else None

    def guesses(self) -> Iterator[Self]:
        """Forms that might get past a refusal which names no field. The first that works drops no more than it must."""
        return (replace(self, dropped=self.dropped | names) for names in _GUESSES if names <= self._droppable)

    def _without(self, parameter: str) -> Self:
        also = {"top_logprobs"} if parameter == "logprobs" else set()
        room = None if parameter == "max_tokens" else self.room
        return replace(self, dropped=self.dropped | {parameter} | also, room=room)

    def lasting(self) -> Self:
        """The form for later calls: the room that one long prompt left, or one retry needed, is no rule."""
        if self.room is None:
            return self
        return replace(self, room=min(max(self.room, _LEAST_LASTING_ROOM), self._usual_room))

    @property
    def _usual_room(self) -> int:
        # A model that wants `max_completion_tokens` counts its reasoning in them.
        return self.settings.max_tokens * (_ROOM_TO_REASON if "max_tokens" in self.dropped else 1)

    @property
    def _room(self) -> int:
        return self.room or self._usual_room

    @property
    def _droppable(self) -> set[str]:
        return self._options.keys() - self.settings.extra_body.keys()

    @property
    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            "temperature": 0,
            "logprobs": True,
            "top_logprobs": 5,  # the most that Azure allows
            "store": False,  # or the provider may keep the prompt, which holds a user's query
            "max_completion_tokens" if "max_tokens" in self.dropped else "max_tokens": self._room,
        }
        if self.settings.reasoning_effort != "default":
            options["reasoning_effort"] = self.settings.reasoning_effort
        return {name: value for name, value in options.items() if name not in self.dropped}
