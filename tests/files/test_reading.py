"""A file as people really save it gives the same result as a clean one, or a message that names the cause."""

import json
from datetime import UTC, date, datetime
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from streamer.cli.file_options import FileOptions
from streamer.errors import Reject, Stop
from streamer.files.layout import Layout
from streamer.files.table import Table
from streamer.learning.judged import read_judged
from streamer.llm.prompt import wording_for
from streamer.records.events import Event, ExpertLabel
from streamer.records.plain_text import plain_ad
from streamer.settings import Settings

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
    columns = {"event_id": ["nr"], "query": ["Suche"], "title": ["Anzeige"], "label": ["Urteil"]}
    layout = {"columns": columns, "label_values": {"good": "relevant", "Bad": "irrelevant"}}
    made = table(text, saved_as="cp1252", encoding="cp1252", **layout)
    assert (read(made), made.ignored_columns) == (EXPECTED, {"Notiz"})
    with pytest.raises(Stop, match=r"--encoding .*pairs\.csv=cp1252"):
        read(table(text, saved_as="cp1252", **layout))


def test_an_id_that_a_spreadsheet_rounded_is_refused(table):
    with pytest.raises(Stop, match="export the column as text"):
        read(table(CLEAN.replace("\n1,", "\n1.23457E+15,")))


def test_every_bad_row_is_reported_by_its_line(table):
    text = (
        'query,title,label\n"two\nlines",a,relevant\nq,,relevant\nq,a,maybe\nq,a,b,relevant\nq,a,\nq,"open,relevant\n'
    )
    rows = dict(table(text).records(ExpertLabel))
    assert isinstance(rows.pop(2), ExpertLabel)
    causes = {4: "title: ", 5: "--label-value maybe=relevant", 6: "more cells", 7: "label: ", 8: "never closed"}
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
        ("45720.375", None, True),
        ("04.03.2025 09:00", None, True),
        ("2025年3月4日 09:00", None, True),
        ("Tue Mar 04 01:00:00 PST 2025", None, True),
        ("25/03/04 09:00", None, False),
        ("123456", None, False),
        ("March 2025", None, False),
    ],
)
def test_dates(table, written, date_format, read_as):
    ((_, row),) = table(f"event_id,label,labeled_at\n1,relevant,{written}", date_format=date_format).records(
        ExpertLabel
    )
    if read_as:
        assert row.labeled_at == datetime(2025, 3, 4, 9, tzinfo=UTC)
    else:
        assert isinstance(row, Reject)
        assert "--date-format" in str(row)


