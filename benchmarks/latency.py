"""How long the worker itself takes, at half of the load that its LLM slots could carry."""

import json
import math
import threading
import time
from contextlib import closing
from datetime import datetime

import numpy as np

from benchmarks.rig import LONG_TAIL, broker, rig
from benchmarks.throughput import start
from benchmarks.traffic import distinct, labelled
from streamer.kafka.reader import Reader

MEDIAN = 0.4


def percentiles(seconds):
    return dict(zip(("p50_ms", "p99_ms"), 1000 * np.quantile(seconds, [0.5, 0.99]), strict=True))


def paced(made, events, rate, sent):
    begun = time.monotonic()
    for number, event in enumerate(events):
        time.sleep(max(0, begun + number / rate - time.monotonic()))
        sent[event["event_id"]] = time.time()
        made.producer.produce(made.topics.events.name, json.dumps(event), event["event_id"])


def waits_for(made, events, rate):
    """For each event, the seconds to its being read with read_committed: from its sending, and from its answer."""
    with closing(Reader(made.kafka, made.topics.decisions.name, "bench")) as reader:
        sent, waits = {}, []
        reader.start([0], made.topics.ends(made.topics.decisions))
        threading.Thread(target=paced, args=(made, events, rate, sent)).start()
        while len(waits) < len(events):
            for record in reader.read(100, 0.1):
                answered = datetime.fromisoformat(json.loads(record.value)["decided_at"]).timestamp()
                waits.append(time.time() - np.array([sent[record.key.decode()], answered]))
    return np.array(waits).T


def delay(seconds: float = 40):
    """The delay that the worker adds to a constant LLM's, and the wait for order and commit under a long tail."""
    with broker() as address:
        for spread in (0, LONG_TAIL):
            with rig(address, MEDIAN, spread) as made:
                start(made, "streamer", "auto")
                rate = 16 / (MEDIAN * math.exp(spread**2 / 2))
                whole, after_answer = waits_for(made, distinct(round(rate * seconds), "e"), rate)
                measure, waits = ("wait for order", after_answer) if spread else ("added delay", whole - MEDIAN)
                yield {"measure": measure, "events_a_second": rate, **percentiles(waits)}


def seeding(labels: int = 30_000):
    """The added delay while a bulk seeding brings checkpoints and the training of both indexes. Toy embedder."""
    with broker() as address, rig(address, MEDIAN) as made:
        worker, waits = made.seeded_worker(real=False, TEST_EMBEDDER="words:384"), []
        made.rate(distinct(20, "warm"))
        made.send_labels(labelled(distinct(labels, "bulk")))
        while worker.log.count("index rebuilt") < 2:
            waits.extend(waits_for(made, distinct(100, f"{len(waits)}-"), 20)[0] - MEDIAN)
        lost = worker.log.count("partitions revoked")
        yield {"events": len(waits), **percentiles(waits), "max_ms": 1000 * max(waits), "partitions_lost": lost}


def learning(labels: int = 150):
    """From an expert label produced to its reward in use on a worker that is not the learner, under load."""
    with broker() as address, rig(address, MEDIAN) as made:
        made.worker(role="learner")
        labeler, judged = made.seeded_worker(role="labeler"), labelled(distinct(labels, "judged"))
        made.rate(judged)
        threading.Thread(target=paced, args=(made, distinct(labels * 8, "load"), 40, {})).start()
        sent, waits, begun = [], [], time.time()
        while len(waits) < labels:
            if len(sent) < min(labels, 5 * (time.time() - begun)):
                sent.append(time.time())
                made.send_labels([{key: judged[len(sent) - 1][key] for key in ("event_id", "label")}])
            in_use = int(labeler.metric("model_records", state="rewarded"))
            waits += [time.time() - moment for moment in sent[len(waits) : in_use]]
            time.sleep(0.05)
        yield percentiles(waits)
