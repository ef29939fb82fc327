"""Print labels as they are committed, until Ctrl-C."""

import json
import os
import sys
from contextlib import closing, suppress

from confluent_kafka import Consumer

settings = {
    "bootstrap.servers": os.environ.get("STREAMER_KAFKA__BOOTSTRAP_SERVERS", "127.0.0.1:9092"),
    "group.id": "example-consumer",
    "auto.offset.reset": "earliest",
    # Java's default is read_uncommitted, which also shows the labels of aborted transactions.
    "isolation.level": "read_committed",
}
with closing(Consumer(settings)) as consumer, suppress(KeyboardInterrupt):
    consumer.subscribe([os.environ.get("STREAMER_KAFKA__PREFIX", "") + "labeled-events"])
    while True:
        message = consumer.poll(1)
        if message is None:
            continue
        if message.error():
            print(message.error(), file=sys.stderr)
            continue
        decision = json.loads(message.value())
        print(decision["event_id"], decision["label"], f"{decision['probability']:.2f}", flush=True)
