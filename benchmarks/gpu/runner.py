"""Runs each check, prints what it finds, and sums up. A library that one check lacks does not stop the others."""

import tempfile
import traceback
from collections import Counter
from pathlib import Path

from benchmarks.gpu import checks
from streamer.errors import Stop


def run(device, pairs):
    """Returns why the run failed, or None."""
    try:
        print(describe(device), flush=True)
    except Stop as error:
        return f"FAILED: there is no GPU to check. {error}"
    outcomes = Counter()
    for name, check in checks.all_checks(pairs).items():
        with tempfile.TemporaryDirectory(prefix="streamer-gpu-") as folder:
            for outcome, detail in findings(check, device, Path(folder)):
                outcomes[outcome] += 1
                print(f"{outcome:<8} {name}: {detail}", flush=True)
    print(", ".join(f"{outcomes[outcome]} {outcome.lower()}" for outcome in ("passed", "FAILED", "skipped")))
    if outcomes["FAILED"]:
        return "FAILED: see above."
    if not outcomes["passed"]:
        return "FAILED: every comparison was skipped. docs/gpu.md says how to bring the libraries."
    return None


def describe(device):
    """Names the hardware, with torch alone. Raises Stop if it is not there."""
    try:
        import torch
    except ModuleNotFoundError:
        raise Stop("This Python has no torch: run `make install`.") from None
    if device == "cpu":
        return f"The CPU stands in for a GPU, so this says nothing about one. torch {torch.__version__}"
    card = torch.device(device)
    if card.type != "cuda" or not torch.cuda.is_available() or (card.index or 0) >= torch.cuda.device_count():
        raise Stop(f"torch {torch.__version__} finds no CUDA card at '{device}'.")
    return f"{torch.cuda.get_device_name(card)}, torch {torch.__version__}"


def findings(check, device, folder):
    try:
        yield from check(device, folder)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and missing.partition(".")[0] not in ("streamer", "benchmarks"):
            yield "skipped", f"{missing} is not installed"
        else:
            traceback.print_exc()
            yield "FAILED", f"{type(error).__name__}: {error}"
