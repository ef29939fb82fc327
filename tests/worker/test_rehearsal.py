import re

from tests.support.cluster import as_label
from tests.support.fakes import shop
from tests.support.waiting import until


def test_seeds_and_no_event_calibrate_a_worker_once_and_a_learner_with_no_llm_says_so(cluster, llm):
    cluster.seed(500)
    keyless = cluster.start("learner", rehearsal__labels=500, llm__base_url=None, OPENAI_BASE_URL=None)
    until(lambda: "500 labelled pairs cannot be rehearsed: OPENAI_API_KEY" in cluster.status())
    keyless.stop()

    worker = cluster.start(rehearsal__labels=500, budget__prompt_price=1)
    worker.reaches("model_records", 500, state="rehearsed")
    assert (worker.metric("model_calibrated"), worker.metric("accuracy_labels"), cluster.decisions()) == (1, 0, [])
    assert re.search("rehearsing labelled pairs: 500 calls .* costing about", worker.log)
    worker.reaches("rehearsals_due", 0)
    assert (len(llm.asked), llm.most_in_flight <= 16) == (500, True)
    cluster.start("labeler", rehearsal__labels=500).reaches("model_digest", worker.metric("model_digest"))


def test_labelling_waits_for_the_seeds_that_came_with_the_events(cluster):
    seeds = shop(1_500, "seed")
    cluster.send_labels(map(as_label, seeds))
    cluster.send_events(one.event.model_dump() for one in seeds[::50])
    cluster.start()
    assert {decision["decided_by"] for decision in cluster.decisions(30)} == {"expert"}
