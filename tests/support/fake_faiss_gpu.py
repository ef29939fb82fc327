"""FAISS's GPU calls, served by the CPU, with the real ones' ways of failing. TEST_GPU_FAULT names one more.

As a program, it is the index's GPU process with these calls in place.
"""

import os
import resource
import runpy
import signal
from pathlib import Path

import faiss

FAULT = os.environ.get("TEST_GPU_FAULT")


def fail_at(step):
    if f"abort at {step}" == FAULT:
        os.abort()
    if f"no memory at {step}" == FAULT:
        raise RuntimeError("cudaMalloc error out of memory")
    if f"hang at {step}" == FAULT:
        signal.pause()


class Resources:
    def __init__(self):
        fail_at("start")

    def setTempMemory(self, size):  # noqa: N802
        pass


class GpuIndex:
    def __init__(self, resources, number, index):
        fail_at("copy")
        self._index = faiss.clone_index(index)

    def add_with_ids(self, vectors, ids):
        fail_at("add")
        self._index.add_with_ids(vectors, ids)

    def search(self, vectors, count):
        fail_at("search")
        if count > 512 or getattr(self._index, "nprobe", 1) > 2_048:
            os.abort()
        return self._index.search(vectors, count)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faiss.StandardGpuResources = Resources
    faiss.index_cpu_to_gpu = GpuIndex
    runpy.run_path(Path(__file__).parents[2] / "streamer/evidence/gpu_process.py", run_name="__main__")
