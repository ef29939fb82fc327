"""Other tools doing the same jobs. Each runs as a program, in an environment that `make bench` installs."""

from benchmarks import ROOT

PEER_PYTHON = ROOT / ".venv/peers/bin/python"  # Quix Streams pins an older confluent-kafka than the worker needs


def peer_precisions(device=None):
    """Those that may be a peer's fastest. On a CPU, emulated bfloat16 would take many minutes."""
    from streamer.embedding.hardware import choose_device, dtype_for

    device = device or choose_device()
    native = str(dtype_for("auto", device)).removeprefix("torch.")
    if device.type == "cpu":
        return ["int8", native] if PEER_PYTHON.exists() else [native]  # int8 needs that environment's ONNX back end
    return list(dict.fromkeys([native, "float16", "float32"]))
