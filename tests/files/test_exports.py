"""Files of the kinds that ad platforms, warehouses and labelling tools export, through the commands."""

import gzip
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from streamer.cli.app import app
from streamer.errors import Stop
from streamer.records.events import Event
from tests.support.fakes import read_csv

CASES = Path(__file__).with_name("cases")


@pytest.fixture(autouse=True)
def _in_a_folder_of_cases(offline):
    shutil.copytree(CASES, ".", dirs_exist_ok=True)


def run(command):
    """Return what the command printed, and its warnings with any Stop's message."""
    result = CliRunner().invoke(app, shlex.split(command))
    if result.exception and not isinstance(result.exception, Stop):
        raise result.exception
    return result.stdout, f"{result.stderr}{result.exception or ''}"


def sent(command):
    printed, said = run(f"send {command} --dry-run")
    return [json.loads(line) for line in printed.splitlines()], said


def advised(said):
    """Return the options in the first line of advice that has any."""
    return re.search(r"--(column|encoding|label-value) .*", said)[0]


def seen_by_the_models(command):
    return [Event(**record).pair.plain.ad for record in sent(f"events {command}")[0]]


def share(command):
    printed, said = run(f"measure {command} --json")
    return round(100 * json.loads(printed)["overall"]["irrelevant"], 1) if printed else said


@pytest.mark.parametrize(
    ("name", "queries"),
    [
        ("google-excel.csv", ["crêpe pan", "waffle iron"]),
        ("apple-low-volume.csv", ["sleep sounds", "tax calculator"]),
        ("totals-localised.csv", ["登山靴"]),
        ("report.json.gz", ["lunch box"]),
        ("microsoft-mixed-encoding.csv", ["smörkniv trä", "skärbräda"]),
        ("long-preamble.csv", ["kettle"]),
    ],
)
def test_following_the_advice_gives_the_reports_rows_and_no_total(name, queries):
    options = ""
    for _ in range(3):
        events, said = sent(f"events {name} {options}")
        if events:
            break
        options += f" {advised(said)}"
    assert ([event["query"] for event in events], "bad row" in said) == (queries, False)
    run(f"label {name} --out out.csv {options}")
    assert json.loads(run("measure out.csv --json")[0])["overall"]["events"] == len(queries)
    run("measure out.csv --draw 5 --out audit.csv")
    assert {row["query"] for row in read_csv("audit.csv")} == set(queries)


def test_advice_takes_every_headline_and_no_id_or_campaign():
    Path("ads.csv").write_text(
        "Date,Campaign Name,Ad ID,Search keyword,Customer Search Term,Headline 1,Headline 1 position,"
        "Headline 2,Description 1\n"
        "1 Sep,Spring sale,17,boots,red boots,Boots for less,--,,Free returns\n"
    )
    assert advised(sent("events ads.csv")[1]) == (
        "--column 'query=Customer Search Term' --column 'title=Headline 1' --column 'title=Headline 2' "
        "--column 'description=Description 1'"
    )


@pytest.mark.parametrize(
    ("command", "labels"),
    [
        ("judged.xls", [("Théière Kyoto 1 L", "relevant"), ("Desk lamp", "irrelevant")]),
        ("judged.ods", [("Théière Kyoto 1 L", "relevant"), ("Desk lamp", "irrelevant")]),
        ("empty-fill.xlsx", [("Video door bell", "relevant"), ("Door mat", "irrelevant")]),
        ("merged-query.xlsx", [("Video door bell", "relevant"), ("Door mat", "irrelevant")]),
        ("sep-tilde.csv", [("Steel kettle, 1 L", "relevant"), ("Winter tyres", "irrelevant")]),
        ("spark-backslash.csv", [(ad, "relevant") for ad in ('Vista 55" screen', 'Sleeve 13", grey', "Steel mug")]),
        ("argilla-flat.jsonl --column label=fit.responses", [("Silicone mitt", "relevant")]),
        (
            "label-studio.json --column query=data.query --column title=data.title "
            "--column label=annotations.0.result.0.value.choices",
            [("Cork yoga mat", "relevant")],
        ),
    ],
)
def test_labels(command, labels):
    assert [(label["ad"]["title"], label["label"]) for label in sent(f"labels {command}")[0]] == labels


def test_a_labelling_tools_judges_each_count():
    (task,) = json.loads(Path("label-studio.json").read_text())
    choices = ("Relevant", "Relevant", "Irrelevant")
    task["annotations"] = [{"completed_by": n, "result": [{"value": {"choices": [c]}}]} for n, c in enumerate(choices)]
    Path("tasks.json").write_text(json.dumps([task]))
    options = advised(sent("labels tasks.json")[1])
    assert [label["label"] for label in sent(f"labels tasks.json {options}")[0]] == ["relevant"] * 2
    named, _ = sent(f"labels tasks.json {options} --column source=annotations.completed_by")
    assert [(label["source"], label["label"]) for label in named] == [
        (str(n), c.lower()) for n, c in enumerate(choices)
    ]

    Path("anonymous.csv").write_text(Path("label-studio.csv").read_text().replace("annotator", "seat"))
    Path("new.csv").write_text("query,title\nyoga mat,Cork yoga mat\n")
    for name in ("label-studio.csv", "anonymous.csv"):
        run(f"label new.csv --labels {name} --out out.csv")
        assert read_csv("out.csv")[0]["label"] == "relevant"


