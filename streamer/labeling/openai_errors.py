"""What each HTTP error of an OpenAI-compatible server calls for.

Servers quote prompts and keys in their messages, so those are matched here and never passed on.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import openai

from streamer.errors import Pause, Reject, Retry

_LONGEST_WAIT = 600.0
_OPTIONAL = ("top_logprobs", "logprobs", "temperature", "max_tokens", "max_completion_tokens")
_UNSUPPORTED = re.compile(r"support|unknown|unrecogni[sz]ed|not (allowed|permitted|enabled)|deprecated|extra")
_NO_QUOTA = re.compile(r"insufficient_quota|billing_")
_FILTERED = re.compile(r"content_filter|content_policy|invalid_prompt")
_TOO_LONG = re.compile(r"context[ _](length|size|window)|too long|too many tokens|string_above_max_length")


class Suspect(Exception):
    """A failure that may be this event's or the server's."""

    def __init__(self, reason: str, if_the_events_fault: Reject) -> None:
        super().__init__(reason)
        self.reason = reason
        self.if_the_events_fault = if_the_events_fault


def refused_parameter(error: openai.APIStatusError, sent: Collection[str]) -> str | None:
    if error.status_code not in (400, 403, 422):
        return None
    said = str(error.body).lower()
    if _TOO_LONG.search(said) or _FILTERED.search(said):
        return None
    named = [name for name in _OPTIONAL if name in sent and re.search(rf"\b{name}\b", said)]
    return named[0] if named and (error.param in named or _UNSUPPORTED.search(said)) else None


def classify(error: openai.APIStatusError) -> Exception:
    status, said = error.status_code, str(error.body).lower()
    wait = _hinted_wait(error.response.headers)
    if status == 402 or _NO_QUOTA.search(f"{error.code} {error.type}"):
        return Pause("quota_exhausted", wait)
    if status == 429:
        return Retry("rate_limited", wait)
    if status >= 500 or status in (408, 409):
        return Retry("server_error", wait)
    if status == 401:
        return Pause("bad_key")
    if status == 404:
        return Pause("unknown_model_or_url")
    if _FILTERED.search(said):
        return Reject("content_filter", "the LLM server filtered the prompt")
    if status == 413 or _TOO_LONG.search(said):
        return Reject("too_long", "the prompt is too long for the model; lower prompt.max_chars")
    refusal = Reject("refused", f"the LLM server refused this prompt with HTTP {status}, and accepts others")
    return Suspect("forbidden" if status == 403 else "bad_request", refusal)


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
