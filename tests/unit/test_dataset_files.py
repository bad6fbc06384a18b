"""Files as people really save them give the same rows, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import pickle
import zipfile
from decimal import Decimal
from itertools import islice

import datasets
import pandas
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import as_text
from grpo_lab.envs.dataset import tables
from grpo_lab.envs.dataset.formats import delimited as delimited_format
from grpo_lab.envs.dataset.formats import json_rows, json_scanner, limits, merged_cells, parquet
from grpo_lab.envs.dataset.formats.number_formats import as_shown
from grpo_lab.envs.dataset.options import DatasetOptions
from grpo_lab.envs.dataset.tables import read_file, read_hub
from tests.support.stand_in_hub import Repo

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
        "data.jsonl.gz": gzip.compress(lines.encode()),
        "data.CSV.GZ": gzip.compress(delimited([HEADER, *ROWS]).encode()),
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
        ("a.json", '[{"question": "a"},', "line 1: not valid JSON"),
        ("a.json", '[{"question": "a"}\n{"question": "b"}]', "line 2: not valid JSON .Expecting ','"),
        ("a.jsonl", '{"question": "a"}\n{"answer": 1, "answer": 2}', "line 2: .* two values for the key 'answer'"),
        ("a.json", '{"data": [{"question": "a"}], "data": []}', "two values for the key 'data'"),
        ("a.jsonl", '{"answer": 1, "Answer": 2}', "row 1 has two columns called 'answer'"),
        ("a.jsonl", '{"question": "Smile \\ud83d"}', "row 1: .* half of a character"),
        ("a.json", '{"question": ["a", "b"], "answer": ["c"]}', "2 values in the column 'question', and 1"),
        ("a.csv", 'question,answer\nInches?,"\nFeet?,ft\nSeconds?,"\n', "line 2: .* rows down to line 4"),
        ("a.csv", 'question,answer\nSame,"\nAgain,"\n', "line 2: .* rows down to line 3"),
        ("a.json", '```json\n[{"question": "a"}]\n```', "line 1: not valid JSON .* at '```json'"),
        ("a.csv", 'question;answer\n"Who;me\nHeight 5";tall\n', "line 2: .* rows down to line 3"),
        ("a.csv", "Question,Reply\nWhy?,So,unsure\nHow?,Thus,sure\n", "line 2 has more cells"),
        ("a.tsv", 'question\tanswer\n"Two\nlines"\t1\n"Cut off', "line 4: a quotation mark"),
        ("a.jsonl.gz", "text", "cannot be read as jsonl.gz"),
        ("a.csv.gz", gzip.compress(b"question\nWhy?\n", mtime=0)[:-9], "cannot be read as csv.gz"),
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
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    with pytest.raises(InputError, match="limit of 3 rows"):
        read(tmp_path / "long.csv", delimited([HEADER, *ROWS]))


@pytest.mark.parametrize(
    "rows",
    [
        [["Ditto mark?", '"'], ["Tick?", "`"], ["Seconds of arc?", '"'], ["Stop?", "."]],
        [['"Alas" he said', "1"], ['"Quoted"', "2"]],
        [['"Never closed', "1"], ["Next", "2"]],
        [['"Opens', "1"], ['closes"', "2"]],
    ],
)
def test_a_tsv_with_stray_quotes_is_read_line_by_line(rows, tmp_path, monkeypatch):
    rows = [["Plain", "0"], *rows]
    content = "".join("\t".join(row) + "\n" for row in [HEADER, *rows])
    for trusted_after in (1000, 2):
        monkeypatch.setattr(delimited_format, "LINES_BEFORE_TRUSTING_QUOTES", trusted_after)
        assert [list(row.values()) for row in read(tmp_path / "raw.tsv", content)] == rows


def test_cells_of_several_lines_are_not_taken_for_stray_quotes(tmp_path):
    verse = ["Tea is hot,\nice is cold, and so", "true"]
    sums = ["Add 1,000\nand 5", "1005"]
    for rows in ([verse], [sums, ["Two\nlines", "2"]]):
        assert [list(row.values()) for row in read(tmp_path / "a.csv", delimited([HEADER, *rows]))] == rows
    assert read(tmp_path / "a.csv", '"question","answer"\n' + delimited([sums]))[0]["question"] == sums[0]


@pytest.mark.parametrize("names", [["Question", "Right reply"], ["Frage", "Antwort"], ["Frage"]])
def test_an_unnamed_index_column_is_left_out(names, tmp_path):
    rows = [dict(zip(names, row, strict=False)) for row in ROWS]
    pandas.DataFrame(rows).to_csv(tmp_path / "data.csv")
    pandas.DataFrame(rows).to_excel(tmp_path / "data.xlsx")
    pandas.DataFrame(rows, index=[5, 1, 9, 2]).to_parquet(tmp_path / "data.parquet")
    for name in ("data.csv", "data.xlsx", "data.parquet"):
        assert read(tmp_path / name) == rows, name


def test_an_unnamed_column_of_text_is_kept(tmp_path):
    assert read(tmp_path / "data.csv", ",answer\nWhy?,So\nHow?,Thus\n")[0] == {"column 1": "Why?", "answer": "So"}


@pytest.mark.parametrize("long", [2, 1000], ids=["given out as read", "read whole"])
def test_a_table_is_found_in_any_usual_json_layout(long, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "LONG", long)
    frame = pandas.DataFrame(EXPECTED)
    others = [{"question": "Held out?"}] * 3
    documents = [
        {"canary": "keep out", "keywords": ["a"], "examples": EXPECTED, "licence": {"name": "MIT"}},
        {"authors": [{"name": "A"}], "items": EXPECTED},
        {"test": others, "train": EXPECTED, "dev": others},
        {"test": EXPECTED},
        {"dataset": {"version": 2, "rows": EXPECTED}},
        frame.to_dict("list"),
    ]
    texts = [*map(json.dumps, documents), *(frame.to_json(orient=each) for each in ("index", "split", "records"))]
    texts.append(frame.to_json(orient="table", index=False))
    for text in texts:
        assert read(tmp_path / "data.json", text) == read(tmp_path / "data.jsonl", text) == EXPECTED, text
    by_id = {f"q{number}": row for number, row in enumerate(EXPECTED)}
    assert read(tmp_path / "data.json", json.dumps(by_id)) == [row | {"id": key} for key, row in by_id.items()]

    two = json.dumps({"easy": others, "hard": EXPECTED})
    with pytest.raises(InputError, match=r"env\.sheet .* easy, hard"):
        read(tmp_path / "data.json", two)
    assert read(tmp_path / "data.json", sheet="hard") == EXPECTED


@pytest.mark.parametrize("known", [KNOWN, set()])
def test_pandas_default_json_is_columns(known, tmp_path):
    assert read(tmp_path / "data.json", pandas.DataFrame(EXPECTED).to_json(), known) == EXPECTED


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "row",
    [
        {"question": "Which?", "choices": [{"label": "A", "text": "tea"}], "answer": "A"},
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"conversations": [{"from": "human", "value": "Hi"}]},
    ],
)
def test_a_row_that_holds_a_list_of_objects_is_no_wrapper(row, count, tmp_path):
    assert read(tmp_path / "data.json", (json.dumps(row) + "\n") * count) == [row] * count


def test_keys_that_differ_in_case_are_one_column_unless_a_row_needs_both(tmp_path):
    rows = [{"answer": "1", "x": 1, "X": 2}, {"Answer ": "2", "X": 3}, {"answer": None, "ANSWER": "3"}]
    expected = [{"answer": "1", "x": 1, "X": 2}, {"answer": "2", "X": 3}, {"answer": "3"}]
    assert read(tmp_path / "data.json", json.dumps(rows)) == expected


@pytest.mark.parametrize("number", ["0.00000025", "2e5", "-1.0E-3", "10.000"])
def test_a_json_number_keeps_its_spelling_through_pickling(number, tmp_path):
    (row,) = pickle.loads(pickle.dumps(read(tmp_path / "data.json", f'[{{"answer": {number}}}]')))
    assert (str(row["answer"]), row["answer"]) == (number, float(number))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=60),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(json_values, max_size=5), st.integers(1, 50), st.sampled_from([None, 1]))
def test_json_is_read_the_same_wherever_a_read_ends(items, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_scanner, "CHUNK", chunk)
        scanner = json_scanner.JsonScanner(io.StringIO(json.dumps(items, indent=indent)))
        assert list(scanner.items()) == items and scanner.peek() == ""


@pytest.mark.parametrize(
    ("number", "number_format", "shown"),
    [
        (6.5, "0", "7"),
        (-6.5, "0", "-7"),
        (0.625, "0.00", "0.63"),
        (2.675, "0.00", "2.68"),
        (-0.004, "0.00", "0.00"),
        (3e-7, "General", "0.0000003"),
        (1200.0, "General", "1200"),
        (-2.5, 'General" kg"', "-2.5 kg"),
        (0.5, "#.##", ".5"),
        (42, "0,000", "0,042"),
        (1234567, '0.0,,"M"', "1.2M"),
        (5551234, "000-0000", "555-1234"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
        (-1234, "#,##0_);[Red](#,##0)", "(1,234)"),
        (0, '_(* #,##0_);_(* \\(#,##0\\);_(* "-"??_);_(@_)', "-"),
        (7, ";;;", "7"),
        (50, '[>=1000]0,"k";0', "50"),
        (5500, '[>=1000]0,"k";0', "6k"),
        (0.1235, "0.0%", "12.4%"),
        (12345, "0.00E+00", "1.23E+04"),
        (0.0009999, "0.00E+00", "1.00E-03"),
        (12345, "##0.0E+0", "12.3E+3"),
        (2.75, "# ?/?", "2 3/4"),
        (-1 / 3, "# ??/??", "-1/3"),
        (2, "# ?/?", "2"),
        (1.5, "?/8", "12/8"),
        (0.5625, "h:mm", "13:30"),
        (0.5625, "hh:mm:ss AM/PM", "01:30:00 PM"),
        (1.25, "[h]:mm:ss", "30:00:00"),
        (83.46 / 86400, "mm:ss.0", "01:23.5"),
        (46389, "mmm-yy", "Jan-27"),
        (46389, "dddd", "Saturday"),
        (46389.75, "m/d/yy h:mm", "2027-01-02 18:00:00"),
        (31, "m/d/yy", "1900-01-31"),
        (1e12, "m/d/yy", "1000000000000"),
    ],
)
def test_a_number_reads_as_its_format_shows_it(number, number_format, shown):
    assert as_shown(repr(number), number_format, WINDOWS_EPOCH) == shown


def test_a_workbook_may_count_days_from_1904():
    assert as_shown("366", "d/m/yyyy", MAC_EPOCH) == "1905-01-01"


@given(st.integers(-(10**12), 10**12))
def test_halves_round_away_from_zero(thousandths):
    cents = (abs(thousandths) + 5) // 10
    sign = "-" if thousandths < 0 and cents else ""
    assert as_shown(repr(thousandths / 1000), "#,##0.00", WINDOWS_EPOCH) == f"{sign}{cents // 100:,}.{cents % 100:02}"


@given(st.floats(allow_nan=False, allow_infinity=False), st.text('0#?.,%/E+-;"[]$hmsdy 1', max_size=12))
def test_no_format_crashes(number, number_format):
    assert isinstance(as_shown(repr(number), number_format, WINDOWS_EPOCH), str)


def test_merged_cells_reach_every_row_and_column_that_they_span(tmp_path, monkeypatch):
    monkeypatch.setattr(merged_cells, "CHUNK_BYTES", 16)
    with xlsxwriter.Workbook(tmp_path / "data.xlsx") as book:
        sheet = book.add_worksheet()
        merges = {"A1:C2": "Quiz", "A3:A4": "question", "B3:C3": "Replies", "A5:C5": "Part one"}
        merges |= {"B6:B7": "yes", "B8:C8": "both", "A9:A10": "Tall?", "B9:C10": "block"}
        for cells, text in merges.items():
            sheet.merge_range(cells, text)
        plain = {"B4": "answer", "C4": "other", "A6": "One?", "C6": "no", "A7": "Two?", "B7": "hidden", "A8": "Wide?"}
        for cell, text in plain.items():
            sheet.write(cell, text)
    rows = [["One?", "yes", "no"], ["Two?", "yes", ""], ["Wide?", "both", "both"], ["Tall?", "block", "block"]]
    assert read(tmp_path / "data.xlsx") == [dict(zip([*HEADER, "other"], row, strict=True)) for row in rows]


def test_a_column_that_is_merged_all_the_way_down_is_one_column(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "data.xlsx") as book:
        sheet = book.add_worksheet()
        for number, (question, answer) in enumerate([HEADER, *ROWS]):
            sheet.merge_range(number, 0, number, 2, question)
            sheet.merge_range(number, 3, number, 4, answer)
    assert read(tmp_path / "data.xlsx") == EXPECTED


def test_formulas_give_their_stored_values_and_errors_are_empty(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "data.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["question", "a", "b", "c", "d"])
        sheet.write("B1", "answer")
        for number, stored in enumerate([4, "four", "#N/A", 0], start=1):
            sheet.write_formula(number, 1, "=2+2", None, stored)
    assert [row["answer"] for row in read(tmp_path / "data.xlsx")] == ["4", "four", "", ""]


def test_a_column_of_formulas_that_were_never_calculated_is_refused(tmp_path):
    workbook(tmp_path / "empty.xlsx", [HEADER, ["Sum?", "=2+2"]])
    with xlsxwriter.Workbook(tmp_path / "zeros.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row("A1", HEADER)
        sheet.write_row("A2", ['="Sum?"', "=2+2"])
    for name in ("empty.xlsx", "zeros.xlsx"):
        with pytest.raises(InputError, match=r"formulas with no stored values in the column '(question|answer)'"):
            read(tmp_path / name)


def test_a_table_in_the_far_corners_of_a_sheet_is_read(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "data.xlsx") as book:
        sheet = book.add_worksheet()
        for number, (question, answer) in zip([0, 1, 2, 500_000, 1_048_575], [HEADER, *ROWS], strict=True):
            sheet.write(number, 0, question)
            sheet.write(number, 16_383, answer)
    assert read(tmp_path / "data.xlsx") == EXPECTED


def write_parquet(path, columns, **options):
    pyarrow.parquet.write_table(pyarrow.table(columns), path, **options)
    return path


def test_parquet_gives_the_json_that_it_was_made_from(tmp_path):
    calls = [[{"name": "add", "arguments": {"a": 1}}], [{"name": "say", "arguments": {"text": "hi"}}, {"name": "end"}]]
    columns = {
        "calls": calls,
        "map": pyarrow.array([[("a", 1), ("b", None)], None], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "json": pyarrow.array(['{"a": null}', "[1]"], pyarrow.json_()),
        "price": [Decimal("1.50"), Decimal("0.07")],
        "day": [datetime.date(2027, 1, 2), None],
        "moment": [datetime.datetime(2027, 1, 2), datetime.datetime(2027, 1, 2, 3, 4)],
        "small": pyarrow.array([0.1, float("nan")], pyarrow.float32()),
        "kind": pyarrow.array(["x", "x"]).dictionary_encode(),
        "bytes": [b"\xff", b""],
    }
    first, second = read(write_parquet(tmp_path / "data.parquet", columns))
    assert list(first.values())[:4] == [calls[0], {"a": 1, "b": None}, {"a": None}, 1.5]
    assert list(first.values())[4:] == ["2027-01-02", "2027-01-02", 0.1, "x", b"\xff"]
    assert list(second.values()) == [calls[1], None, [1], 0.07, None, "2027-01-02T03:04:00", None, "x", b""]
    assert str(first["price"]) == "1.50"


@pytest.mark.parametrize("source", ["file", "hub", "stream"])
def test_class_labels_are_their_names_and_keep_their_numbers(source, hub, tmp_path):
    label = datasets.ClassLabel(names=["1", "0"])
    features = {"label": label, "tags": datasets.List({"tag": label}), "extra": datasets.Json()}
    columns = {"label": [1, -1], "tags": [[{"tag": 0}], []], "extra": [{"a": None, "b": 0.3}, ["x"]]}
    columns["image"] = [PIL.Image.new("RGB", (3, 2)), None]
    table = datasets.Dataset.from_dict(columns, datasets.Features(features | {"image": datasets.Image()}))
    table.to_parquet(tmp_path / "train.parquet")
    if source == "file":
        rows = read(tmp_path / "train.parquet")
        assert PIL.Image.open(io.BytesIO(rows[0].pop("image")["bytes"])).size == (3, 2)
    else:
        hub.repos["org/labels"] = Repo(False, {"train.parquet": (tmp_path / "train.parquet").read_bytes()})
        rows = list(read_hub(DatasetOptions(name="dataset", path="org/labels"), "train", source == "stream"))
        assert rows[0].pop("image").size == (3, 2)
    first, second = pickle.loads(pickle.dumps(rows))
    assert first == {"label": "0", "tags": [{"tag": "1"}], "extra": {"a": None, "b": 0.3}}
    assert (first["label"].number, first["tags"][0]["tag"].number) == (1, 0)
    assert second == {"label": None, "tags": [], "extra": ["x"], "image": None}


def test_class_labels_in_a_file_from_an_older_datasets_library(tmp_path):
    label = {"_type": "ClassLabel", "names": ["no", "yes"]}
    features = {"plain": [label], "spans": {"_type": "Sequence", "feature": {"kind": label}}}
    table = pyarrow.table({"plain": [[1, -1]], "spans": [{"kind": [0]}]})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    assert read(write_parquet(tmp_path / "old.parquet", table)) == [{"plain": ["yes", None], "spans": {"kind": ["no"]}}]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_dataset_of_json_lines_gives_those_lines(streaming, hub):
    rows = [{"question": "a", "answer": {"x": 1}}, {"question": "b", "answer": {"y": [{"z": "2"}]}}]
    hub.repos["org/nested"] = Repo(False, {"train.jsonl": "\n".join(map(json.dumps, rows)).encode()})
    assert list(read_hub(DatasetOptions(name="dataset", path="org/nested"), "train", streaming)) == rows


@pytest.mark.parametrize("depth", [limits.MAX_DEPTH + 1, 5000])
@pytest.mark.parametrize("name", ["data.json", "data.jsonl", "data.parquet"])
def test_nesting_has_a_limit(name, depth, tmp_path):
    def nested(levels):
        text = "[" * levels + "1" + "]" * levels
        if name == "data.parquet":
            return read(write_parquet(tmp_path / name, {"answer": pyarrow.array([text], pyarrow.json_())}))
        return read(tmp_path / name, f'{{"question": "a", "answer": {text}}}\n' * 2)

    assert json.dumps(nested(limits.MAX_DEPTH)[0]["answer"]).count("[") == limits.MAX_DEPTH
    with pytest.raises(InputError, match="limit of 64 levels"):
        nested(depth)


def test_parquets_own_nesting_has_the_same_limit(tmp_path):
    value = 1
    for _ in range(limits.MAX_DEPTH + 1):
        value = {"inner": value}
    with pytest.raises(InputError, match="limit of 64 levels"):
        read(write_parquet(tmp_path / "data.parquet", {"answer": [value]}, store_schema=False))


def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 10**6)
    long = "word " * 6000
    with xlsxwriter.Workbook(tmp_path / "shared.xlsx") as book:
        book.add_worksheet().write_column("A1", ["question", *[long] * 50])
    workbook(tmp_path / "padded.xlsx", [HEADER, *ROWS])
    with zipfile.ZipFile(tmp_path / "padded.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", long * 50)
    (tmp_path / "blank.jsonl.gz").write_bytes(gzip.compress(b" " * 2 * 10**6))
    (tmp_path / "line.csv.gz").write_bytes(gzip.compress(b"a" * 2 * 10**6))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="once unpacked"):
            read(path)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (pyarrow.array(["word " * 6000] * 50), {}),
        (pyarrow.array(["word " * 6000] * 50), {"use_dictionary": False}),
        (pyarrow.array(["word " * 6000] * 50, pyarrow.large_string()), {}),
        (pyarrow.array(["1" * 30000] * 50, pyarrow.json_()), {}),
        (pyarrow.array([[{"text": "word " * 6000}] * 50]), {}),
        (pyarrow.array([[0] * 2000]), {}),
    ],
    ids=["repeated", "compressed", "large", "json", "within a row", "many values"],
)
def test_parquet_is_refused_before_it_is_unpacked(column, options, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 10**6)
    monkeypatch.setattr(limits, "MAX_VALUES", 1000)
    monkeypatch.setattr(parquet, "arrow_rows", lambda *_: pytest.fail("it was unpacked"))
    with pytest.raises(InputError, match="over the limit"):
        read(write_parquet(tmp_path / "data.parquet", {"question": column}, **options))


def test_parquet_is_measured_again_after_its_first_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 10**6)
    texts = ["short"] * parquet.BATCH_ROWS + ["word " * 6000] * 50
    rows = read_file(write_parquet(tmp_path / "data.parquet", {"question": texts}), KNOWN)
    assert len(list(islice(rows, parquet.BATCH_ROWS))) == parquet.BATCH_ROWS
    with pytest.raises(InputError, match="once unpacked"):
        next(rows)


def test_a_preview_does_not_reach_the_end_of_the_file(tmp_path):
    rows = EXPECTED * 2000
    for name, text in {
        "data.csv": delimited([HEADER, *ROWS * 2000]) + '"unclosed',
        "data.jsonl": "\n".join(map(json.dumps, rows))[:-9],
        "list.json": json.dumps(rows)[:-9],
        "wrapped.json": json.dumps({"examples": rows})[:-9],
        "by_id.json": json.dumps(dict(enumerate(rows)))[:-9],
    }.items():
        with pytest.raises(InputError):
            read(tmp_path / name, text)
        assert list(islice(read_file(tmp_path / name, KNOWN), 1000)) == rows[:1000], name
