"""The sheet and the page, on a real broker. No worker is needed."""

import json
import shutil
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager

import openpyxl
import pytest

from streamer.operations.review.server import review_server
from streamer.records.events import ExpertLabel
from streamer.stores import store_for
from tests.support.fakes import ESCI, SimulatedLlm, ToyEngine, case, shop

TOKEN = "a token/with&signs"
NASTY = '<svg onload="document.title=1">=2+2'


@pytest.fixture
def requested(cluster):
    """In the order that judge-a is shown them."""
    cases = [
        case("e1", "kettle", NASTY),
        case("e2", "007", "=lamp"),
        case("e0", "hose", {"title": "Hose", "keywords": ["a", "b"]}),
    ]
    for one in ToyEngine(shop(10, "seed")).decide(cases, SimulatedLlm(lambda *_: 0.9)):
        cluster.send(cluster.topics.reviews, [one.model_dump(mode="json") | {"reason": "audit"}])
    return cases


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


def test_a_sheet_goes_back_as_it_is(cluster, requested, tmp_path):
    def sheet(name):
        assert cluster.command("review", "--out", tmp_path / name, "--judge", "judge-a").returncode == 0
        return openpyxl.load_workbook(tmp_path / name)

    book = sheet("one.xlsx")
    header, *rows = book.active.iter_rows()
    assert not any(cell.value in ("relevant", 0.9) for row in rows for cell in row)
    for row in rows[1:]:
        row[[cell.value for cell in header].index("label")].value = "Irrelevant"
    book.save(tmp_path / "one.xlsx")
    sent = cluster.command("send", "labels", tmp_path / "one.xlsx")
    assert (sent.returncode, "Passed over 1 row" in sent.stderr) == (0, True)
    answers = {(label.event_id, label.pair, label.source) for label in (ExpertLabel(**one) for one in labels(cluster))}
    assert answers == {(one.event.event_id, one.event.pair, "judge-a") for one in requested[1:]}
    assert sheet("two.xlsx").active.max_row == 2


def test_the_page_needs_its_token_and_origin_and_hides_the_models_answer(cluster, requested):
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

        answer = {"action": "answer", "id": "e1", "choice": "Exact"}
        refused = {"Authorization": "Bearer guess"}, {"Origin": "http://other.example"}, {"Host": "other.example"}
        assert [post(answer, **headers) for headers in refused] == [403] * 3
        assert [post(body) for body in (answer | {"choice": "Fine"}, answer | {"choice": ""}, {"action": "other"})] == [
            400
        ] * 3
        state = post({"action": "state"})
        assert (set(state["pair"]), state["last"], labels(cluster)) == ({"id", "query", "ad"}, None, [])
        assert post(answer)["left"] == post(answer)["left"] == 2
        assert len(labels(cluster)) == 1


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_judge_in_a_real_browser(cluster, requested, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def press(key, query, left):
            page.keyboard.press(key)
            expect(page.locator("#query")).to_have_text(query)
            expect(page.locator("#left")).to_have_text(str(left))

        with serving(cluster) as server:
            page.goto(server.url)
            expect(page.locator("#ad")).to_have_text(NASTY)
            assert (page.title(), page.locator("svg").count()) == ("streamer review", 0)
            assert "model had said" not in page.inner_text("body")
            page.screenshot(path=tmp_path / "page.png")
            press("s", "007", 3)
            page.keyboard.type("rnot a 1\n")
            press("2", "hose", 2)
            expect(page.locator("#last")).to_contain_text("The model had said relevant")
            page.reload()
            press("Shift", "hose", 2)
        page.keyboard.press("1")
        expect(page.locator("#error")).to_contain_text("does not answer")
        with serving(cluster, server.server_port):
            press("u", "007", 3)
            press("4", "kettle", 2)
    said = [(one["event_id"], one.get("grade"), one.get("reason"), one["source"]) for one in labels(cluster)]
    assert said == [
        ("e2", "Substitute", "not a 1", "judge-a"),
        ("e2", None, None, "judge-a"),
        ("e2", "Irrelevant", None, "judge-a"),
    ]
