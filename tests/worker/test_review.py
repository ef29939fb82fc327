"""The sheet and the page, on a real broker. No worker is needed."""

import csv
import json
import shutil
import subprocess
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openpyxl
import pytest

from streamer.errors import Stop
from streamer.files.layout import Layout
from streamer.files.table import Table
from streamer.kafka.errors import RequestFailed
from streamer.llm.guidelines import guidelines_for
from streamer.operations.review.server import review_server
from streamer.operations.review.session import keys_for
from streamer.operations.review.sheet import write_sheet
from streamer.records.events import ExpertLabel
from streamer.settings import Settings
from streamer.stores import store_for
from streamer.stores.interface import standing_in
from tests.support.browser import SCREENS, check_fits, new_page
from tests.support.fakes import ESCI, SimulatedLlm, ToyEngine, case, read_csv, shop

TOKEN = "a token/with&signs"
NASTY = '<svg onload="document.title=1">=2+2'


def request(cluster, cases, reason="audit"):
    with ThreadPoolExecutor(1) as thread:  # Playwright's event loop is running on this one.
        decisions = thread.submit(ToyEngine(shop(10, "seed")).decide, cases, SimulatedLlm(lambda *_: 0.9)).result()
    for one in decisions:
        cluster.send(cluster.topics.reviews, [one.model_dump(mode="json") | {"reason": reason}])
    return cases


@pytest.fixture
def requested(cluster):
    """In the order that judge-a is shown them."""
    hose = {"title": "Hose", "keywords": ["a,b", "c"]}
    return request(cluster, [case("e1", "kettle", NASTY), case("e2", "007", "=lamp"), case("e0", "hose", hose)])


def labels(cluster):
    return [
        json.loads(r.value)
        for r in sorted(cluster.records(cluster.topics.labels), key=lambda r: (r.timestamp_ms, r.offset))
    ]


