"""A BERT's layers in 8-bit integers on ONNX Runtime, which is the fastest way on a CPU.

The graph is built from the weights in hand, so it serves an adapted encoder too and needs no export step.
Tokens of all texts are packed into one matrix. Only attention, a small part of the work, sees any padding.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

_LEVELS = 63  # of 127: without VNNI, the CPU adds products in 16 bits, and full-range weights would overflow them


def _supports(model: Any) -> bool:
    config = model.config
    absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    return config.model_type in ("bert", "roberta", "xlm-roberta") and config.hidden_act == "gelu" and absolute


class Int8Bert:
    def __init__(self, model: Any, *, only_first: bool = False) -> None:
        """A classifier reads only each text's first token, which spares most of the last layer."""
        self._only_first = only_first
        tables = model.embeddings
        first = 0 if model.config.model_type == "bert" else tables.padding_idx + 1
        self._words = tables.word_embeddings.weight.detach().numpy()
        self._positions = tables.position_embeddings.weight[first:].detach().numpy()
        self._types = tables.token_type_embeddings.weight.detach().numpy()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # whole batches run side by side, which wastes less than splitting each
        graph = _Graph().of(model, only_first)
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def __call__(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor | None = None) -> torch.Tensor:
        real, places = mask.numpy(), np.argwhere(mask.numpy())
        spread = np.maximum(real.cumsum() - 1, 0).reshape(real.shape)  # a padding place repeats the token before it
        offsets = self._positions[places[:, 1]] + self._types[0 if types is None else types.numpy()[real]]
        inputs = {
            "states": self._words[ids.numpy()[real]] + offsets,
            "lengths": real.sum(1, dtype=np.int32),
            "spread": spread,
            "places": places,
        }
        (states,) = self._session.run(None, inputs)
        return torch.from_numpy(states[:, None] if self._only_first else states[spread])


def on_trial(
    model: Any,
    forward: Callable[[Int8Bert | None], torch.Tensor],
    is_close: Callable[[torch.Tensor, torch.Tensor], object],
    *,
    only_first: bool = False,
) -> Int8Bert | None:
    """Return the model's layers in 8 bits, or None if they cannot stand in for it.

    Some models have outliers that 8 bits cannot hold. So `forward` runs a few probes, first with None for the exact
    layers and then with these, and `is_close` compares the two results.
    """
    if not _supports(model):
        return None
    with torch.inference_mode():
        layers = Int8Bert(model, only_first=only_first)
        return layers if is_close(forward(None), forward(layers)) else None


class _Graph:
    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._names = map(str, count())

    def of(self, model: Any, only_first: bool) -> bytes:
        states = self._normalise("states", model.embeddings.LayerNorm)
        for layer in model.encoder.layer:
            attended = self._attend(layer.attention.self, states)
            if only_first and layer is model.encoder.layer[-1]:
                firsts = self._node("Gather", "spread", torch.tensor(0), axis=1)
                attended, states = (self._node("Gather", part, firsts) for part in (attended, states))
            states = self._residual(layer.attention.output, attended, states)
            wide = self._node("com.microsoft:Gelu", self._linear(states, layer.intermediate.dense))
            states = self._residual(layer.output, wide, states)
        declare, packed = helper.make_tensor_value_info, ["tokens", model.config.hidden_size]
        inputs = [
            declare("states", TensorProto.FLOAT, packed),
            declare("lengths", TensorProto.INT32, ["texts"]),
            declare("spread", TensorProto.INT64, ["texts", "width"]),  # the token at each place
            declare("places", TensorProto.INT64, ["tokens", 2]),  # the place of each token
        ]
        outputs = [declare(states, TensorProto.FLOAT, [None, model.config.hidden_size])]
        graph = helper.make_graph(self._nodes, "bert", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        serialised: bytes = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
        return serialised

    def _attend(self, attention: Any, states: str) -> str:
        linears, heads = (attention.query, attention.key, attention.value), attention.num_attention_heads
        parts = (self._node("Gather", self._linear(states, linear), "spread") for linear in linears)
        attended = self._node("com.microsoft:MultiHeadAttention", *parts, "", "lengths", num_heads=heads)
        return self._node("GatherND", attended, "places")

    def _residual(self, block: Any, inner: str, skipped: str) -> str:
        # SkipLayerNormalization does both in one node, and takes four times as long.
        return self._normalise(self._node("Add", self._linear(inner, block.dense), skipped), block.LayerNorm)

    def _normalise(self, states: str, norm: torch.nn.LayerNorm) -> str:
        return self._node("LayerNormalization", states, norm.weight, norm.bias, epsilon=norm.eps)

    def _linear(self, states: str, linear: torch.nn.Linear) -> str:
        scales = linear.weight.abs().amax(dim=1).clamp(min=1e-9) / _LEVELS
        weights = (linear.weight.T / scales).round().to(torch.int8)
        return self._node("com.microsoft:DynamicQuantizeMatMul", states, weights, scales, "", linear.bias)

    def _node(self, operator: str, *inputs: str | torch.Tensor, **attributes: Any) -> str:
        names, output = [one if isinstance(one, str) else self._constant(one) for one in inputs], next(self._names)
        domain, _, operator = operator.rpartition(":")
        self._nodes.append(helper.make_node(operator, names, [output], domain=domain, **attributes))
        return output

    def _constant(self, tensor: torch.Tensor) -> str:
        self._constants.append(numpy_helper.from_array(tensor.detach().numpy(), name := next(self._names)))
        return name
