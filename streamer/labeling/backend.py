"""The interface of an LLM back end."""

from typing import Protocol

from streamer.events import Answer
from streamer.labeling.prompt import Prompt, wording_for
from streamer.settings import Settings


class Backend(Protocol):
    async def ask(self, prompt: Prompt, *, insist: bool = False) -> Answer:
        """One attempt. `insist` follows an unreadable answer. Raises Retry, Pause, AskAgain or Reject."""

    async def aclose(self) -> None: ...


def make_backend(settings: Settings) -> Backend:
    # Each of these imports takes seconds.
    if settings.llm.backend == "local":
        from streamer.labeling.local import LocalBackend

        return LocalBackend(settings.llm, wording_for(settings))
    from streamer.labeling.openai import OpenAiBackend

    return OpenAiBackend(settings.llm, wording_for(settings))
