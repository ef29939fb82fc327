"""A worker's own folder under `state.dir`. Workers that share the directory each take the first free one."""

import socket
import uuid
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from streamer.errors import Stop
from streamer.files.permissions import private_folder
from streamer.records.pairs import digest


class StateFolder:
    def __init__(self, state_dir: Path) -> None:
        try:
            self.path, self._lock = _claim(state_dir.resolve())
            marker = self.path / "id"
            if not marker.exists():
                marker.write_text(uuid.uuid4().hex)
            # The same across restarts, so that a restart settles the transaction that a crash left open;
            # and different for a copy of the folder, so that two workers never fence each other.
            self.worker_id = digest(marker.read_bytes().hex(), socket.gethostname(), str(self.path))
        except OSError as error:
            raise Stop(f"state.dir: cannot write to {state_dir} ({error.strerror}). Set STREAMER_STATE__DIR.") from None
        self.replica = self.path / "replica"
        self.ledger = self.path / "ledger.sqlite"
        self.spending = self.path / "spending.json"


def _claim(state_dir: Path) -> tuple[Path, FileLock]:
    if not state_dir.exists():  # one that the user made may hold other things
        private_folder(state_dir)
    numbers = count()
    while True:
        path = state_dir / f"worker-{next(numbers)}"
        private_folder(path)
        lock = FileLock(path / "lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return path, lock
