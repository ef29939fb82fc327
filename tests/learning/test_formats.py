"""What a release stored opens whole in every later one. Never regenerate these files: add a folder."""

import json
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from streamer.engine.rehearsal import Rehearser
from streamer.evidence.database import Database
from streamer.keys.earlier import aliases_for, answers_identity
from streamer.learning.ledger import Ledger, Place
from streamer.learning.replica import Replica
from streamer.learning.updates import Entry, generation_of, read_update
from streamer.records.judges import agreement
from streamer.settings import Settings
from tests.support.checks import direct_theta
from tests.support.fakes import ESCI, read_csv, save_csv, shop

V1 = Path(__file__).with_name("formats") / "v1"
V2 = V1.with_name("v2")  # made with the tests' toy models, under these settings
V2_SETTINGS = {"calibration": {"min_labels": 20}, "rehearsal": {"labels": 30}}
V2_DIGEST = 51509210318916  # of the sums behind θ, as that release had them


def restore(dump, path, folder=V1):
    with closing(sqlite3.connect(path)) as db:
        db.create_function("checksum", -1, lambda *_: None, deterministic=True)  # the stored values go in as they are
        db.executescript((folder / dump).read_text())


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


@pytest.mark.parametrize("folder", [V1, V2], ids=["f8471ec", "bebeb3e"])
def test_the_ledger(tmp_path, folder):
    restore("ledger.sql", tmp_path / "ledger", folder)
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


@pytest.mark.parametrize(("rule", "disputed"), [("majority", "relevant"), ("latest", "irrelevant")])
def test_format_2s_log_and_checkpoint_are_calibrated_and_need_no_call(tmp_path, rule, disputed):
    settings, generation = Settings(labels={"resolve": rule}, **V2_SETTINGS), generation_of("words")
    aliases = aliases_for(settings, generation)
    lines = (V2 / "model-updates.jsonl").read_bytes().splitlines()
    from_log = Replica(settings, 4, generation, aliases=aliases)
    assert from_log.apply(Entry(2 * n, json.loads(line)["event_id"], line) for n, line in enumerate(lines)) == 0
    from_log.refit()
    restore("checkpoint.sql", tmp_path / "checkpoint.sqlite", V2)
    for _ in ("migrated", "opened again"):
        with closing(Replica(settings, 4, generation, "topic", tmp_path, aliases)) as replica:
            assert (replica.offset, replica.pool.sizes.total(), +replica.tallies) == (100, 35, +from_log.tallies)
            assert (replica.model.digest, replica.model.calibrator) == (V2_DIGEST, from_log.model.calibrator)
            assert (replica.model.is_calibrated, Rehearser(settings, replica).due()) == (True, [])
            assert (replica.pool.get("disputed").label, replica.pool.get("retracted")) == (disputed, None)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.sqlite"]

    elsewhere = settings.changed(llm={"base_url": "http://127.0.0.1:10/v1"})
    assert not Replica(elsewhere, 4, generation, "topic", tmp_path, aliases).model.is_calibrated


@pytest.mark.parametrize("kept", ["results_v2", "answers_v1"])
def test_format_2s_results_and_its_answers_each_spare_every_call(offline, llm, monkeypatch, tmp_path, kept):
    restore("answers.sql", tmp_path / "out.answers.sqlite", V2)
    with closing(sqlite3.connect("out.answers.sqlite")) as db, db:
        db.execute(f"DELETE FROM {'answers_v1' if kept == 'results_v2' else 'results_v2'}")
    monkeypatch.setenv("STREAMER_LLM__BASE_URL", "http://127.0.0.1:9/v1")
    monkeypatch.setattr("streamer.llm.backend.make_backend", None)
    pairs, judged = save_csv("pairs.csv", shop(8, "row"), labelled=False), save_csv("judged.csv", shop(12, "judged"))
    assert "made 0 calls" in offline("label", pairs, "--labels", judged, "--out", "out.csv")
    assert read_csv("out.csv") == read_csv(V2 / "labelled.csv")


def test_answers_that_name_no_server_are_adopted_only_for_openais_own(monkeypatch):
    assert answers_identity(Settings()) is None
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert answers_identity(Settings())[-1] == "None"
