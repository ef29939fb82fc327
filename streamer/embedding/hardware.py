"""Where torch models run, in what precision, and how they are loaded."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch
import transformers

from streamer.errors import Stop
from streamer.settings.sections import Precision

# Padding is wasted work on a CPU, while a GPU needs large batches to be busy.
_BATCH_TOKENS = {"cpu": 384, "cuda": 32_768, "mps": 8_192}
_FEWEST_TOKENS = 64  # below this, a second core would only read the weights again

T = TypeVar("T")

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (device.index or 0) >= counts[device.type]:
        raise Stop(f"embedder.device: torch finds no {name}. Use auto or cpu; CUDA needs NVIDIA's driver 580 or later.")
    return device


def dtype_for(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 only where the hardware has it: emulated, it is slower than float32."""
    if precision != "auto":
        return torch.bfloat16 if precision == "bfloat16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and any(
            torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16")
        )
    return torch.bfloat16 if native else torch.float32


def length_batches(lengths: Mapping[T, int], device: torch.device, workers: int) -> list[list[T]]:
    """Texts of like length together, in enough batches for that many threads."""
    limit = _BATCH_TOKENS[device.type]
    if workers > 1:
        limit = min(limit, max(_FEWEST_TOKENS, sum(lengths.values()) // workers))
    waiting, batches = sorted(lengths, key=lambda text: -lengths[text]), []
    while waiting:
        size = max(1, limit // max(1, lengths[waiting[0]]))
        batches.append(waiting[:size])
        del waiting[:size]
    return batches


def lower_priority() -> None:
    """Lowers this thread's priority, so that short work, such as an LLM's answer, never waits for a core."""
    if sys.platform == "linux":  # elsewhere it would apply to the whole process
        os.nice(10)


def release_memory() -> None:
    """After a large job. glibc keeps what a thread has freed for that thread alone, and torch a GPU's for itself."""
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def loading(setting: str, model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise Stop(f"{setting}: cannot load '{model}'. Give a hub name or a model folder. ({cause})") from None
