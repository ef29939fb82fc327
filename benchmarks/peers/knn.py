"""The peers' job: sentence-transformers, flat FAISS and AsyncOpenAI, with the embedder in the precision given."""

import asyncio
import json
import os
from pathlib import Path

import faiss
from openai import AsyncOpenAI

from benchmarks.peers.model import load

BATCH = 256
SERVERS = os.environ["STREAMER_KAFKA__BOOTSTRAP_SERVERS"]
PREFIX = os.environ["STREAMER_KAFKA__PREFIX"]
INSTRUCTION = "Label the ad relevant or irrelevant to the query. Answer inside <Label></Label> tags."


def show(event):
    return f"<Query>{event['query']}</Query>\n<Ad>{event['ad']['title']}</Ad>\n"


class Labeler:
    def __init__(self):
        self._model = load("sentence-transformers/all-MiniLM-L6-v2", os.environ["PEER_PRECISION"])
        self._client = AsyncOpenAI(base_url=os.environ["STREAMER_LLM__BASE_URL"], api_key="unused")
        self._loop = asyncio.new_event_loop()
        self._slots = asyncio.Semaphore(32)
        pool, self._sides = json.loads(Path(os.environ["PEER_POOL"]).read_text()), []
        for label in ("relevant", "irrelevant"):
            members = [member for member in pool if member["label"] == label]
            index = faiss.IndexFlatIP(384)
            index.add(self._embed(members))
            self._sides.append((members, index))

    def label(self, events):
        vectors, prompts = self._embed(events), [""] * len(events)
        for members, index in self._sides:
            for row, found in enumerate(index.search(vectors, 3)[1]):
                prompts[row] += "".join(f"{show(members[n])}<Label>{members[n]['label']}</Label>\n\n" for n in found)
        return self._loop.run_until_complete(self._ask_all(events, prompts))

    def _embed(self, events):
        texts = [f"{event['query']} {event['ad']['title']}" for event in events]
        return self._model.encode(texts, normalize_embeddings=True)

    async def _ask_all(self, events, prompts):
        return await asyncio.gather(*map(self._ask, events, prompts))

    async def _ask(self, event, examples):
        messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": examples + show(event)}]
        async with self._slots:
            reply = await self._client.chat.completions.create(model="stub", messages=messages, logprobs=True)
        return event | {"label": "irrelevant" if "irrelevant" in reply.choices[0].message.content else "relevant"}
