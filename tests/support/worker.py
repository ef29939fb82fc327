"""The real worker with a toy embedder, so that it starts without torch.

SIGUSR1 makes it kill itself at the worst moment: with records delivered, and their offsets not yet committed.
"""

import os
import resource
import signal
import sys

from streamer.cli.common import start
from streamer.cli.run import serve
from streamer.worker.kafka import Kafka
from streamer.worker.service import Service
from tests.support.fakes import WordEmbedder


class DoomedProducer:
    armed = False

    def __init__(self, producer):
        self._producer = producer

    def __getattr__(self, name):
        if name in ("flush", "commit_transaction") and self.armed:
            self._producer.flush(5)
            os.kill(os.getpid(), signal.SIGKILL)
        return getattr(self._producer, name)


if __name__ == "__main__":
    real_producer = Kafka.producer
    Kafka.producer = lambda *args: DoomedProducer(real_producer(*args))
    signal.signal(signal.SIGUSR1, lambda *_: setattr(DoomedProducer, "armed", True))
    if room := os.environ.get("TEST_DISK_BYTES"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(room), int(room)))
    embedder = WordEmbedder(fingerprint=os.environ.get("TEST_EMBEDDER", "words"))
    serve(Service(start(None, quiet=False), sys.argv[1], embedder))
