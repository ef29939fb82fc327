"""Any OpenAI-compatible chat server, through the SDK."""

import asyncio
import os
from typing import Any

import openai
import orjson
import structlog
from pydantic import BaseModel, ValidationError

from streamer.errors import AskAgain, Pause, Reject, Retry, Stop
from streamer.events import Answer, Pair
from streamer.labeling.openai_errors import Suspect, classify, refused_parameter
from streamer.labeling.prompt import Prompt, Wording
from streamer.labeling.verdict import Token, VerdictReader
from streamer.settings import LlmSettings

log = structlog.get_logger()

_ROOM_TO_REASON = 8  # times llm.max_tokens
_HARMLESS = Pair("running shoes", "Lightweight running shoes")


# Servers leave out, or send as null, nearly anything that the SDK's own types require.
class _Scored(BaseModel):
    token: str
    logprob: float | None = None
    top_logprobs: "list[_Scored] | None" = None

    def as_token(self) -> Token:
        rivals = {top.token: top.logprob for top in self.top_logprobs or () if top.logprob is not None}
        return Token(self.token, -9999 if self.logprob is None else self.logprob, rivals)


class _Logprobs(BaseModel):
    content: list[_Scored] | None = None


class _Part(BaseModel):
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[_Choice]
    usage: _Usage | None = None


class OpenAiBackend:
    def __init__(self, settings: LlmSettings, wording: Wording) -> None:
        base_url = str(settings.base_url or os.environ.get("OPENAI_BASE_URL", "")) or None
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not key and not base_url:
            raise Stop(
                "OPENAI_API_KEY is not set. Set it, or STREAMER_LLM__BASE_URL for a server that needs no key, "
                "or STREAMER_LLM__BACKEND=local."
            )
        # The SDK's default pool of 1,000 connections would silently cap higher concurrency.
        limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=settings.concurrency + 1, keepalive_expiry=15)
        self._client = openai.AsyncOpenAI(
            api_key=key or "unused",
            base_url=base_url,
            max_retries=0,
            timeout=None,  # its limit is per read, and it reports a refused connection as a time-out
            http_client=openai.DefaultAioHttpClient(limits=limits),
        )
        self._settings = settings
        self._wording = wording
        self._prompt_version = wording.version
        self._reader = VerdictReader(wording.words)
        self._options: dict[str, Any] = {
            "temperature": 0,
            "logprobs": True,
            "top_logprobs": 5,  # the most that Azure allows
            "max_tokens": settings.max_tokens,
        }

    async def ask(self, prompt: Prompt, *, insist: bool = False) -> Answer:
        try:
            choice, usage = await self._complete(prompt, insist)
        except Suspect as suspect:
            choice, usage = await self._after_a_harmless_prompt(prompt, insist, suspect.reason)
        label = self._reader.label(choice.message.text, prompt.ad)
        # Reasoning that was cut off may end on a label that it was only weighing.
        if not label or (choice.finish_reason == "length" and "</" not in choice.message.text):
            raise AskAgain(
                "the LLM's answer names no clear label", usage.prompt_tokens or 0, usage.completion_tokens or 0
            )
        tokens = [scored.as_token() for scored in (choice.logprobs and choice.logprobs.content) or ()]
        return Answer(
            model=self._settings.model_name,
            prompt_version=self._prompt_version,
            label=label,
            probability=self._reader.probability(tokens, label, prompt.ad),
            prompt_tokens=usage.prompt_tokens or 0,
            completion_tokens=usage.completion_tokens or 0,
        )

    async def aclose(self) -> None:
        await self._client.close()

    async def _after_a_harmless_prompt(self, prompt: Prompt, insist: bool, reason: str) -> tuple[_Choice, _Usage]:
        """The event is at fault only if it fails both before and after one that passes."""
        try:
            await self._complete(self._wording.prompt(_HARMLESS), insist)
        except (Suspect, Reject):
            raise Pause(reason) from None
        try:
            return await self._complete(prompt, insist)
        except Suspect as suspect:
            raise suspect.if_the_events_fault from None

    async def _complete(self, prompt: Prompt, insist: bool) -> tuple[_Choice, _Usage]:
        try:
            completion = _Completion.model_validate_json(await self._post(prompt, insist))
            choice = completion.choices[0]
        except (ValidationError, IndexError):
            raise Retry("no_completion") from None
        if choice.finish_reason == "content_filter" or choice.message.refusal:
            raise Reject("content_filter", "the LLM refused or filtered its answer")
        if not choice.message.text.strip() and choice.finish_reason != "length":
            if choice.finish_reason != "stop":
                raise Retry("no_completion")
            raise Suspect("no_completion", AskAgain("the LLM's answer is empty"))
        return choice, completion.usage or _Usage()

    async def _post(self, prompt: Prompt, insist: bool) -> bytes:
        question = prompt.body
        if insist:
            question += "\nReply with exactly " + " or ".join(
                f"<Label>{w}</Label>" for w in self._wording.words.values()
            )
        messages = [{"role": "system", "content": prompt.instruction}, {"role": "user", "content": question}]
        while True:
            body = {"model": self._settings.model_name, "messages": messages, **self._options}
            if insist and "max_tokens" in body:
                body["max_tokens"] *= _ROOM_TO_REASON
            try:
                # `post` skips the typed layer, which costs more CPU than the request does.
                async with asyncio.timeout(self._settings.timeout_seconds):
                    return await self._client.post("/chat/completions", content=orjson.dumps(body), cast_to=bytes)
            except TimeoutError:
                raise Retry("timeout") from None
            except openai.APIConnectionError:
                raise Retry("unreachable") from None
            except openai.APIStatusError as error:
                if not (parameter := refused_parameter(error, body)):
                    raise classify(error) from None
                self._do_without(parameter)

    def _do_without(self, parameter: str) -> None:
        if self._options.pop(parameter, None) is None:
            return  # a call beside this one has seen to it
        log.info("the model refuses a parameter; going on without it", parameter=parameter)
        if parameter == "logprobs":
            self._options.pop("top_logprobs", None)
        elif parameter == "max_tokens":
            self._options["max_completion_tokens"] = self._settings.max_tokens * _ROOM_TO_REASON