@pytest.mark.parametrize(
    ("name", "days"), [("dates-day-first.csv", ["04-03", "04-25"]), ("date-serial.xlsx", ["03-04", "03-15"])]
)
def test_dates(name, days):
    assert [label["labeled_at"][:10] for label in sent(f"labels {name}")[0][:2]] == [f"2026-{day}" for day in days]


@pytest.mark.parametrize(
    ("command", "ads"),
    [
        (
            "markup-as-text.csv",
            [
                "Pick your <style> and colour | Floral summer dress, cotton",
                "Best seller <!-- promo | Silicone case in black",
                "The <script> tag explained | A course for beginners",
                "Cotton T-shirt, sizes <S> <M> <L>",
                "Laptop 14 | 512 GB SSD; Not included: charger; Bag",
            ],
        ),
        ("sql-nulls.csv", ["Quiet desk fan"]),
        (
            "dash-headlines.csv --column query=1 --column 'title=Headline 1' --column title=3 --column title=4",
            ["Boiler Fixed Today | Local Engineers"],
        ),
        ("keyword-insertion.csv", ["Buy Garden Tools Online | Free delivery in your town"]),
        (
            "microsoft-rsa-json.csv --column 'query=Search query' --column title=Headline",
            ["Rain Jackets | Stay Dry All Day | Free Returns | Light shells for wet hikes. | Order by noon."],
        ),
    ],
)
def test_what_the_models_see(command, ads):
    assert seen_by_the_models(command) == ads


def test_a_placeholder_changes_no_id_and_a_row_of_them_is_bad():
    Path("nulls.csv").write_text("query,title,description\nnull,Quiet desk fan,NULL\n\\N,Fan,\nfan,NULL, --\n")
    (event,), said = sent("events nulls.csv")
    assert event["event_id"] == "pair-" + Event(event_id="-", query="null", ad="Quiet desk fan | NULL").pair.hash
    assert "nulls.csv:3: query: it is empty" in said
    assert "nulls.csv:4: title: it is empty" in said


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("quepid-basic.csv", "It has ids, and no ad text"),
        ("qrels.txt", "It has ids, and no ad text"),
        ("opensearch-judgments.json", "It has ids, and no ad text"),
        ("xls-renamed.csv", "it is a workbook"),
        ("microsoft-mixed-encoding.csv --column query=SearchQuery", "the column 'CustomerName' is not UTF-8"),
        ("query-as-date.xlsx", "a spreadsheet has turned it into a date"),
    ],
)
def test_a_refusal_names_its_cause(command, cause):
    labels, said = sent(f"labels {command}")
    assert (labels, cause in said) == ([], True)


def test_a_tasks_own_description_is_not_taken_for_every_ads():
    command = "mturk-batch.csv " + advised(sent("events mturk-batch.csv")[1])
    assert command.endswith("--column query=Input.query --column title=Input.ad")
    events, said = sent(f"events {command}")
    assert (events, "every row has the same 'Description' and 'Keywords'" in said) == ([], True)
    assert seen_by_the_models(f"{command} {advised(said)}") == ["Two-burner stove", "Beach towel"]


@pytest.mark.parametrize(
    ("command", "irrelevant"),
    [
        ("weights-dot-thousands.csv --weight Impressionen", 88.6),
        ("weights-comma-thousands.csv --weight impressions", 88.6),
        ("weights-currency.csv --weight spend", 2.5),
        ("weights-dashes.csv --weight spend", 25.0),
    ],
)
def test_weights(command, irrelevant):
    assert share(command) == irrelevant


@pytest.mark.parametrize(
    ("weights", "other", "expected"),
    [
        (["1.500", "4.500"], "0,25", 25.0),
        (["1.500", "4.5"], "x", 25.0),
        (["12.400", "1600"], "x", 88.6),  # In Spain, four digits are not grouped.
        (["1.501", "499"], "2,5", 75.0),
        (["1.501", "499"], "2.5", 0.3),
        (["1 500,00 €", "4\u202f500,00 €"], "x", 25.0),
        (["1,00,000", "3,00,000"], "x", 25.0),
        (["CHF 1'000.50", "CHF 3'001.50"], "x", 25.0),
        (["1.501", "499"], "x", "'1.501' is ambiguous"),  # The point that `label` writes settles nothing.
        (["1,501", "2,499"], "x", "--decimal-mark"),
        (["$1", "€3"], "x", "one currency"),
        (["1.2k", "3"], "x", "w.csv:2: --weight spend: '1.2k' is no number"),
    ],
)
def test_a_columns_numbers_are_read_together(weights, other, expected):
    rows = [f'q,a,"{weight}","{other}",{chance},llm\n' for weight, chance in zip(weights, ("0.0", "1.0"), strict=True)]
    Path("w.csv").write_text("".join(["query,title,spend,cpc,probability,decided_by\n", *rows]), encoding="utf-8")
    found = share("w.csv --weight spend")
    assert expected in found if isinstance(expected, str) else found == expected
    if "ambiguous" in str(found):
        assert isinstance(share("w.csv --weight spend --decimal-mark point"), float)


