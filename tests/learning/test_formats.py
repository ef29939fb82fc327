"""What a release stored opens whole in every later one. Never regenerate these files: add a folder."""

import json
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from streamer.evidence.database import Database
from streamer.learning.ledger import Ledger, Place
from streamer.learning.replica import Entry, Replica
from streamer.learning.updates import read_update
from streamer.records.judges import agreement
from streamer.settings import Settings
from tests.support.checks import direct_theta
from tests.support.fakes import ESCI

V1 = Path(__file__).with_name("formats") / "v1"


def restore(dump, path):
    with closing(sqlite3.connect(path)) as db:
        db.create_function("checksum", -1, lambda *_: None, deterministic=True)  # the stored values go in as they are
        db.executescript((V1 / dump).read_text())


@pytest.mark.parametrize("model", ["gpt-4o-mini", None], ids=["the same LLM", "another"])
def test_the_log_and_the_checkpoint(tmp_path, model):
    settings = Settings(llm={"model": model})
    lines = (V1 / "model-updates.jsonl").read_bytes().splitlines()
    records = [json.loads(line) for line in lines]
    from_log = Replica(settings, 4, "generation")
    assert from_log.apply(Entry(n, records[n]["event_id"], line) for n, line in enumerate(lines)) == 0
    from_log.refit()
    restore("checkpoint.sql", tmp_path / "checkpoint.sqlite")
    theta = direct_theta({record["event_id"]: record for record in records}.values(), 4, Settings().bandit)
    for replica in (from_log, Replica(settings, 4, "generation", "topic", tmp_path)):
        assert (replica.offset, replica.pool.sizes.total(), replica.model.fit.rows) == (15, 12, 2)
        assert replica.model.fit.theta == pytest.approx(theta)
        assert +replica.tallies == +from_log.tallies
        assert agreement(replica.tallies)["labels"] >= 12


def test_with_a_scale_and_a_vote_the_log_gives_every_label_and_reward(tmp_path):
    lines = (V1 / "model-updates.jsonl").read_bytes().splitlines()
    restore("checkpoint.sql", tmp_path / "checkpoint.sqlite")
    replica = Replica(Settings(scale=ESCI, labels={"resolve": "vote"}), 4, "generation", "topic", tmp_path)
    assert replica.offset == 0
    replica.apply(Entry(n, json.loads(line)["event_id"], line) for n, line in enumerate(lines))
    replica.refit()
    assert (replica.pool.sizes.total(), replica.model.fit.rows) == (12, 2)


def test_a_date_that_format_1_kept_ahead_of_its_record_no_longer_is():
    record = json.loads((V1 / "model-updates.jsonl").read_bytes().splitlines()[0])
    record["judgment"]["version"] = record["stated"]["version"] = [9_000_000, 5_000, 0, 0]
    update = read_update(json.dumps(record).encode())
    assert update.judgment.version == update.stated.version == (5_000_000, 5_000, 0, 0)


def test_the_ledger(tmp_path):
    restore("ledger.sql", tmp_path / "ledger")
    ledger = Ledger(tmp_path / "ledger", "topics", timedelta(days=7))
    assert (ledger.find(["e0"]), ledger.offsets) == ([Place(2, 41)], {2: 42})


def test_such_a_date_is_mended_in_a_checkpoints_pool_too(tmp_path):
    restore("checkpoint.sql", tmp_path / "checkpoint.sqlite")
    with closing(Database(tmp_path / "checkpoint.sqlite")) as db:
        [(slot, key, outcome, body)] = db.verified("SELECT * FROM records LIMIT 1")
        record = json.loads(body)
        record["judgment"]["version"] = record["stated"]["version"] = [9_000_000, 5_000, 0, 0]
        db.put("records", slot, key, outcome, json.dumps(record).encode())
        db.commit()
    assert Replica(Settings(), 4, "generation", "topic", tmp_path).pool.get(key).labeled_at_us == 5_000_000