@contextmanager
def serving(cluster, port=0):
    with review_server(
        store_for(cluster.settings), cluster.settings.changed(scale=ESCI), "judge-a", port, TOKEN
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def answers_in(path):
    return {(one.event_id, one.pair.hash, one.label) for one in Table(path, Layout()).all(ExpertLabel)}


@pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")
def test_a_sheet_comes_back_from_a_spreadsheet_as_the_requests_that_went_out(cluster, tmp_path):
    odd = [("123.0", "3/4", "#N/A"), ("007", "9780306406157", "long " * 9_000), ("1E5", "=x", {"keywords": ["1,50"]})]
    cases = request(cluster, [case(*one) for one in odd])
    store = store_for(cluster.settings)
    for name in ("one.xlsx", "two.csv"):
        write_sheet(store, cluster.settings, tmp_path / name, None)

    book = openpyxl.load_workbook(tmp_path / "one.xlsx")
    sheet = book.active
    assert not any(cell.value in ("relevant", 0.9) for row in sheet for cell in row)
    for row in range(2, 5):
        sheet.cell(row, 5, "Relevant")
    book.save(tmp_path / "one.xlsx")
    answered = [row | {"label": "irrelevant"} for row in read_csv(tmp_path / "two.csv")]
    with (tmp_path / "two.csv").open("w", newline="") as file:  # An editor drops the apostrophes, too.
        csv.writer(file).writerows([answered[0], *([cell.lstrip("'") for cell in row.values()] for row in answered)])
    command = ["soffice", f"-env:UserInstallation={tmp_path.as_uri()}/profile", "--convert-to", "xlsx", "--outdir"]
    subprocess.run([*command, "back", "one.xlsx", "two.csv"], cwd=tmp_path, check=True, capture_output=True)

    back = openpyxl.load_workbook(tmp_path / "back/one.xlsx")
    (rule,) = back.active.data_validations.dataValidation
    assert (rule.showErrorMessage, back.active["B2"].alignment.wrap_text) == (True, True)
    assert back.active.column_dimensions["B"].width > 40
    assert back["Guidelines"]["A1"].value.startswith("You judge whether")
    assert 123 in [cell.value for cell in openpyxl.load_workbook(tmp_path / "back/two.xlsx").active["J"]]
    for name, side in (("one.xlsx", "relevant"), ("two.xlsx", "irrelevant")):
        expected = {(one.event.event_id, one.event.pair.hash, side) for one in cases}
        assert answers_in(tmp_path / "back" / name) == expected
        assert cluster.command("send", "labels", tmp_path / "back" / name).returncode == 0
    assert [len(record.standing) for record in standing_in(store).values()] == [2, 2, 2]
    assert write_sheet(store, cluster.settings, tmp_path / "three.csv", None) == 0


@pytest.mark.parametrize("column", ["query", "title"])
def test_a_sheet_whose_columns_were_sorted_apart_is_refused(cluster, tmp_path, column):
    request(cluster, [case(n, text, text) for n, text in zip("123", "靴傘鞄", strict=True)])
    write_sheet(store_for(cluster.settings), cluster.settings, tmp_path / "sheet.jsonl", "judge-a")
    rows = [json.loads(line) | {"label": "relevant"} for line in (tmp_path / "sheet.jsonl").read_text().splitlines()]
    rows[0][column], rows[2][column] = rows[2][column], rows[0][column]
    (tmp_path / "sheet.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(Stop, match="sort of only some columns"):
        answers_in(tmp_path / "sheet.jsonl")


def test_the_page_needs_its_token_and_origin_and_never_gets_the_models_answer(cluster, requested):
    with serving(cluster) as server:
        address, token = server.url.split("#")

        def post(body, **headers):
            headers = {"Authorization": f"Bearer {token}"} | headers
            try:
                with urllib.request.urlopen(
                    urllib.request.Request(address + "api", json.dumps(body).encode(), headers)
                ) as reply:
                    return json.load(reply)
            except urllib.error.HTTPError as error:
                return error.code

        answer = {"action": "answer", "request": post({"action": "state"})["pair"]["request"], "choice": "Exact"}
        refused = {"Authorization": "Bearer guess"}, {"Origin": "http://other.example"}, {"Host": "other.example"}
        assert [post(answer, **headers) for headers in refused] == [403] * 3
        malformed = answer | {"choice": "Fine"}, answer | {"choice": ""}, {"action": "other"}
        assert ([post(body) for body in malformed], labels(cluster)) == ([400] * 3, [])
        reply = post(answer)
        assert (reply["left"], post(answer), len(labels(cluster))) == (2, reply, 1)
        assert "relevant" not in json.dumps([reply["pair"], reply["saved"]])


@pytest.fixture
def session(cluster, requested):
    with serving(cluster) as server:
        yield server.session


def standing_grades(cluster):
    records = standing_in(store_for(cluster.settings))
    return {(key, one.source): one.grade for key, record in records.items() for one in record.standing}


def test_an_undo_removes_the_answer_that_it_names_and_no_other(cluster, session, requested):
    first = session.answer(session.state()["pair"]["request"], "Exact", None)
    second = session.answer(first["pair"]["request"], "Exact", "why")["saved"]
    cluster.send_labels([{"event_id": "e2", "grade": "Irrelevant", "label": "irrelevant", "source": "judge-b"}])
    request(cluster, requested[1:2], "tie")
    assert session.undo(second["request"], second["answer"])["pair"]["query"] == "007"
    assert standing_grades(cluster) == {("e1", "judge-a"): "Exact", ("e2", "judge-b"): "Irrelevant"}

    in_another_tab = session.answer(first["saved"]["request"], "Complement", None)["saved"]
    assert (in_another_tab["choice"], in_another_tab["replaced"]) == ("Complement", "Exact")
    assert session.undo(first["saved"]["request"], first["saved"]["answer"])["kept"]["choice"] == "Complement"
    assert standing_grades(cluster)["e1", "judge-a"] == "Complement"


def test_an_answer_is_about_the_pair_on_the_screen_even_if_its_id_is_used_again(cluster, session):
    on_screen = session.state()["pair"]["request"]
    request(cluster, [case("e1", "sofa", "Corner sofa")])
    reply = session.answer(on_screen, "Exact", None)
    assert ([one["query"] for one in labels(cluster)], reply["pair"]["query"], reply["left"]) == (["kettle"], "sofa", 3)
    session.answer(reply["pair"]["request"], "Irrelevant", None)
    assert sorted(standing_grades(cluster).values()) == ["Exact", "Irrelevant"]
    assert session.undo(on_screen, reply["saved"]["answer"])["removed"]
    assert standing_grades(cluster) == {("e1", "judge-a"): "Irrelevant"}


def test_a_retry_after_a_failed_save_leaves_the_grade_that_it_gives(cluster, session, monkeypatch):
    key = session.state()["pair"]["request"]

    def store_and_fail(labels, add=session._store.add_labels):
        add(labels)
        raise Stop("the broker went away")

    with monkeypatch.context() as patch:
        patch.setattr(session._store, "add_labels", store_and_fail)
        with pytest.raises(Stop):
            session.answer(key, "Exact", None)
    assert session.answer(key, "Irrelevant", None)["saved"]["choice"] == "Irrelevant"
    assert standing_grades(cluster) == {("e1", "judge-a"): "Irrelevant"}


@pytest.mark.parametrize(
    ("grades", "keys"),
    [("10 9 8 7 6 5 4 3 2 1", "0987654321"), ("3 2 1 0", "3210"), ("100 50 0 -1", "ab0c"), ("Good Bad", "12")],
)
def test_a_numeric_grades_key_is_that_number(grades, keys):
    assert "".join(keys_for(grades.split()).values()) == keys


def test_the_guidelines_hold_nothing_that_is_only_for_the_model():
    own = "<rules>Brands in <Query> must match.</rules> Answer inside <Label></Label> tags."
    own += " If the <Ad> is rude, say <Label>irrelevant</Label>."
    expected = "Brands in the query must match. If the ad is rude, say irrelevant."
    assert guidelines_for(Settings(prompt={"instruction": own})) == [expected]
    assert [line.split()[0] for line in guidelines_for(Settings())] == ["You", "relevant:", "irrelevant:"]


@pytest.mark.parametrize("screen", SCREENS)
def test_a_judge_in_a_real_browser(cluster, browser, screen, monkeypatch):
    from playwright.sync_api import expect

    hebrew = "Nike Air נעלי ריצה במבצע"
    request(cluster, [case("e1", "kettle", NASTY), case("e2", "007", "lamp " * 1_000), case("e0", "hose", hebrew)])
    cluster.send_labels([{"event_id": "earlier", "label": "relevant", "source": "judge-a"}])
    page = new_page(browser, screen)

    def press(key, query, left):
        page.keyboard.press(key)
        expect(page.locator("#query")).to_have_text(query)
        expect(page.locator("#left")).to_have_text(str(left))
        for shown in ("#query", "#choices", "#last"):
            expect(page.locator(shown)).to_be_in_viewport(ratio=0.99)

    with serving(cluster) as server:
        page.goto(server.url)
        expect(page.locator("#ad")).to_have_text(NASTY)
        assert (page.title(), page.locator("svg").count(), page.is_disabled("#undo")) == ("streamer review", 0, True)
        press("S", "007", 3)
        expect(page.locator("#ad")).to_contain_text("cut here: 999 more characters")
        expect(page.locator("#more")).to_be_visible()
        check_fits(page, "review")
        page.keyboard.type("2 pack\n")
        page.keyboard.type("r, not 1\n")
        press("2", "hose", 2)
        expect(page.locator("#last")).to_contain_text("Saved Substitute for")
        expect(page.locator("#ad")).to_have_attribute("dir", "rtl")
        page.reload()
        press("Shift", "hose", 2)
        page.keyboard.type("used, but sound\n")
        expect(page.locator("#reason")).to_have_value("used, but sound")

        may_fail = threading.Event()

        def fail(_):
            may_fail.wait()
            raise RequestFailed("KafkaError{code=_MSG_TIMED_OUT}")

        monkeypatch.setattr(server.session._store, "add_labels", fail)
        page.keyboard.press("1")
        expect(page.locator("#last")).to_have_text("Saving Exact…")
        may_fail.set()
        expect(page.locator("#error")).to_contain_text("Kafka does not answer")
        expect(page.locator("#error")).to_be_in_viewport(ratio=0.99)
        check_fits(page, "review-failed")
    page.keyboard.press("1")
    expect(page.locator("#error")).to_contain_text("`streamer review` does not answer")
    with serving(cluster, server.server_port):
        page.dblclick("#choices button", delay=150)
        press("Shift", "kettle", 1)
        page.click("#undo")
        expect(page.locator("#last")).to_contain_text("Removed Exact for")
        press("Space", "hose", 2)
        page.keyboard.type("u3")
        press("Shift", "007", 3)
        expect(page.locator("#reason")).to_have_value("2 pack, not 1")
        press("4", "kettle", 2)
    assert standing_grades(cluster) == {("earlier", "judge-a"): None, ("e2", "judge-a"): "Irrelevant"}
