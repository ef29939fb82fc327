import json
import sqlite3
from contextlib import closing

import pytest

from streamer.errors import Stop
from streamer.evidence.database import Corrupt
from streamer.learning import checkpoint
from streamer.learning.replica import Replica
from streamer.learning.updates import Entry
from streamer.settings import Settings
from streamer.worker.monitor.summary import summarise
from tests.learning.test_join import Learner, decisions, fresh_replica, label


@pytest.fixture(scope="module")
def log():
    return Learner().take([*decisions(), *(label(n, "relevant") for n in range(4))]).log


def opened(folder, generation="generation", topic_id="topic", **sections):
    return Replica(Settings(**sections), 4, generation, topic_id, folder)


@pytest.fixture
def saved(log, tmp_path):
    with closing(opened(tmp_path)) as replica:
        replica.apply(log[:12])
        replica.checkpoint()
        replica.apply(log[12:])  # lost, as in a crash
    return tmp_path / "checkpoint.sqlite"


@pytest.mark.parametrize("bandit", [{}, {"fit": "block", "reward": "discrete", "lambda_scalars": 5}])
def test_a_restart_resumes_at_the_last_checkpoint_under_any_bandit_settings(saved, log, bandit):
    resumed, rebuilt = opened(saved.parent, bandit=bandit), opened(None, bandit=bandit)
    assert (resumed.offset, resumed.pool.sizes.total(), resumed.model.fit.rows) == (12, 12, 2)
    for replica in (resumed, rebuilt):
        replica.apply(log)
        replica.refit()
    assert resumed.model.fit.theta.tolist() == rebuilt.model.fit.theta.tolist()
    assert resumed.records.get([entry.key for entry in log]) == rebuilt.records.get([entry.key for entry in log])


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"\x00" * len(data),
        lambda data: data.replace(b"colour", b"c0lour", 1),
        lambda data: data.replace(b'"offset":12', b'"offset":13'),
    ],
    ids=["empty", "truncated", "zeroed", "one text", "the offset"],
)
def test_a_damaged_checkpoint_is_discarded_aloud(saved, damage, capsys):
    saved.write_bytes(damage(saved.read_bytes()))
    replica = opened(saved.parent)
    assert (replica.offset, replica.pool.sizes.total()) == (0, 0)
    assert "truncated or corrupt" in capsys.readouterr().out


@pytest.mark.parametrize("damaged", [b"c0lour", b"c\xfflour"])
def test_a_checkpoint_too_large_to_read_through_yields_no_damaged_row(saved, damaged, monkeypatch):
    monkeypatch.setattr(checkpoint, "_READ_THROUGH_BYTES", 0)
    with closing(opened(saved.parent)) as sound:
        assert sound.offset == 12
    saved.write_bytes(saved.read_bytes().replace(b"colour", damaged))
    with pytest.raises(Corrupt, match="restart the worker"):
        opened(saved.parent)


@pytest.mark.parametrize(
    ("other", "said"), [({"generation": "x"}, "another embedder"), ({"topic_id": "x"}, "recreated")]
)
def test_another_logs_checkpoint_is_never_mixed_in(saved, other, said, capsys):
    assert opened(saved.parent, **other).offset == 0
    assert said in capsys.readouterr().out


def test_a_checkpoint_names_its_format_log_and_embedder(saved):
    with closing(sqlite3.connect(saved)) as db:
        header = json.loads(db.execute("SELECT body FROM header").fetchone()[0])
    assert (header["format_version"], header["topic_id"], header["generation"]) == (3, "topic", "generation")


def test_a_summary_is_of_one_offset_while_the_replica_moves_on(log):
    replica = opened(None)
    replica.apply(log[:12])
    replica.refit()
    before = summarise(replica)
    replica.apply(log)
    assert json.dumps(summarise(replica)) == json.dumps(before)
    replica.refit()
    after = summarise(replica)
    assert [(one["records"]["rewarded"], sum(one["pool"].values())) for one in (before, after)] == [(2, 12), (4, 14)]


def test_a_record_with_a_nan_is_refused_and_one_of_a_later_release_stops_the_worker(log):
    replica, record = fresh_replica(), json.loads(log[-1].value)
    record["trial"]["llm"]["probability"] = float("nan")
    assert replica.apply([*log[:-1], log[-1]._replace(value=json.dumps(record).encode())]) == 1
    assert replica.tallies["rewarded"] == 3
    with pytest.raises(Stop, match="upgrade this worker"):
        replica.apply([Entry(99, "k", b'{"schema_version": 4}')])