@pytest.mark.parametrize(
    ("text", "name", "layout", "said"),
    [
        ("a,b\nc,d", "pairs.csv", {}, "--column"),
        (CLEAN, "pairs.csv", {"columns": {"description": ["Body"]}}, "no column 'Body'"),
        ("query,title,Ad Title,label\na,b,c,relevant", "pairs.csv", {}, "two columns"),
        ('{"id": 1, "label": "relevant"}', "pairs.jsonl", {"columns": {"event_id": ["idd"]}}, "no column 'idd'"),
        (CLEAN, "pairs.pdf", {}, "must end in"),
        (CLEAN, "pairs.xlsx", {}, "as a workbook"),
        ("Title\n\nRank;Headline;Search term\n1;a;b", "pairs.csv", {}, "'query=Search term' --column title=Headline"),
        ("query,title,Verdict\na,b,c", "pairs.csv", {}, "It has: 'query', 'title', 'Verdict'.*--column label=Verdict"),
        ("query,title,label" + "\na,b,Good\na,c,Bad" * 20, "pairs.csv", {}, r"'Good' \(20\), 'Bad' \(20\)"),
        (CLEAN, "pairs.parquet", {}, "as Parquet"),
        ('[{"query": "q"}', "pairs.json", {}, "not a valid JSON array"),
        (CLEAN, "pairs.csv", {"encoding": "klingon"}, "unknown encoding"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(table, text, name, layout, said):
    with pytest.raises(Stop, match=said):
        read(table(text, name, **layout))


CASES = Path(__file__).with_name("cases")


def pairs_in(name, kind=Event, **layout):
    table = Table(CASES / name, Layout(**layout))
    return [(row.query, row.ad.text) for row in table.all(kind)], table.notes


def test_a_total_is_passed_over_aloud():
    found, (note,) = pairs_in("totals.csv")
    assert ([query for query, _ in found], note.endswith("on line 7.")) == (["garden hose", "hose reel"], True)


def test_a_tsv_with_no_quoting_keeps_every_quote_mark(table):
    assert [query for query, _ in pairs_in("unquoted.tsv")[0]] == ['"exact phrase', 'shelf 24"', '"oak" table']
    for text, query in [
        ('query\ttitle\n"oak"\tTable', '"oak"'),
        ('query\ttitle\n"a\tb\nc"\td', '"a'),
        ('query\ttitle\n"""oak"""\tTable', '"oak"'),
        ('"query"\t"title"\n"oak"\t"Table"', "oak"),
    ]:
        assert next(table(text, "pairs.tsv").all(Event)).query == query


def test_a_file_with_no_header_is_read_by_numbers_and_says_so_without_them():
    found, _ = pairs_in("headerless.tsv", ExpertLabel, columns={"query": ["1"], "title": ["2"], "label": ["3"]})
    assert found == [("garden hose", "Flexible Garden Hose 15 m"), ("hose reel", "Rubber Boots")]
    with pytest.raises(Stop, match="--column query=1 --column title=2 --column label=3"):
        pairs_in("headerless.tsv", ExpertLabel)


def test_a_json_array():
    assert [query for query, _ in pairs_in("array.json")[0]] == ["garden hose", "hose reel"]


def test_the_models_see_no_markup_and_the_record_keeps_it():
    kettle, cable = Table(CASES / "markup.csv", Layout()).all(Event)
    shown = [wording_for(Settings()).prompt(event.pair).ad for event in (kettle, cable)]
    assert shown == ["Steel Kettle & Lid | Boils fast. 1.7 l", "Cable <2 m | Fits ports <5 mm and >3 mm"]
    assert (kettle.ad.title, kettle.pair.hash != kettle.pair.plain.hash) == ("Steel Kettle &amp; Lid", True)


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("AT&T R&D&copy <S or M> <a and b>", None),
        ("Tom &amp;amp; Jerry&#39;s &lt;b&gt;best&lt;/b&gt;", "Tom & Jerry's best"),
        ("<UL><LI>a<LI>b</UL><!-- note --><style>p {}</style>", "a; b"),
        ("<s>€9</s> now in <S> and <M>", "€9 now in <S> and <M>"),
        ('[{"text":"Shoes | Sale"},{"text":"Cut sho', "Shoes | Sale | Cut sho"),
        ('[{"size": 4}] | {braces: stay}', None),
        ('[{"text":"A","description":"B","status":"On"},["C", 42]]', "A | B | C | 42"),
        ("<B>Shoes | Nike</b> {KeyWord:Tea | Coffee}<style>a | b</style>", "Shoes | Nike Tea | Coffee"),
        ("<br>", None),
    ],
)
def test_only_html_is_taken_for_markup(text, plain):
    assert plain_ad(text) == (plain or text)


def test_columns_given_for_one_text_are_joined_and_for_another_field_refused(table):
    layout = FileOptions(["title=H1", "title=H2", "query=Term", "event_id=Term"]).layout(Settings())
    (event,) = table("Term,H1,H2\nkettle,Steel,Boils fast", columns=layout.columns).all(Event)
    assert (event.event_id, event.query, event.ad.title) == ("kettle", "kettle", "Steel | Boils fast")
    for columns, values in ((["query=A", "query=B"], None), (None, ["x=relevant", "x=irrelevant"])):
        with pytest.raises(Stop, match=r"twice|two meanings"):
            FileOptions(columns, values).layout(Settings())


def test_a_workbook_with_a_cover_sheet_a_title_and_numbers_for_text(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "pairs.xlsx"
    book.active.append(["About this export"])
    sheet = book.create_sheet("March")
    for row in (["Judged"], [], [None, "Event ID", "Query", "Title", "Label", "Labelled at"]):
        sheet.append(row)
    sheet.append([None, 1, "größe 42", "Shoe, red", "Relevant", datetime(2025, 3, 4, 9)])
    sheet.append([None, 2.0, 501, "Jeans", "irrelevant", None, "a note"])
    book.save(path)
    assert read(Table(path, Layout())) == EXPECTED
    assert next(Table(path, Layout()).all(ExpertLabel)).labeled_at == datetime(2025, 3, 4, 9, tzinfo=UTC)

    book.copy_worksheet(sheet)["B4"].number_format = "000"
    book.save(path)
    with pytest.raises(Stop, match=r"'March', 'March Copy'\. Choose one with --sheet"):
        read(Table(path, Layout()))
    assert read(Table(path, Layout(sheet="March Copy")))[0][0] == "001"


def test_judged_rows_that_share_an_id_all_count_and_unjudged_ones_are_passed_over_aloud(table):
    text = "event_id,query,title,label\n1,q,a,relevant\n1,q,b,relevant\n2,q,c,\n1,q,a,irrelevant"
    labels, (note, _) = read_judged([table(text)], "latest")
    assert ([(one.ad.title, one.label) for one in labels], "1 row " in note) == (
        [("b", "relevant"), ("a", "irrelevant")],
        True,
    )


def test_a_spreadsheets_leftovers_are_named_and_not_judged(table, tmp_path):
    rows = dict(table("query,title,description\n#NAME?,a,\nq,a,#N/A").records(Event))
    assert ("spreadsheet's error" in str(rows[2]), rows[3].ad.text) == (True, "a")
    with pytest.raises(Stop, match=r"--encoding .*=utf-16-le"):
        read(table(CLEAN, saved_as="utf-16-le"))
    book = openpyxl.Workbook()
    for row in (["query", "title", "sum", "day"], ["q", "a", "=1+1", date(2025, 3, 4)]):
        book.active.append(row)
    book.save(tmp_path / "uncalculated.xlsx")
    (row,) = Table(tmp_path / "uncalculated.xlsx", Layout()).rows()
    assert (row.raw.cells["sum"], row.raw.cells["day"]) == ("=1+1", date(2025, 3, 4))
