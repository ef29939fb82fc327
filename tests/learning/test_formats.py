"""What a release stored opens whole in every later one. Never regenerate these files: add a folder."""

import json
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from streamer.learning.ledger import Ledger, Place
from streamer.learning.replica import Entry, Replica
from streamer.settings import Settings
from tests.support.checks import direct_theta

V1 = Path(__file__).with_name("formats") / "v1"


def restore(dump, path):
    with closing(sqlite3.connect(path)) as db:
        db.create_function("checksum", -1, lambda *_: None, deterministic=True)  # the stored values go in as they are
        db.executescript((V1 / dump).read_text())


def test_the_log_and_the_checkpoint(tmp_path):
    lines = (V1 / "model-updates.jsonl").read_bytes().splitlines()
    records = [json.loads(line) for line in lines]
    from_log = Replica(Settings(), 4, "generation")
    assert from_log.apply(Entry(n, records[n]["event_id"], line) for n, line in enumerate(lines)) == 0
    from_log.refit()
    restore("checkpoint.sql", tmp_path / "checkpoint.sqlite")
    theta = direct_theta({record["event_id"]: record for record in records}.values(), 4, Settings().bandit)
    for replica in (from_log, Replica(Settings(), 4, "generation", "topic", tmp_path)):
        assert (replica.offset, replica.pool.sizes.total(), replica.model.fit.rows) == (15, 12, 2)
        assert replica.model.fit.theta == pytest.approx(theta)


def test_the_ledger(tmp_path):
    restore("ledger.sql", tmp_path / "ledger")
    ledger = Ledger(tmp_path / "ledger", "topics", timedelta(days=7))
    assert (ledger.find(["e0"]), ledger.offsets) == ([Place(2, 41)], {2: 42})