def test_each_file_has_its_own_encoding_and_audits_that_match_nothing_are_a_stop():
    command = "measure-1252-labelled.csv --audit measure-1252-audit.csv"
    assert share(f"{command} {advised(share(command))}") == 50.0
    garbled = share(f"{command} --encoding cp1252")
    assert "10 of 20 audits match no labelled row" in garbled
    assert share(f"{command} {advised(garbled)}") == 50.0


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx", ".parquet"])
def test_gzip_and_folders_of_parts_work_for_every_format(suffix):
    for market, number in (("DE", 2), ("FR", 10)):
        Path("one.csv").write_text(f"query,title\nkettle {number},Steel kettle\n")
        run(f"label one.csv --out part{suffix}")
        folder = Path(f"table/market={market}")
        folder.mkdir(parents=True)
        (folder / f"part-{number}{suffix}.gz").write_bytes(gzip.compress(Path(f"part{suffix}").read_bytes()))
    Path("table/_SUCCESS").write_text("done")
    events, _ = sent("events table --column metadata=market --column metadata=decided_by")
    assert [(event["query"], event["metadata"]) for event in events] == [
        ("kettle 2", {"market": "DE", "decided_by": "llm"}),
        ("kettle 10", {"market": "FR", "decided_by": "llm"}),
    ]
    assert len(sent("events spark-folder.parquet")[0]) == 2


@pytest.mark.parametrize(
    ("last_rows", "is_total"),
    [
        ("Итого,,30,4.50", True),
        ("合計,--,30,4.50", True),
        ("Gesamt,,95,12.00", True),
        (",,30,$4.50", True),
        ("Total,Total,30,4.50", True),
        ("-----,-----,---,---", True),
        (",,30,4.50,Summe", True),
        ("\n©2026 All rights reserved.", True),
        ("locksmith,--,40,6.00", False),
        ("total,,1,0.10", False),
        ("靴,,900,90.00", False),
        ("Nike Air,,1,9%", False),
        (",,2,0.10,Brand", False),
    ],
)
def test_a_total_is_known_by_its_shape(last_rows, is_total):
    rows = "query,title,clicks,cost,note\ntotal gym,Bench,10,1.50\nTotal,Engine oil,20,3.00\n"
    Path("report.csv").write_text(rows + last_rows, encoding="utf-8")
    events, said = sent("events report.csv")
    assert (len(events), "passed over 1 row" in said, "bad row" in said) == (2, is_total, not is_total)


@pytest.mark.parametrize(
    ("name", "text", "options", "events"),
    [
        (
            "no-header.csv",
            "a,b,\n" * 2 + "a,b,c\n" * 25 + "source,Keywords,\n",
            "--column query=1 --column title=2",
            28,
        ),
        ("wrapped.json", '{"results": [\n{"query": "a", "title": "b"},\n{"query": "c", "title": "d"}\n]}', "", 2),
        ("same.csv", "event_id,query,title,clicks\n1,a,b,1\n2,c,d,1\n3,Nike,Nike,70\n", "", 3),
        ("one-ad.csv", "query,title,Product name\na,b,P1\nc,b,P2\n", "--column title=title", 2),
    ],
)
def test_no_row_is_lost(name, text, options, events):
    Path(name).write_text(text)
    assert len(sent(f"events {name} {options}")[0]) == events


def test_rows_with_other_keys_are_bad_rows_and_nested_ads_are_not_merged():
    Path("a.jsonl").write_text('{"query": "a", "title": "b"}\n' + '{"searchTerm": "c", "headline": "d"}\n' * 3)
    assert "3 bad rows" in sent("events a.jsonl")[1]
    Path("b.jsonl").write_text('{"query": "a", "results": [{"title": "Ridge"}, {"title": "Kettle"}]}')
    assert "several ads each, in 'results'" in sent("events b.jsonl")[1]


def test_labels_output_needs_no_options_to_give_the_same_pairs_and_weights():
    rows = [
        {"query": "a", "title": "b", "description": "c", "cost": 1.125, "note": "1,5"},
        {"query": "d", "title": "e"},
    ]
    Path("in.jsonl").write_text("\n".join(json.dumps({"cost": 900} | row) for row in rows))
    found = []
    for out in ("out.csv", "out.jsonl"):
        run(f"label in.jsonl --out {out} --column ignore=description")
        found.append((seen_by_the_models(out), share(f"{out} --weight cost")))
    assert (found[0], found[0][0]) == (found[1], ["b", "e"])
