"""Any table that the product writes, in any format, reads back as the same records."""

import csv
import io
import json
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from streamer.errors import Reject
from streamer.files.cells import pair_of
from streamer.files.escapes import EXPORTED_LABELS, REVIEW_COLUMN
from streamer.files.layout import Layout
from streamer.files.table import Table
from streamer.operations.export import EVENT_COLUMNS, event_row, write_records
from streamer.records.events import Ad, Event, ExpertLabel

SUFFIXES = [".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".parquet"]
TRAPS = [
    *("1.5E+10", "1.0", " pad ", "007", "#N/A", "NULL", "\\N", " --", "-", "4-Mar", "(not set)", "Total: all", "query"),
    *("=x", "'=x", "''=x", "'NULL", "'tis", "' a", "sku_x1080_v2", "_x005F_", "_x000D\r", "\uffff", "\x00", "a\r\nb\r"),
    *('["a,b"]', '{"a":1}', "a,b", "a, b", '"', 'a\\"', "a\tb\nc\td", "\ufeffx", "sep=;"),
]
TEXTS = (
    st.sampled_from(TRAPS)
    | st.lists(st.sampled_from(TRAPS), min_size=2, max_size=3).map("".join)
    | st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=8)
).filter(str.strip)
ADS = st.builds(Ad, title=TEXTS, description=st.none() | TEXTS, keywords=st.none() | st.lists(TEXTS, min_size=1))
EVENTS = st.builds(Event, event_id=TEXTS, query=TEXTS, ad=ADS, locale=st.none() | TEXTS)
EVERY_TRAP = [
    Event(event_id=trap, query=trap, ad=Ad(title=trap, description=trap, keywords=[trap]), locale=trap)
    for trap in TRAPS
]
QUICK = settings(max_examples=6, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.mark.parametrize("suffix", SUFFIXES)
@QUICK
@given(events=st.lists(EVENTS, min_size=10, max_size=40))
@example(events=EVERY_TRAP)
def test_exported_events_and_labels(tmp_path, suffix, events):
    path = tmp_path / f"out{suffix}"
    write_records(path, (*EVENT_COLUMNS, "decision_id", REVIEW_COLUMN), map(event_row, events))
    assert list(Table(path, Layout()).all(Event)) == events

    when = datetime(2026, 3, 4, 9, 30, 0, 123456, UTC)
    rows = [
        dict.fromkeys(EXPORTED_LABELS)
        | {"event_id": one.event_id, "query": one.query, "title": one.ad.title, "source": one.locale}
        | {"label": "relevant", "labeled_at": when.isoformat()}
        for one in events
    ]
    write_records(path, EXPORTED_LABELS, rows)
    assert [
        (one.event_id, one.query, one.ad.title, one.source, one.labeled_at)
        for one in Table(path, Layout()).all(ExpertLabel)
    ] == [(one.event_id, one.query, one.ad.title, one.locale, when) for one in events]


def pairs_in(path):
    def pair(row):
        try:
            return None if row.problem or row.is_total else pair_of(row.fields.values)
        except Reject:
            return None

    return [pair(row) for row in Table(Path(path), Layout()).rows()]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("given_as", ["csv", "jsonl"])
def test_labels_output_keeps_every_cell_and_holds_the_same_pairs(offline, suffix, given_as):
    rows = [{"query": f"q{n}", "title": "t", "note": trap} for n, trap in enumerate(TRAPS)] * 10
    rows += [{"query": trap, "title": "t", "note": "n"} for trap in TRAPS]
    rows += [{"query": "q", "title": trap, "note": "n"} for trap in TRAPS]
    with Path(f"in.{given_as}").open("w", newline="", encoding="utf-8") as file:
        if given_as == "csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    offline("label", f"in.{given_as}", "--out", f"out{suffix}")
    written = list(Table(Path(f"out{suffix}"), Layout()).rows())
    assert [{name: row.raw.cells[name] for name in rows[0]} for row in written] == rows
    given_and_read = zip(pairs_in(f"in.{given_as}"), pairs_in(f"out{suffix}"), strict=True)
    assert all(given == read for given, read in given_and_read if given)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_nested_ad_is_the_same_pair_in_every_output(offline, suffix):
    Path("in.jsonl").write_text(json.dumps({"query": "q", "ad": {"title": "t", "keywords": ["a,b", "c"]}}))
    offline("label", "in.jsonl", "--out", f"out{suffix}")
    assert pairs_in(f"out{suffix}") == pairs_in("in.jsonl")


def test_parquet_keeps_its_nanoseconds_and_long_integers(offline):
    moments = pyarrow.array([1_772_445_600_123_456_789, 1_772_445_600_000_000_000], pyarrow.timestamp("ns", "UTC"))
    given = pyarrow.table(
        {
            "query": ["a", "b"],
            "title": ["c", "d"],
            "at": moments,
            "nested": pyarrow.StructArray.from_arrays([moments], ["at"]),
            "took": pyarrow.array([1, 2], pyarrow.duration("ns")),
        }
    )
    pyarrow.parquet.write_table(given, "in.parquet")
    offline("label", "in.parquet", "--out", "out.parquet")
    assert pyarrow.parquet.read_table("out.parquet").select(given.column_names) == given
    offline("label", "in.parquet", "--out", "out.csv")
    assert "10:00:00.123456789" in Path("out.csv").read_text()

    Path("in.jsonl").write_text("".join(f'{{"query": "a", "title": "b", "n": {n}}}\n' for n in (2**53 + 1, 0.5)))
    offline("label", "in.jsonl", "--out", "out.parquet")
    assert pyarrow.parquet.read_table("out.parquet")["n"].to_pylist() == [str(2**53 + 1), "0.5"]


CELLS = st.text(st.sampled_from('ab é",\n'), max_size=6)


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), max_size=30), st.integers(24, 200), st.sampled_from(["\n", "\r\n"]))
def test_rows_and_lines_are_the_csv_modules_wherever_the_chunks_end(tmp_path_factory, rows, chunk_bytes, line_end):
    text = io.StringIO(newline="")
    csv.writer(text, lineterminator=line_end).writerows([("query", "title", "note"), *rows])
    path = tmp_path_factory.mktemp("csv") / "pairs.csv"
    path.write_bytes(text.getvalue().encode())
    expected = []
    line = 2
    for row in rows:
        expected += [(line, row)] * any(map(str.strip, row))
        line += 1 + "".join(row).count("\n")
    with patch("streamer.files.parts._CHUNK_BYTES", chunk_bytes):
        assert [(row.line, tuple(row.cells.values())) for row in Table(path, Layout()).saved.rows()] == expected


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.text('é"],{\n\\') | st.integers(), min_size=1)), st.data())
def test_a_json_arrays_rows_are_whole_wherever_the_chunks_end(tmp_path_factory, rows, data):
    rows = [row | {"query": "q"} for row in rows]
    path = tmp_path_factory.mktemp("json") / "pairs.json"
    path.write_text(json.dumps(rows, indent=data.draw(st.sampled_from([None, 2])), ensure_ascii=False), "utf-8")
    with patch("streamer.files.parts._CHUNK_BYTES", data.draw(st.integers(4, 50))):
        assert [row.cells for row in Table(path, Layout()).saved.rows()] == rows
