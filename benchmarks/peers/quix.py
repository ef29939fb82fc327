"""The same job as a Quix Streams application, batched by a sink."""

import json
import os

from quixstreams import Application
from quixstreams.sinks import BatchingSink

from benchmarks.peers.knn import BATCH, PREFIX, SERVERS, Labeler


class LabelingSink(BatchingSink):
    def write(self, batch):
        for result in labeler.label([item.value for item in batch]):
            producer.produce(PREFIX + "labeled-events", json.dumps(result), result["event_id"])
        producer.flush()


app = Application(
    SERVERS,
    consumer_group=PREFIX + "quix",
    auto_offset_reset="earliest",
    commit_every=BATCH,
    state_dir=os.environ["STREAMER_STATE__DIR"],
)
labeler, producer = Labeler(), app.get_producer()
app.dataframe(app.topic(PREFIX + "query-ad-events")).sink(LabelingSink())
app.run()
