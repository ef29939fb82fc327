import os
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from streamer.files.columns import Columns
from streamer.files.writing import write_table
from streamer.learning.ledger import Ledger
from streamer.learning.replica import Replica
from streamer.llm.cache import open_store
from streamer.settings import Settings
from streamer.worker.state_folder import StateFolder
from tests.support.fakes import save_csv, shop


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return path.stat().st_mode & 0o777


def test_a_workers_state_is_private_and_a_folder_that_it_was_given_stays_as_it_is(tmp_path):
    given = tmp_path / "given"
    (given / "worker-0" / "replica").mkdir(parents=True)  # as an earlier release left it
    for state in (given, tmp_path / "new"):
        folder = StateFolder(state)
        replica = Replica(Settings(), 4, "generation", "topic", folder.replica)
        with closing(replica), closing(Ledger(folder.ledger, "topics", timedelta(days=7))):
            databases = list(state.rglob("*.sqlite*"))
            assert (len(databases), set(map(mode, databases))) == (6, {0o600})
        assert (mode(folder.path), mode(folder.replica)) == (0o700, 0o700)
    assert (mode(given), mode(tmp_path / "new")) == (0o755, 0o700)


@pytest.mark.parametrize("exists", [False, True])
def test_cached_answers_are_private(tmp_path, exists):
    path = tmp_path / "answers.sqlite"
    with closing(sqlite3.connect(path if exists else ":memory:")) as earlier:
        earlier.executescript("PRAGMA journal_mode = WAL; CREATE TABLE earlier (query)")
        with closing(open_store(path)):
            assert [mode(file) for file in tmp_path.iterdir()] == [0o600] * 3


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "jsonl"])
@pytest.mark.parametrize("permissions", [0o600, 0o640, 0o664])
def test_a_rewritten_table_keeps_its_permissions_and_is_private_meanwhile(tmp_path, suffix, permissions):
    path, link, meanwhile = tmp_path / f"out.{suffix}", tmp_path / f"link.{suffix}", []

    def rows():
        meanwhile.extend(map(mode, tmp_path.glob(".*")))
        yield {"query": "kettle"}

    write_table(path, Columns({"query": {str}}), [])
    assert mode(path) == 0o644
    path.chmod(permissions)
    link.symlink_to(path)
    before = path.read_bytes()
    write_table(link, Columns({"query": {str}}), rows())
    assert (mode(path), meanwhile, link.is_symlink(), path.read_bytes() != before) == (permissions, [0o600], True, True)


def test_a_rewritten_report_keeps_its_permissions(offline, tmp_path):
    arguments = "evaluate", save_csv("judged.csv", shop(60, "j")), "--out", "report", "--policies", "none"
    offline(*arguments)
    files = [tmp_path / "report" / name for name in ("report.html", "report.json", "pairs.csv", "deploy.toml")]
    for file in files:
        file.chmod(0o600)
    offline(*arguments)
    assert [mode(file) for file in files] == [0o600] * 4
    assert len(list(tmp_path.glob("report/earlier-*/*"))) == 4
