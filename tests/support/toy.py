"""The real commands with a toy embedder, so that it starts without torch.

SIGUSR1 makes a worker kill itself at the worst moment: with records delivered, and their offsets not yet committed.
"""

import os
import resource
import signal
import threading

from streamer.cli.app import main
from streamer.embedding import embedder
from streamer.kafka.clients import Kafka
from tests.support.fakes import WordEmbedder


class DoomedProducer:
    armed = False

    def __init__(self, producer):
        self._producer = producer

    def __getattr__(self, name):
        is_labelers = threading.current_thread().name == "labeler"  # without transactions, only its repeats show
        if self.armed and (name == "commit_transaction" or (name == "flush" and is_labelers)):
            self._producer.flush(5)
            os.kill(os.getpid(), signal.SIGKILL)
        return getattr(self._producer, name)


if __name__ == "__main__":
    real_producer = Kafka.producer
    Kafka.producer = lambda *args: DoomedProducer(real_producer(*args))
    signal.signal(signal.SIGUSR1, lambda *_: setattr(DoomedProducer, "armed", True))
    if room := os.environ.get("TEST_DISK_BYTES"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(room), int(room)))
    name, _, dimension = os.environ.get("TEST_EMBEDDER", "words").partition(":")
    embedder.make_embedder = lambda settings: WordEmbedder(int(dimension or 16), name)
    main()
