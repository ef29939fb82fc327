"""A file as people really save it gives the same result as a clean one, or a message that names the cause."""

import csv
import json
from datetime import UTC, datetime

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.errors import Reject, Stop
from streamer.files.table import Layout, Table
from streamer.records.events import Event, ExpertLabel

CLEAN = 'event_id,query,title,label\n1,größe 42,"Shoe, red",relevant\n2,501,Jeans,irrelevant\n'
EXPECTED = [("1", "größe 42", "Shoe, red", "relevant"), ("2", "501", "Jeans", "irrelevant")]


@pytest.fixture
def table(tmp_path):
    def saved(text, name="pairs.csv", saved_as="utf-8", **layout):
        (tmp_path / name).write_bytes(text.encode(saved_as))
        return Table(tmp_path / name, Layout(**layout))

    return saved


def read(table):
    return [(row.event_id, row.query, row.ad.title, row.label) for row in table.all(ExpertLabel)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n1,", "\n1.0,").replace(",irrelevant", ",Ｉrrelevant."),
        "Labels for March\n\n" + CLEAN.replace("\n2", "\n,,,\n\n2") + ",,,\n",
        "Event ID;QUERY;Ad Title;Label;\n1;größe 42;Shoe, red;Relevant ;\n2; 501;Jeans;Not relevant;\n",
        "sep=\t\neventId\tquery\tad\tlabel\n1\tgröße 42\tShoe, red\tRELEVANT\n2\t501\tJeans\tirrelevant",
        CLEAN.replace("\n2", "\nevent_id,query,title,label\n2"),
    ],
)
def test_delimited_files(table, text):
    assert read(table(text)) == EXPECTED


def test_typed_formats_with_numbers_for_text(table, tmp_path):
    rows = [
        {"event_id": 1, "Query": "größe 42", "ad": {"title": "Shoe, red"}, "label": 1},
        {"event_id": 2.0, "Query": 501, "title": "Jeans", "label": 0},
    ]
    values = {"1": "relevant", "0": "irrelevant"}
    assert read(table("\n\n".join(map(json.dumps, rows)), "pairs.jsonl", label_values=values)) == EXPECTED
    columns = {"event_id": [1, 2], "query": ["größe 42", "501"], "title": ["Shoe, red", "Jeans"], "label": [1.0, 0.0]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "pairs.parquet")
    assert read(Table(tmp_path / "pairs.parquet", Layout(label_values=values))) == EXPECTED


def test_other_columns_labels_and_encodings(table):
    text = "Nr|Suche|Anzeige|Urteil|Notiz\n1|größe 42|Shoe, red|Good|x\n2|501|Jeans|bad|\n"
    columns = {"event_id": "nr", "query": "Suche", "title": "Anzeige", "label": "Urteil"}
    layout = {"columns": columns, "label_values": {"good": "relevant", "Bad": "irrelevant"}}
    made = table(text, saved_as="cp1252", encoding="cp1252", **layout)
    assert (read(made), made.ignored_columns) == (EXPECTED, {"Notiz"})
    with pytest.raises(Stop, match=r"pairs\.csv:2: .*--encoding"):
        read(table(text, saved_as="cp1252", **layout))


CELLS = (
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\t") | st.sampled_from('",;\n'), min_size=1)
    .map(str.strip)
    .filter(bool)
)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives_and_gets_the_same_id_as_an_event_and_as_a_label(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("csv") / "pairs.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows(
            [("query", "title", "label"), *((*r, "relevant") for r in rows)]
        )
    events, labels = (list(Table(path, Layout()).all(kind)) for kind in (Event, ExpertLabel))
    assert [(event.query, event.ad.title) for event in events] == rows
    assert [event.event_id for event in events] == [label.event_id for label in labels]


def test_an_id_that_a_spreadsheet_rounded_is_refused(table):
    with pytest.raises(Stop, match="export the column as text"):
        read(table(CLEAN.replace("\n1,", "\n1.23457E+15,")))


def test_every_bad_row_is_reported_by_its_line(table):
    text = (
        'query,title,label\n"two\nlines",a,relevant\nq,,relevant\nq,a,maybe\nq,a,b,relevant\nq,a,\nq,"open,relevant\n'
    )
    rows = dict(table(text).rows(ExpertLabel))
    assert isinstance(rows.pop(2), ExpertLabel)
    causes = {4: "ad: ", 5: "--label-value 'maybe=relevant'", 6: "more cells", 7: "label: ", 8: "quotes"}
    assert rows.keys() == causes.keys()
    assert all(cause in str(rows[line]) for line, cause in causes.items())


@pytest.mark.parametrize(
    ("written", "date_format", "read_as"),
    [
        ("2025-03-04T09:00:00Z", None, True),
        ("2025-03-04 10:00+01:00", None, True),
        ("4 March 2025 9:00", None, True),
        ("Tue Mar 04 2025 10:00:00 GMT+0100", None, True),
        ("2025-03-04 17:00 UTC+8", None, True),
        ("1741078800000", None, True),
        ("04/03/2025 09:00", "%d/%m/%Y %H:%M", True),
        ("04/03/2025 09:00", None, False),
        ("2025-03-04 03:00 CST", None, False),
        ("45720.375", None, False),
        ("March 2025", None, False),
    ],
)
def test_dates(table, written, date_format, read_as):
    ((_, row),) = table(f"event_id,label,labeled_at\n1,relevant,{written}", date_format=date_format).rows(ExpertLabel)
    if read_as:
        assert row.labeled_at == datetime(2025, 3, 4, 9, tzinfo=UTC)
    else:
        assert isinstance(row, Reject)
        assert "--date-format" in str(row)


@pytest.mark.parametrize(
    ("text", "name", "layout", "said"),
    [
        ("a,b\n1,2", "pairs.csv", {}, "--column"),
        (CLEAN, "pairs.csv", {"columns": {"description": "Body"}}, "no column 'Body'"),
        ("query,title,Ad Title\na,b,c", "pairs.csv", {}, "two columns"),
        ('{"id": 1, "label": "relevant"}', "pairs.jsonl", {"columns": {"event_id": "idd"}}, "no column 'idd'"),
        ('query\ttitle\tlabel\n"shoes\ta\trelevant\ntv 55"\tb\trelevant', "pairs.tsv", {}, "lines up to 3"),
        (CLEAN, "pairs.xlsx", {}, "must end in"),
        (CLEAN, "pairs.parquet", {}, "as Parquet"),
        ('[{"query": "q"}]', "pairs.json", {}, "JSON array"),
        (CLEAN, "pairs.csv", {"encoding": "klingon"}, "unknown encoding"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(table, text, name, layout, said):
    with pytest.raises(Stop, match=said):
        read(table(text, name, **layout))
