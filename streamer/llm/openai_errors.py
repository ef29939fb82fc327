"""What each error of an OpenAI-compatible server calls for, whether it comes as a status or inside a 200.

Servers quote prompts and keys in their messages, so those are matched here and never passed on.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Self

from streamer.errors import AskAgain, Pause, Reject, Retry, Throttled

_LONGEST_WAIT = 600.0
_MATCHED_CHARS = 20_000
_NO_QUOTA = re.compile(r"insufficient_quota|billing_")
_FILTERED = re.compile(r"content_filter|content_policy|invalid_prompt")
_TOO_LONG = re.compile(r"context[ _](length|size|window)|too long|too many tokens|string_above_max_length")
_OVER_THE_RATE_BY_ITSELF = re.compile(r"request (is )?too large")
_OUT_OF_ROOM = re.compile(r"(output|max_(completion_)?tokens)[^.]{0,40} (was |were )?reached")
# For errors inside a 200 that carry a name and no number.
_STATUS_BY_NAME = {
    429: re.compile(r"rate_?limit|resource_exhausted|too_many_requests"),
    401: re.compile(r"api_key|authentication|unauthenticated"),
    403: re.compile(r"permission"),
    404: re.compile(r"not_found"),
    400: re.compile(rf"invalid_(request|argument)|{_FILTERED.pattern}|{_TOO_LONG.pattern}"),
}


@dataclass
class Failure(Exception):
    status: int
    body: object
    headers: Mapping[str, str]

    @classmethod
    def inside_a_200(cls, error: object, headers: Mapping[str, str]) -> Self:
        failure = cls(502, error, headers)
        numbers = (failure.field(name) for name in ("code", "status", "status_code"))
        stated = [int(number) for number in numbers if re.fullmatch(r"[45]\d\d", number)]
        named = [status for status, names in _STATUS_BY_NAME.items() if names.search(failure.names)]
        failure.status = [*stated, *named, failure.status][0]
        return failure

    def field(self, name: str) -> str:
        return str(self.body.get(name) or "").lower() if isinstance(self.body, dict) else ""

    @property
    def names(self) -> str:
        return " ".join(map(self.field, ("code", "type", "status")))

    @cached_property
    def said(self) -> str:
        return str(self.body)[:_MATCHED_CHARS].lower()

    def classify(self) -> Retry | Reject:
        status, wait = self.status, _hinted_wait(self.headers)
        if status == 402 or _NO_QUOTA.search(self.names):
            return Pause("quota_exhausted", wait)
        if status == 429 and _OVER_THE_RATE_BY_ITSELF.search(self.said):
            return Reject("too_long", "the prompt alone is over the account's tokens a minute; lower prompt.max_chars")
        if status == 429:
            return Throttled(wait)
        if status >= 500 or status in (408, 409):
            return Retry("server_error", wait)
        if status == 401:
            return Pause("bad_key")
        if status == 404:
            return Pause("unknown_model_or_url")
        if _FILTERED.search(self.said):
            return Reject("content_filter", "the LLM server filtered the prompt")
        if status == 413 or _TOO_LONG.search(self.said):
            return Reject("too_long", "the prompt is too long for the model; lower prompt.max_chars")
        if _OUT_OF_ROOM.search(self.said):
            return AskAgain("the LLM ran out of tokens before it answered; raise llm.max_tokens")
        return Retry("forbidden" if status == 403 else "bad_request")


def _hinted_wait(headers: Mapping[str, str]) -> float:
    seconds = 0.0
    with suppress(KeyError, ValueError, TypeError):
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif headers["retry-after"][:1].isdigit():
            seconds = float(headers["retry-after"])
        else:
            seconds = (parsedate_to_datetime(headers["retry-after"]) - datetime.now(UTC)).total_seconds()
    return min(seconds, _LONGEST_WAIT) if seconds > 0 else 0.0
