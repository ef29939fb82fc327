"""Endless sample traffic for the compose stack: events, and for half of them a late expert label.

The pairs are the demo's, model-written and model-labelled. Offers added to the ads keep most events distinct.
"""

import csv
import json
import os
import random
import sys
import time
import uuid
from collections import deque
from pathlib import Path

from confluent_kafka import Producer

EVENTS_PER_SECOND = float(os.environ.get("EVENTS_PER_SECOND", "0.5"))
EXPERT_DELAY_SECONDS = float(os.environ.get("EXPERT_DELAY_SECONDS", "20"))

prefix = os.environ.get("STREAMER_KAFKA__PREFIX")
if not prefix:
    sys.exit("Set STREAMER_KAFKA__PREFIX to a prefix that only the samples use: a real pool must not get their labels.")

lines = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()[1:]
pairs = list(csv.DictReader(lines, delimiter="\t"))
# The topics appear once the worker is up, so records may have to wait for minutes.
producer = Producer(
    {
        "bootstrap.servers": os.environ["STREAMER_KAFKA__BOOTSTRAP_SERVERS"],
        "message.timeout.ms": 0,
        "topic.metadata.propagation.max.ms": 600_000,
    }
)


def send(topic, **record):
    producer.produce(prefix + topic, json.dumps(record), key=record["event_id"])
    producer.flush()


for number, pair in enumerate(pairs[::3]):
    seed = {"query": pair["query"], "ad": pair["title"], "label": pair["label"]}
    send("expert-labels", event_id=f"sample-seed-{number}", source="sample", **seed)

due = deque()
while True:
    pair, event_id = random.choice(pairs), f"sample-{uuid.uuid4()}"
    ad = f"{pair['title']}. {random.randrange(5, 60)}% off"
    send("query-ad-events", event_id=event_id, query=pair["query"], ad=ad, locale=random.choice(["en-US", "en-GB"]))
    if random.random() < 0.5:
        due.append((time.monotonic() + EXPERT_DELAY_SECONDS, event_id, pair["label"]))
    while due and due[0][0] < time.monotonic():
        _, event_id, label = due.popleft()
        send("expert-labels", event_id=event_id, label=label, source="sample")
    time.sleep(1 / EVENTS_PER_SECOND)
