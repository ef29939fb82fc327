from pathlib import Path

import pytest

from streamer.errors import Stop
from streamer.files.layout import Layout
from streamer.files.table import Table
from streamer.learning.judged import read_judged
from streamer.records.events import ExpertLabel
from streamer.records.scale import Scale
from tests.support.fakes import DIGITS, ESCI, read_csv

CASES = Path(__file__).with_name("cases")


def read(tmp_path, header, values, scale=ESCI, **layout):
    (path := tmp_path / "labels.csv").write_text(
        "\n".join([f"query,title,{header}", *(f"q,ad {n},{v}" for n, v in enumerate(values))])
    )
    return [one.grade or one.label for one in Table(path, Layout(scale=Scale(**scale), **layout)).all(ExpertLabel)]


@pytest.mark.parametrize(
    ("values", "meant"),
    [
        (["exact", "IRRELEVANT"], ["Exact", "Irrelevant"]),
        (["Irrelevant", "Relevant"], ["irrelevant", "relevant"]),
        (["Exact", "relevant", "irrelevant", "Irrelevant"], ["Exact", "relevant", "irrelevant", "Irrelevant"]),
    ],
)
def test_a_word_that_is_both_a_grade_and_a_label_is_read_as_its_column_is(tmp_path, values, meant):
    assert read(tmp_path, "label", values) == meant


def test_grades_come_as_numbers_under_other_names_or_in_their_own_column(tmp_path):
    assert read(tmp_path, "label", ["3.0", "0"], DIGITS) == ["3", "0"]
    assert read(tmp_path, "label", ["E", "S"], label_values={"E": "exact", "S": "irrelevant"}) == [
        "Exact",
        "irrelevant",
    ]
    assert read(tmp_path, "Grade", ["Irrelevant"]) == ["Irrelevant"]
    assert read(tmp_path, "label,grade", ["irrelevant,", "irrelevant,irrelevant"]) == ["irrelevant", "Irrelevant"]


@pytest.mark.parametrize(
    ("header", "values", "said"),
    [
        ("label", ["Perfect"], "the grades are Exact, Substitute, Complement, Irrelevant"),
        ("grade", ["Perfect"] * 30, "The grades are Exact, Substitute, Complement, Irrelevant"),
        ("label,grade", ["relevant,Complement"], "contradicts"),
    ],
)
def test_a_bad_grade_is_explained(tmp_path, header, values, said):
    with pytest.raises(Stop, match=said):
        read(tmp_path, header, values)


def test_beside_a_grade_column_a_label_is_no_grade(tmp_path):
    scale = {"relevant": ["perfect", "relevant"], "irrelevant": ["related", "irrelevant"]}
    (path := tmp_path / "labels.csv").write_text("query,title,label,grade\nq,a,relevant,\nq,b,relevant,relevant\n")
    assert [one.grade for one in Table(path, Layout(scale=Scale(**scale))).all(ExpertLabel)] == [None, "relevant"]


def test_an_apostrophe_comes_off_only_in_the_products_own_files(tmp_path):
    for column, title in (("notes", "'@home"), ("decided_by", "@home")):
        (path := tmp_path / "labels.csv").write_text(f"query,title,label,{column}\nq,'@home,relevant,x\n")
        assert [one.ad.title for one in Table(path, Layout()).all(ExpertLabel)] == [title]


def test_a_pairs_labels_under_several_ids_stay_in_order(tmp_path):
    (path := tmp_path / "labels.csv").write_text(
        "event_id,query,title,label,source\n1,q,a,relevant,a\n2,q,a,relevant,b\n1,q,a,irrelevant,c\n"
    )
    assert [one.source for one in read_judged([Table(path, Layout())], "latest").labels] == ["a", "b", "c"]


def test_judges_by_column():
    layout = Layout({"label": ["judge-a", "judge-b", "judge-c"]}, scale=Scale(**DIGITS))
    labels = [
        (one.query, one.source, one.grade) for one in Table(CASES / "judges-by-column.csv", layout).all(ExpertLabel)
    ]
    assert labels == [
        ("garden hose", "judge-a", "3"),
        ("garden hose", "judge-b", "3"),
        ("hose reel", "judge-a", "0"),
        ("hose reel", "judge-c", "1"),
    ]


@pytest.mark.parametrize(("rule", "label"), [("vote", "relevant"), ("latest", "irrelevant")])
def test_judges_by_row(offline, monkeypatch, rule, label):
    monkeypatch.setenv("STREAMER_LABELS__RESOLVE", rule)
    path = CASES / "judges-by-row.csv"
    assert len(read_judged([Table(path, Layout())], rule).labels) == 3
    for command in (("label", path, "--labels", path, "--out", "out.csv"), ("send", "labels", path, "--dry-run")):
        assert ("labels.resolve" in offline(*command)) == (rule == "latest")
    assert {row["streamer_label"] for row in read_csv("out.csv")} == {label}
