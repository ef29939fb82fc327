import re
import time

from streamer.kafka.key_value import KeyValueTopic
from tests.support.cluster import as_label, events
from tests.support.fakes import shop
from tests.support.waiting import until


def test_seeds_and_no_event_calibrate_a_worker_once_and_a_learner_with_no_llm_says_so(cluster, llm):
    cluster.seed(500)
    keyless = cluster.start("learner", rehearsal__labels=500, llm__base_url=None, OPENAI_BASE_URL=None)
    until(lambda: "500 labelled pairs cannot be rehearsed" in cluster.status())
    assert "cannot rehearse: OPENAI_API_KEY" in keyless.log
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


DEFAULT = {"rehearsal__labels": None}


def test_a_new_deployment_rehearses_all_its_seeds_before_its_backlog(cluster, llm):
    cluster.seed(300)
    cluster.send_events(events(500))
    llm.holds = lambda ad: len(llm.asked) > 150
    worker = cluster.start(**DEFAULT)
    worker.reaches("model_calibrated", 1)
    until(lambda: "labelled pairs left to rehearse" in worker.get("/readyz")[1])
    assert (worker.get("/readyz")[0], worker.get("/healthz")[0], worker.metric("lag_events") > 0) == (503, 200, True)
    llm.holds = lambda ad: False
    assert {decision["calibrated"] for decision in cluster.decisions(500)} == {True}
    assert ["seed" in ad for ad in llm.asked] == [True] * 300 + [False] * 500
    assert worker.ready().metric("uncalibrated_decisions_total") == 0


def test_too_few_seeds_give_labels_that_say_so_and_later_seeds_are_waited_for(cluster):
    worker = cluster.start(**DEFAULT, selection__policy="none")
    cluster.seed(20)
    cluster.send_events(events(10))
    assert {decision["calibrated"] for decision in cluster.decisions(10)} == {False}
    worker.reaches("uncalibrated_decisions_total", 10)
    time.sleep(0.5)  # the labeler trusts its last look for so long
    cluster.seed(200)
    cluster.send_events(events(100, "later"))
    assert {decision["calibrated"] for decision in cluster.decisions(110)[10:]} == {True}


def test_a_roll_out_is_calibrated_beside_the_old_learner_and_the_roll_back_pays_nothing(cluster, llm):
    def labelled(name, **settings):
        """By a new labeler, with the calls that it made for rehearsals."""
        calls, before = len(llm.asked), len(cluster.decisions())
        cluster.send_events(events(50, name))
        labeler = cluster.start("labeler", **DEFAULT, **settings)
        decisions = cluster.decisions(before + 50)[before:]
        labeler.stop()
        (stamp,) = {(one["calibrated"], one["reference"]) for one in decisions}
        return *stamp, sum("seed" in ad for ad in llm.asked[calls:])

    cluster.seed(120)
    cluster.start("learner", **DEFAULT).reaches("model_records", 120, state="rehearsed")
    calibrated, new, rehearsals = labelled("rolled out", llm__model="another")
    assert (calibrated, rehearsals) == (True, 120)
    calibrated, old, rehearsals = labelled("rolled back")
    assert (calibrated, old != new, rehearsals) == (True, True, 0)
    assert not [key for key in KeyValueTopic(cluster.topics, cluster.topics.summary).read() if "rehearsal" in key]


def test_another_embedder_is_calibrated_while_the_old_ones_learner_still_runs(cluster):
    cluster.seed(120)
    old = cluster.start("learner", **DEFAULT)
    old.reaches("model_records", 120, state="rehearsed")
    assert cluster.command("migrate", toy_embedder=True, TEST_EMBEDDER="other").returncode == 0
    cluster.send_events(events(5))
    cluster.start(TEST_EMBEDDER="other", **DEFAULT)
    assert ({one["calibrated"] for one in cluster.decisions(5)}, old.metric("learner_active")) == ({True}, 1)
