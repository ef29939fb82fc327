"""The program that holds a copy of an index on a GPU. `gpu_copy.py` starts it, with the card's number as its argument.

Its standard input is a socket to the parent. That brings the index in FAISS's format, and then pickled requests, until
the parent closes it or dies. The index and each request get one pickled reply: a search's ids, None, or a string that
says what failed. It imports nothing from this package, so it runs wherever the parent's Python finds FAISS.
"""

import pickle
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import faiss

_SCRATCH_BYTES = 64 << 20  # the default takes a share of the card that torch needs


def replies(requests: BinaryIO, number: int) -> Iterator[object]:
    gpu_faiss: Any = faiss
    try:
        index = faiss.read_index(gpu_faiss.PyCallbackIOReader(requests.read))
        resources = gpu_faiss.StandardGpuResources()
        resources.setTempMemory(_SCRATCH_BYTES)
        index = gpu_faiss.index_cpu_to_gpu(resources, number, index)
        yield None
        while True:
            action, vectors, argument = pickle.load(requests)
            if action == "add":
                index.add_with_ids(vectors, argument)
                yield None
            else:
                yield index.search(vectors, argument)[1]
    except (RuntimeError, MemoryError) as error:
        yield str(error) or type(error).__name__


if __name__ == "__main__":
    parent = socket.socket(fileno=sys.stdin.fileno())
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError):  # each means that the parent has gone
        for reply in replies(parent.makefile("rb"), int(sys.argv[1])):
            parent.sendall(pickle.dumps(reply))
