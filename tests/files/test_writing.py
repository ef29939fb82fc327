import csv
from datetime import UTC, datetime

import openpyxl
import pytest

from streamer.files.columns import Columns
from streamer.files.layout import Layout
from streamer.files.table import Table
from streamer.files.writing import write_table

FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "@SUM(A1)", "-2+3", " =1", "\t=1"]


def written(path, rows):
    columns = Columns()
    for row in rows:
        columns.note(row)
    write_table(path, columns, rows)
    return path


def test_text_that_a_spreadsheet_would_run_stays_text(tmp_path):
    rows = [{"=head": text} for text in (*FORMULAS, "-5", "+1.5e3", "--", "a=b")]
    with written(tmp_path / "out.csv", rows).open(newline="") as file:
        assert [cell for (cell,) in csv.reader(file)] == [
            "'=head",
            *("'" + f for f in FORMULAS),
            "-5",
            "+1.5e3",
            "--",
            "a=b",
        ]
    cells = [cell for (cell,) in openpyxl.load_workbook(written(tmp_path / "out.xlsx", rows)).active]
    assert [(cell.value, cell.data_type) for cell in cells[:7]] == [(text, "s") for text in ("=head", *FORMULAS)]


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".jsonl"])
def test_typed_cells_keep_their_values(tmp_path, suffix):
    rows = [
        {
            "query": "q",
            "title": "t",
            "n": 1,
            "big": 2**70,
            "mixed": 1,
            "nested": {"a": [1]},
            "at": datetime(2025, 3, 4, tzinfo=UTC),
        },
        {"query": "q", "title": "t", "n": 2.5, "mixed": "x"},
    ]
    first, second = (row.raw.cells for row in Table(written(tmp_path / f"out{suffix}", rows), Layout()).rows())
    assert (first["n"], second["n"], str(first["big"]), second["mixed"]) == (1, 2.5, str(2**70), "x")
    assert first["nested"] in ({"a": [1]}, '{"a":[1]}')
    assert datetime.fromisoformat(str(first["at"])) == rows[0]["at"]
