"""The interface of an LLM back end."""

from datetime import date
from typing import Protocol

import structlog

from streamer.events import Answer
from streamer.labeling.prompt import Prompt, wording_for
from streamer.settings import Settings

log = structlog.get_logger()


class Backend(Protocol):
    async def ask(self, prompt: Prompt, *, insist: bool = False) -> Answer:
        """One attempt. `insist` follows an unreadable answer. Raises Retry or Reject."""

    async def shutdown_date(self) -> date | None:
        """When the server says that it will withdraw the model."""

    async def aclose(self) -> None: ...


def make_backend(settings: Settings) -> Backend:
    # Each of these imports takes seconds.
    if settings.llm.backend == "local":
        from streamer.labeling.local import LocalBackend

        return LocalBackend(settings.llm, wording_for(settings))
    from streamer.labeling.openai import OpenAiBackend

    return OpenAiBackend(settings.llm, wording_for(settings))


async def warn_of_shutdown(backend: Backend) -> str | None:
    if not (day := await backend.shutdown_date()):
        return None
    log.warning(warning := f"the LLM server lists a shutdown date for this model: {day}. Choose another llm.model")
    return warning
