"""Send one event to be labelled, and an expert's label for it."""

import json
import os

from confluent_kafka import Producer

servers = os.environ.get("STREAMER_KAFKA__BOOTSTRAP_SERVERS", "127.0.0.1:9092")
prefix = os.environ.get("STREAMER_KAFKA__PREFIX", "")
producer = Producer({"bootstrap.servers": servers, "enable.idempotence": True, "message.timeout.ms": 30_000})


def check(error, message):
    if error:
        raise SystemExit(f"not delivered to {message.topic()}: {error}")


def send(topic, record):
    producer.produce(prefix + topic, json.dumps(record), key=record["event_id"], on_delivery=check)


ad = {"title": "Ridge Runner 4", "description": "A light trail running shoe with a rock plate"}
send("query-ad-events", {"event_id": "example-1", "query": "trail shoes", "ad": ad})
# In real life this comes hours or days later, and for only a few events.
send("expert-labels", {"event_id": "example-1", "label": "relevant", "source": "example"})
producer.flush()
