"""Files as people really save them give the same rows, or a message that names the cause."""

import csv
import datetime
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from engine.envs.contract import as_text
from engine.envs.dataset import tables
from engine.envs.dataset.tables import read_file
from engine.errors import InputError

KNOWN = {"question", "answer"}
HEADER = ["question", "answer"]
ROWS = [["Bond, James?", "007"], ['Say "a; b"\non two lines', "1,000"], ["Namibia | Köln", "NA"], ["Half", "0.50"]]
EXPECTED = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def delimited(rows, separator=",", ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=csv.QUOTE_MINIMAL).writerows(rows)
    return text.getvalue()


def read(path, content=None, known=KNOWN, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_file(path, known, **options))


def workbook(path, *sheets):
    book = Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"Sheet{number}")
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


TITLES = [[], [["My questions"]], [["My questions", ""], ["", ""]], [["Exported", "2027-01-02"], []], [["sep=;"]]]


@pytest.mark.parametrize("title", TITLES, ids=str)
@pytest.mark.parametrize(
    ("separator", "ending", "mark"), [(",", "\n", ""), (";", "\r\n", "\ufeff"), ("\t", "\r\n", "")]
)
def test_a_spreadsheets_csv_gives_the_same_rows(title, separator, ending, mark, tmp_path):
    rows = [*title, HEADER, ROWS[0], ["", ""], [], *ROWS[1:], ["", ""]]
    assert read(tmp_path / "data.CSV", mark + delimited(rows, separator, ending)) == EXPECTED


cells = st.text('ab ,;\t|"\n0é', min_size=1, max_size=8).map(str.strip).filter(bool)


@given(st.lists(st.lists(cells, min_size=2, max_size=2), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_any_table_survives_any_separator(tmp_path_factory, rows, separator):
    got = read(tmp_path_factory.getbasetemp() / "any.csv", delimited([HEADER, *rows], separator))
    assert [list(row.values()) for row in got] == rows


def test_a_header_with_unknown_names_is_found_below_a_title(tmp_path):
    content = "Fragen;;\nFrage;Antwort;Fach\nWie viel, bitte?;1,5;Mathe\nWas ist das?;answer;Englisch\n"
    assert [row["Antwort"] for row in read(tmp_path / "de.csv", content)] == ["1,5", "answer"]


def test_a_lone_column_keeps_its_commas(tmp_path):
    assert read(tmp_path / "one.csv", "question\nWell, why?\nHow\n") == [
        {"question": "Well, why?"},
        {"question": "How"},
    ]


def test_every_format_gives_the_same_rows(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(EXPECTED), tmp_path / "data.parquet")
    workbook(tmp_path / "data.xlsx", [["A title"], [], HEADER, ROWS[0], [], *ROWS[1:]], [])
    lines = "\ufeff" + "\r\n\r\n".join(map(json.dumps, EXPECTED))
    for name, content in {
        "data.parquet": None,
        "data.xlsx": None,
        "data.tsv": delimited([HEADER, *ROWS], "\t"),
        "data.jsonl": lines,
        "lines.json": lines,
        "list.json": "\ufeff" + json.dumps(EXPECTED, indent=2),
        "wrapped.json": json.dumps({"version": 1, "data": EXPECTED}),
    }.items():
        assert read(tmp_path / name, content) == EXPECTED, name


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
def test_json_numbers_stay_as_typed(name, tmp_path):
    (row,) = read(tmp_path / name, '{"a": 1.50, "b": 12345678901234567890, "c": true, "d": null, "e": 0}')
    assert [as_text(value) for value in row.values()] == ["1.50", "12345678901234567890", "true", "", "0"]
    assert row["a"] * 2 == 3


def test_xlsx_cells_read_as_the_spreadsheet_shows_them(tmp_path):
    shown = [(7, "000", "007"), (1000, "#,##0", "1,000"), (0.5, "0.00", "0.50"), (0.25, "0%", "25%")]
    shown += [(3.0, "General", "3"), (0.1 + 0.2, "General", "0.3"), (datetime.date(2027, 1, 2), "d/m/yy", "2027-01-02")]
    book = workbook(tmp_path / "data.xlsx", [HEADER, *(["q", value] for value, *_ in shown)])
    for row, (_, number_format, _) in enumerate(shown, start=2):
        book["Sheet0"].cell(row, 2).number_format = number_format
    book.save(tmp_path / "data.xlsx")
    assert [row["answer"] for row in read(tmp_path / "data.xlsx")] == [text for *_, text in shown]


def test_a_workbook_with_shared_strings_as_excel_writes_it(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "data.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([HEADER, *ROWS, *reversed(ROWS)]):
            sheet.write_row(number, 0, [cell.replace("\n", "\r\n") for cell in row])
        sheet.write_rich_string(1, 0, "Bond, ", book.add_format({"bold": True}), "James", "?")
    assert read(tmp_path / "data.xlsx") == EXPECTED + EXPECTED[::-1]


def test_a_workbook_with_two_tables_asks_which(tmp_path):
    workbook(tmp_path / "data.xlsx", [["Notes"], ["none"]], [HEADER, *ROWS])
    assert read(tmp_path / "data.xlsx") == EXPECTED
    workbook(tmp_path / "data.xlsx", [HEADER, ROWS[0]], [HEADER, *ROWS])
    with pytest.raises(InputError, match="Sheet0, Sheet1"):
        read(tmp_path / "data.xlsx")
    assert read(tmp_path / "data.xlsx", sheet="Sheet1") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nHow many?,3\nAnd now?,1,000\n", "line 3 has more cells"),
        ("a.csv", 'question,answer\n"Unclosed,3\nNext,4\n', "line 2: a quotation mark"),
        ("a.csv", "question,answer,Answer\na,b,c\n", "two columns called 'answer'"),
        ("a.csv", "question,answer\nKöln,1\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "question,answer\na,1\n".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '{"question": "a"}\n{"question": \n', "line 2: not valid JSON"),
        ("a.json", '[{"question": "a"}, 3]', "item 2: a row must be"),
        ("a.json", '[{"question": "a"},', "not valid UTF-8 JSON after row 1"),
        ("a.xlsx", "text", "cannot be read as xlsx"),
        ("a.parquet", "text", "cannot be read as parquet"),
        ("a.xls", "text", "Save it as one of"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


def test_the_limits_are_enforced(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 1 GB"):
        read(tmp_path / "huge.csv")
    monkeypatch.setattr(tables, "MAX_ROWS", 3)
    with pytest.raises(InputError, match="limit of 3 rows"):
        read(tmp_path / "long.csv", delimited([HEADER, *ROWS]))
