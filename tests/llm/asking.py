"""Ways to put prompts to a server through the real back end."""

import asyncio
import json
from contextlib import aclosing, suppress
from pathlib import Path

from aiohttp import web

from streamer.errors import Reject
from streamer.llm.backend import make_backend
from streamer.llm.caller import Caller
from streamer.llm.prompt import wording_for
from streamer.records.pairs import Pair
from streamer.settings import Settings


def case(name):
    return json.loads((Path(__file__).parent / f"cases/llm-{name}.json").read_text())


def response_of(case):
    body = case["body"]
    return web.Response(text=body if isinstance(body, str) else json.dumps(body), status=case.get("status", 200))


def settings_for(url, scale=None, **llm):
    return Settings(llm={"base_url": url, **llm}, scale=scale or {})


def prompt_for(settings, ad="an ad"):
    return wording_for(settings).prompt(Pair("query", ad))


def ask_once(settings, ad="an ad"):
    """One attempt, whose error is raised."""

    async def go():
        async with aclosing(make_backend(settings)) as backend:
            return await backend.ask(prompt_for(settings, ad))

    return asyncio.run(go())


def ask_in_turn(settings, ads=("an ad",), observe=lambda call: None):
    """As a command at a terminal does, which stops at an outage. An ad that is rejected gives None."""

    async def one(caller, ad):
        with suppress(Reject):
            return await caller.ask(prompt_for(settings, ad))

    async def go():
        async with aclosing(make_backend(settings)) as backend:
            caller = Caller(backend, settings, observe, patience=0)
            return [await one(caller, ad) for ad in ads]

    return asyncio.run(go())
