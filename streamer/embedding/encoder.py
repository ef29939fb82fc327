"""A transformers model as a batched, cached text encoder."""

import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import structlog
import torch
from cachetools import LRUCache
from transformers import AutoModel, AutoTokenizer

from streamer.embedding import int8
from streamer.embedding.hardware import (
    choose_device,
    dtype_for,
    in_parts_that_fit,
    length_batches,
    loading,
    lower_priority,
)
from streamer.embedding.pooling import POOLING_FILE, pool, stated_pooling
from streamer.embedding.vectors import Floats, pack, unpack
from streamer.errors import Stop
from streamer.records.pairs import Pair
from streamer.settings.sections import EmbedderSettings

log = structlog.get_logger()

_INT8_COSINE = 0.98
_PROBES = ("usb c cable", "Waterproof hiking boots for women, size 8", "Kaffeemaschine mit Mahlwerk", "cheap flights")


class Encoder:
    def __init__(self, settings: EmbedderSettings) -> None:
        self._settings = settings
        self.device = choose_device(settings.device)
        with loading("embedder.model", settings.model):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(settings.model)
            self.model: Any = AutoModel.from_pretrained(settings.model, dtype=torch.float32).eval()
            self.pooling = stated_pooling(settings.model) if settings.pooling == "auto" else settings.pooling
        if self.model.config.is_encoder_decoder:
            self.model = self.model.get_encoder()
        self._max_tokens = min(settings.max_tokens, self.tokenizer.model_max_length)
        self.dimension: int = self.model.config.hidden_size
        self.fingerprint = self._fingerprint()
        self._int8 = self._int8_layers()
        self.precision = self._set_precision()
        self.hardware = f"{self.device}, in {self.precision}"
        self._cache: LRUCache[str, bytes] = LRUCache(settings.cache_size)
        self._lock = threading.Lock()  # for the cache and the tokenizer
        log.info("embedder loaded", device=str(self.device), precision=self.precision, pooling=self.pooling)

    def embed(self, pairs: Sequence[Pair]) -> Floats:
        texts = [text for pair in pairs for text in self.texts(pair)]
        with self._lock:
            known = {text: self._cache[text] for text in texts if text in self._cache}
            unknown = [text for text in dict.fromkeys(texts) if text not in known]
            tokens = dict(zip(unknown, self.tokenize(unknown), strict=True)) if unknown else {}
        fresh = dict(self._encode(tokens))
        with self._lock:
            self._cache.update(fresh)
        known |= fresh
        return unpack(b"".join(known[text] for text in texts)).reshape(len(pairs), 2, self.dimension)

    def clear_cache(self) -> None:
        with self._lock:
            self._cache.clear()

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        (folder / POOLING_FILE).parent.mkdir(exist_ok=True)
        (folder / POOLING_FILE).write_bytes(orjson.dumps({"pooling_mode": self.pooling}))

    def texts(self, pair: Pair) -> tuple[str, str]:
        return self._settings.query_prefix + pair.plain.query, self._settings.ad_prefix + pair.plain.ad

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        only_ids = {"return_attention_mask": False, "return_token_type_ids": False}
        encoded = self.tokenizer(list(texts), truncation=True, max_length=self._max_tokens, **only_ids)
        tokens: list[list[int]] = encoded["input_ids"]
        return tokens

    def forward(self, rows: Sequence[list[int]]) -> torch.Tensor:
        return self._forward(rows, self._int8)

    def _forward(self, rows: Sequence[list[int]], layers: int8.Int8Bert | None) -> torch.Tensor:
        lengths = np.array([len(row) for row in rows])
        is_token = np.arange(max(1, lengths.max())) < lengths[:, None]
        # torch reads nested lists slowly, and a GPU would wait for that.
        padded = np.full(is_token.shape, self.tokenizer.pad_token_id or 0, dtype=np.int64)
        padded[is_token] = list(chain.from_iterable(rows))
        ids = torch.from_numpy(padded).to(self.device)
        mask = torch.from_numpy(is_token).to(self.device)
        if layers:
            states = layers(ids, mask)
        else:
            states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state.float()
        return torch.nn.functional.normalize(pool(states, mask, self.pooling), dim=1)

    def _encode(self, tokens: Mapping[str, list[int]]) -> Iterator[tuple[str, bytes]]:
        workers = torch.get_num_threads() if self._int8 else 1  # torch spreads each batch over the cores itself
        batches = length_batches({text: len(row) for text, row in tokens.items()}, self.device, workers)
        # Each caller has threads of its own, so that events never queue behind a bulk seeding.
        with ThreadPoolExecutor(workers, initializer=lower_priority) as threads:
            each = threads.map if self._int8 else map
            infer = partial(in_parts_that_fit, self._infer)
            results = each(infer, ([tokens[text] for text in batch] for batch in batches))
            for batch, vectors in zip(batches, results, strict=True):
                yield from zip(batch, vectors, strict=True)

    @torch.inference_mode()
    def _infer(self, rows: Sequence[list[int]]) -> list[bytes]:
        vectors = self.forward(rows).cpu().numpy()
        if not np.isfinite(vectors).all():
            raise Stop("the embedder returned NaN. Check its weights, or set embedder.precision=float32.")
        packed = pack(vectors)
        size = len(packed) // len(rows)
        return [packed[start : start + size] for start in range(0, len(packed), size)]

    def _set_precision(self) -> str:
        wanted = self._settings.precision
        if self._int8:
            return "int8"
        if wanted == "int8":
            raise Stop("embedder.precision: int8 needs a CPU, and a BERT whose vectors it keeps. Use auto.")
        with loading("embedder.model", self._settings.model):
            self.model.to(self.device, dtype_for(wanted, self.device))
        return str(self.model.dtype).removeprefix("torch.")

    def _int8_layers(self) -> int8.Int8Bert | None:
        if self._settings.precision not in ("auto", "int8") or self.device.type != "cpu":
            return None
        forward = partial(self._forward, self.tokenize(_PROBES))
        return int8.on_trial(self.model, forward, lambda exact, rough: (exact * rough).sum(1).mean() >= _INT8_COSINE)

    def _fingerprint(self) -> str:
        """Covers what decides the vector space. Precision and hardware only add rounding noise."""
        recipe = [self.pooling, self._max_tokens, self._settings.query_prefix, self._settings.ad_prefix]
        state = hashlib.sha256(orjson.dumps(recipe))
        # The pooler is unused, and is random in checkpoints that lack it. Sorting the digests keeps the
        # fingerprint the same when a release of transformers renames or reorders parameters.
        weights = (p.detach().contiguous() for name, p in self.model.named_parameters() if "pooler" not in name)
        for weight in sorted(hashlib.sha256(weight.numpy().data).digest() for weight in weights):
            state.update(weight)
        return state.hexdigest()[:16]
