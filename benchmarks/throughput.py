"""The worker beside its peers: with an instant LLM, and with a slow one that it should keep busy."""

import json
import time

from benchmarks.peers import PEER_PYTHON, peer_precisions
from benchmarks.rig import LONG_TAIL, POOL, broker, rig
from benchmarks.traffic import distinct, labelled, repeating
from tests.support.cluster import Worker


def start(made, name, precision, **settings):
    if name == "streamer":
        worker = made.seeded_worker(embedder__precision=precision, **settings)
        # With rewards in, the bandit explores and the calibrator runs, as in production.
        warm_up = distinct(256, "warm")
        made.rate(warm_up)
        made.send_labels({"event_id": e["event_id"], "label": e["label"]} for e in labelled(warm_up))
        worker.reaches("model_records", len(warm_up), state="rewarded")
        return
    (made.folder / "pool.json").write_text(json.dumps(POOL))
    own = {"PEER_PRECISION": precision, "PEER_POOL": made.folder / "pool.json"}
    own |= {"state__dir": made.folder / "peer", "metrics__port": 0}
    environment = {name: value for name, value in made.environment(**own).items() if name != "OMP_NUM_THREADS"}
    made.workers.append(Worker([PEER_PYTHON, "-m", f"benchmarks.peers.{name}"], environment, made.folder / "peer.log"))
    made.rate(distinct(256, "warm"))


def throughput(events: int = 3_072, contenders: str = ""):
    """Events a second with an instant LLM, from one partition. A contender is NAME:PRECISION, such as loop:float32."""
    peers = (f"{name}:{precision}" for precision in peer_precisions() for name in ("loop", "quix"))
    contenders = contenders or ",".join(["streamer:auto", *peers])
    with broker() as address:
        for contender in contenders.split(","):
            with rig(address) as made:
                start(made, *contender.split(":"))
                rates = {kind.__name__: made.rate(kind(events, kind.__name__)) for kind in (distinct, repeating)}
                yield {"contender": contender, **rates}


def slots(seconds: float = 40, contenders: str = "streamer:32,streamer:256,loop:32,quix:32"):
    """The share of LLM slots kept busy from one partition, under long-tailed latency with a median of 400 ms."""
    with broker() as address:
        for name, count in (contender.split(":") for contender in contenders.split(",")):
            with rig(address, 0.4, LONG_TAIL) as made:
                start(made, name, "auto" if name == "streamer" else peer_precisions()[0], llm__concurrency=count)
                made.send_events(distinct(round(int(count) / 0.4 * (seconds + 10)), "e"))
                time.sleep(10)
                calls, busy = made.llm.load(seconds)
                yield {"contender": name, "slots": count, "busy": busy / int(count), "calls_a_second": calls}


def scaling(seconds: float = 60):
    """Events a second from 1, 2 and 4 workers, each bound by its 8 LLM slots at 400 ms."""
    with broker() as address, rig(address, 0.4, partitions=4) as made:
        workers, alone = [made.seeded_worker(llm__concurrency=8)], None
        for count in (1, 2, 4):
            workers += [made.worker(llm__concurrency=8) for _ in range(count - len(workers))]
            for worker in workers:
                worker.reaches("assigned_partitions", 4 / count)
            rate = made.rate(distinct(round(20 * count * seconds), f"of{count}-"))
            alone = alone or rate
            yield {"workers": count, "events_a_second": rate, "of_linear": rate / (count * alone)}
