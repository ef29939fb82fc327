import numpy as np
import pytest

from streamer.kafka.generations import newest_log
from tests.support.checks import direct_theta
from tests.support.cluster import events

NEW = {"TEST_EMBEDDER": "wider:24"}


def test_a_migration_keeps_every_label_and_reward_and_the_old_log_still_serves(cluster):
    cluster.seed()
    old = cluster.start()
    cluster.send_events(events(12))
    cluster.decisions(12)
    cluster.send_labels([*({"event_id": f"e{n}", "label": "relevant"} for n in range(10)), b"bad"])
    cluster.send_labels([{"event_id": "e9", "label": None}, {"event_id": "unseen", "label": "relevant"}])
    old.reaches("expert_labels_total", 32)
    cluster.dead_letters(1)
    assert "this very embedder" in cluster.command("migrate", toy_embedder=True).stderr

    assert cluster.command("migrate", toy_embedder=True, **NEW).returncode == 0
    before, after = cluster.model_log(), cluster.model_log(newest_log(cluster.topics))
    assert {key: r["judgment"] for key, r in after.items()} == {key: r["judgment"] for key, r in before.items()}
    assert "already serves" in cluster.command("migrate", toy_embedder=True, **NEW).stderr

    cluster.send_labels([{"event_id": "e10", "label": "irrelevant"}])  # between the copy and the restart
    old.reaches("model_records", 10, state="rewarded")
    old.stop()
    new = cluster.start(state=old.state, **NEW)
    cluster.send_events(events(1, "new"))
    cluster.send_labels({"event_id": key, "label": "relevant"} for key in ("e11", "new0"))
    new.reaches("model_records", 12, state="rewarded")
    assert new.metric("pool_size") == 32
    assert len(cluster.dead_letters()) == 1
    theta = direct_theta(cluster.model_log(newest_log(cluster.topics)).values(), 24, cluster.settings.bandit)
    assert new.metric("model_theta_norm") == pytest.approx(np.linalg.norm(theta), rel=1e-9)

    new.stop()
    cluster.start(state=old.state).reaches("model_records", 12, state="rewarded")
