"""A sentence-transformers model in a given precision. `int8` is its ONNX back end, quantised for this CPU."""

import tempfile

import torch
from sentence_transformers import SentenceTransformer, export_dynamic_quantized_onnx_model


def load(name, precision, device=None):
    if precision != "int8":
        return SentenceTransformer(name, device=device, model_kwargs={"dtype": precision})
    exported = SentenceTransformer(name, backend="onnx")
    kind = "avx512_vnni" if torch.cpu.get_capabilities().get("avx512_vnni") else "avx2"
    with tempfile.TemporaryDirectory() as folder:
        exported.save_pretrained(folder)
        export_dynamic_quantized_onnx_model(exported, kind, folder, file_suffix="int8")
        return SentenceTransformer(folder, backend="onnx", model_kwargs={"file_name": "onnx/model_int8.onnx"})
