"""A plain confluent-kafka loop: take a batch, label it, produce it, commit."""

import json

from confluent_kafka import Consumer, Producer

from benchmarks.peers.knn import BATCH, PREFIX, SERVERS, Labeler

labeler, producer = Labeler(), Producer({"bootstrap.servers": SERVERS})
settings = {"group.id": PREFIX + "loop", "auto.offset.reset": "earliest", "enable.auto.commit": False}
consumer = Consumer({"bootstrap.servers": SERVERS, **settings})
consumer.subscribe([PREFIX + "query-ad-events"])
while True:
    if events := [json.loads(message.value()) for message in consumer.consume(BATCH, 0.1) if not message.error()]:
        for result in labeler.label(events):
            producer.produce(PREFIX + "labeled-events", json.dumps(result), result["event_id"])
        producer.flush()
        consumer.commit(asynchronous=False)
