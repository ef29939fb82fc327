"""A copy of a FAISS index on a GPU, held by a child process.

FAISS answers many CUDA errors by aborting the process: a mismatched driver, a card that it has no kernels for, and
some failures to get memory. The last can come at any call, so a trial at start-up would not be enough.
"""

import pickle
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from streamer.embedding.vectors import Floats

MOST_NEIGHBOURS = 512  # past this, the kernel for an IVF-SQ8 index runs out of shared memory
_MOST_PROBES = 2_048
_PATIENCE_SECONDS = 60
_EXIT_SECONDS = 5
_PROGRAM = str(Path(__file__).with_name("gpu_process.py"))


class GpuFailed(Exception):
    """The copy is of no more use. The message says why."""


class GpuCopy:
    """Every method blocks, and may raise GpuFailed. The process ends when this object is dropped. Not thread-safe."""

    def __init__(self, index: Any, number: int) -> None:
        if getattr(index, "nprobe", 1) > _MOST_PROBES:
            raise GpuFailed(f"it searches more than {_MOST_PROBES} lists")
        try:
            self._socket, theirs = socket.socketpair()
            with theirs:
                # -P keeps the program's neighbours from hiding other modules. In a session of its own, the process
                # gets no Ctrl-C, and so still serves while a worker drains.
                command = [sys.executable, "-P", _PROGRAM, str(number)]
                self._process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
                )
        except OSError as error:
            raise GpuFailed(f"its process cannot start: {error}") from None
        self._socket.settimeout(_PATIENCE_SECONDS)
        self._replies = self._socket.makefile("rb")
        weakref.finalize(self, _end, self._process, self._replies, self._socket)
        with self._naming_failures():
            self._send_index(index)
            self._reply()

    def add(self, ids: NDArray[np.int64], vectors: Floats) -> None:
        self._ask("add", vectors, ids)

    def search(self, vectors: Floats, count: int) -> NDArray[np.int64]:
        """The ids of each vector's neighbours, nearest first, and -1 where there are too few."""
        ids: NDArray[np.int64] = self._ask("search", vectors, count)
        return ids

    def _send_index(self, index: Any) -> None:
        """Streams it, since a serialised copy in memory would double a large index."""
        errors: list[OSError] = []

        def send(chunk: bytes) -> int:
            # An exception cannot pass through FAISS intact, so it is kept for afterwards.
            if not errors:
                try:
                    self._socket.sendall(chunk)
                except OSError as error:
                    errors.append(error)
            return len(chunk)

        faiss.write_index(index, faiss.PyCallbackIOWriter(send))  # type: ignore[attr-defined]
        if errors:
            raise errors[0]

    def _ask(self, action: str, vectors: Floats, argument: object) -> Any:
        with self._naming_failures():
            self._socket.sendall(pickle.dumps((action, vectors, argument)))
            return self._reply()

    def _reply(self) -> Any:
        reply = pickle.load(self._replies)
        if isinstance(reply, str):
            raise GpuFailed(reply.partition("\n")[0])
        return reply

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            _end(self._process)
            raise GpuFailed(f"its process gave no answer in {_PATIENCE_SECONDS} s") from None
        except (OSError, EOFError, pickle.UnpicklingError):
            _end(self._process)
            status = self._process.returncode or 0
            ending = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise GpuFailed(f"its process ended ({ending})") from None


def _end(process: subprocess.Popen[bytes], *connections: Any) -> None:
    process.kill()
    for connection in connections:
        connection.close()
    with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot be killed
        process.wait(_EXIT_SECONDS)
