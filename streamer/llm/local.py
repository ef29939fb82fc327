"""A transformers model in this process. It scores the two labels rather than writing an answer."""

import asyncio
from dataclasses import dataclass
from typing import Any

import structlog
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from streamer.embedding.hardware import choose_device, dtype_for, loading
from streamer.errors import AskAgain, Reject, Stop
from streamer.llm.prompt import Prompt, Wording
from streamer.records.decisions import Answer
from streamer.records.pairs import likelier
from streamer.settings.sections import LlmSettings

log = structlog.get_logger()

# Padding is wasted work on a CPU, while a GPU needs large batches to be busy.
_BATCH_TOKENS = {"cpu": 512, "cuda": 16_384}
_LONGEST_PROMPT = 4_096  # for models with relative positions, which state no limit


@dataclass(eq=False)
class _Request:
    tokens: list[int]
    probability: float | None = None


class LocalBackend:
    def __init__(self, settings: LlmSettings, wording: Wording, device: torch.device | None = None) -> None:
        self._name = settings.model_name
        self._prompt_version = wording.version
        self._device = device or choose_device()
        with loading("llm.model", self._name):
            config = AutoConfig.from_pretrained(self._name)
            kind: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
            self._tokenizer: Any = AutoTokenizer.from_pretrained(self._name)
            self._model = kind.from_pretrained(self._name, dtype=dtype_for(settings.precision, self._device))
        self._model.to(self._device).eval()
        log.info("LLM loaded", model=self._name, device=str(self._device))
        self._seq2seq: bool = config.is_encoder_decoder
        self._limit: int = getattr(config, "max_position_embeddings", None) or _LONGEST_PROMPT
        self._stem, self._label_tokens = self._where_the_labels_part(wording)
        self._waiting: list[_Request] = []
        self._turn = asyncio.Lock()

    def _where_the_labels_part(self, wording: Wording) -> tuple[list[int], list[int]]:
        """The tokens that both labels start with, and the token at which each goes its own way."""
        space = " " if not self._seq2seq and wording.question.endswith((":", "?")) else ""
        one, other = (self._tokenizer.encode(space + w, add_special_tokens=False) for w in wording.words.values())
        for place, tokens in enumerate(zip(one, other, strict=False)):
            if tokens[0] != tokens[1]:
                return one[:place], list(tokens)
        raise Stop(f"{self._name} cannot tell prompt.relevant_word from prompt.irrelevant_word; choose others.")

    async def ask(self, prompt: Prompt, *, insist: bool = False) -> Answer:
        request = _Request(self._tokenizer.encode(prompt.text))
        if len(request.tokens) + len(self._stem) > self._limit:
            raise Reject("too_long", f"the prompt is over the model's {self._limit} tokens; lower prompt.max_chars")
        self._waiting.append(request)
        try:
            # Whoever holds the turn scores a batch: its own prompt, and those that queued behind it.
            async with self._turn:
                while request.probability is None:
                    await self._score_next_batch()
        finally:
            self._waiting.remove(request)
        if not 0 <= request.probability <= 1:
            raise AskAgain("the model's scores are NaN; try llm.precision=float32")
        return Answer(
            model=self._name,
            prompt_version=self._prompt_version,
            label=likelier(request.probability),
            probability=request.probability,
            prompt_tokens=len(request.tokens),
            completion_tokens=1,
        )

    async def shutdown_date(self) -> None:
        return None

    async def aclose(self) -> None:
        return None

    async def _score_next_batch(self) -> None:
        batch = [request for request in self._waiting if request.probability is None]
        longest = max(len(request.tokens) for request in batch)
        del batch[max(1, _BATCH_TOKENS[self._device.type] // longest) :]
        scores = await asyncio.to_thread(self._score, [request.tokens for request in batch])
        for request, probability in zip(batch, scores, strict=True):
            request.probability = probability

    @torch.inference_mode()
    def _score(self, prompts: list[list[int]]) -> list[float]:
        rows = [torch.tensor(tokens if self._seq2seq else tokens + self._stem) for tokens in prompts]
        side = "right" if self._seq2seq else "left"
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, side).to(self._device)
        mask = (ids >= 0).long()
        extras: dict[str, Any]
        if self._seq2seq:
            start = [self._model.config.decoder_start_token_id, *self._stem]
            extras = {"decoder_input_ids": torch.tensor([start] * len(rows), device=self._device)}
        else:
            extras = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": 1}
        logits = self._model(input_ids=ids.clamp(min=0), attention_mask=mask, use_cache=False, **extras).logits
        probabilities: list[float] = logits[:, -1, self._label_tokens].float().softmax(1)[:, 0].tolist()
        return probabilities
