"""How a text's token states become one vector, as a sentence-transformers model states it."""

from pathlib import Path
from typing import Any

import orjson
import torch
from transformers.utils.hub import cached_file

from streamer.errors import Stop

POOLING_FILE = "1_Pooling/config.json"
_MODULES = ("Transformer", "Pooling", "Normalize")
_MODES = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "lasttoken": "last", "last": "last"}


def pool(states: torch.Tensor, mask: torch.Tensor, pooling: str) -> torch.Tensor:
    """Padding is on the right. The result is yet to be normalised, so a sum stands for the mean."""
    if pooling == "mean":
        return (states * mask[..., None]).sum(dim=1)
    return states[:, 0] if pooling == "cls" else states[torch.arange(len(states)), mask.sum(dim=1) - 1]


def stated_pooling(model: str) -> str:
    """A model whose own vectors we could not reproduce is refused."""
    modules = [module["type"].rpartition(".")[2] for module in _read(model, "modules.json") or ()]
    config = _read(model, POOLING_FILE) or {"pooling_mode": "mean"}
    flagged = [
        key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on
    ]
    named = config.get("pooling_mode") or flagged
    modes = [named] if isinstance(named, str) else named
    unknown = [f"a {name} layer" for name in modules if name not in _MODULES]
    if len(modes) != 1 or modes[0] not in _MODES:
        unknown.append(f"{' and '.join(modes) or 'no'} pooling")
    if unknown:
        raise Stop(
            f"embedder.model: '{model}' has {unknown[0]}, which is not supported. Choose another model, or set "
            "embedder.pooling to mean, cls or last to use its token states alone."
        )
    return _MODES[modes[0]]


def _read(model: str, name: str) -> Any:
    try:
        path = cached_file(model, name)
    except OSError:
        return None  # not a sentence-transformers model
    return orjson.loads(Path(str(path)).read_bytes())
