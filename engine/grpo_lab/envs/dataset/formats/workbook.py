"""An xlsx workbook's table, read only as far as it is needed.

openpyxl reads the list of sheets and the styles. Its reader of cells either loads a whole sheet or misses merged
cells, and cannot tell an empty cell from a formula with no value, so cells are read here.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZipFile

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE, is_date_format
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils.cell import coordinate_to_tuple
from openpyxl.utils.datetime import WINDOWS_EPOCH
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from grpo_lab.core.errors import InputError
from grpo_lab.envs.dataset.formats.grids import UNCALCULATED, Line, header_place, known_names, records, sample_of
from grpo_lab.envs.dataset.formats.limits import check_bytes, check_columns, check_rows
from grpo_lab.envs.dataset.formats.merged_cells import find_merges, with_merges
from grpo_lab.envs.dataset.formats.number_formats import as_shown
from grpo_lab.envs.dataset.formats.values import Cell

ROW, CELL, VALUE, FORMULA = (f"{{{SHEET_MAIN_NS}}}{name}" for name in ("row", "c", "v", "f"))
SHARED_TEXT, INLINE_TEXT, RUN, TEXT = (f"{{{SHEET_MAIN_NS}}}{name}" for name in ("si", "is", "r", "t"))
MAX_SETTINGS_BYTES = 2**25
# openpyxl lacks East Asian Excel's dates and times, and has lost the separators of one accounting format.
FORMATS = BUILTIN_FORMATS | dict.fromkeys([*range(27, 32), 36, *range(50, 59)], "yyyy-mm-dd")
FORMATS |= {32: "h:mm", 33: "h:mm:ss", 34: "h:mm", 35: "h:mm:ss", 44: '"$"#,##0.00;"$"(#,##0.00);"$"-', 47: "mm:ss.0"}


def read_workbook(
    path: Path, known: Collection[str], sheet: str | None, whole: bool = False
) -> Iterator[dict[str, str]]:
    with path.open("rb") as file:
        book = _Workbook(file, whole)
        name = _choose_sheet(book, known, sheet)
        if name is not None:
            with book.open_sheet(name) as source:
                merges = find_merges(source)
            yield from records(with_merges(book.lines(name), merges), known, whole)


def _choose_sheet(book: "_Workbook", known: Collection[str], wanted: str | None) -> str | None:
    if wanted in book.parts:
        return wanted
    filled = []
    tables = []  # a sheet of notes beside the table has no known column
    for name in book.visible:
        sample = sample_of(book.lines(name))
        if sample:
            filled.append(name)
            if known_names(sample[header_place(sample, known)], known):
                tables.append(name)
    candidates = tables or filled
    if wanted or len(candidates) > 1:
        raise InputError(f"needs env.sheet set to one of its sheets: {', '.join(filled)}")
    return candidates[0] if candidates else None


class _Archive(ZipFile):
    def read(self, name: Any, pwd: bytes | None = None) -> bytes:
        """openpyxl parses these parts whole, which takes many times their size."""
        if self.getinfo(name).file_size > MAX_SETTINGS_BYTES:
            raise InputError(
                f"is over the limit of {MAX_SETTINGS_BYTES // 2**20} MB for styles and settings. Save it as CSV."
            )
        return super().read(name, pwd)


class _Workbook:
    def __init__(self, file: IO[bytes], whole: bool = False) -> None:
        self.whole = whole  # whether cells remember what the sheet holds
        self.archive = _Archive(file)
        check_bytes(sum(part.file_size for part in self.archive.infolist() if part.filename.endswith(".xml")))
        reader: Any = ExcelReader(file, read_only=True, keep_links=False)
        reader.archive = self.archive
        reader.read_manifest()
        reader.read_workbook()
        apply_stylesheet(self.archive, reader.wb)
        self.epoch = reader.wb.epoch
        formats = FORMATS | dict(enumerate(reader.wb._number_formats, start=BUILTIN_FORMATS_MAX_SIZE))
        self.formats = [formats.get(style.numFmtId, "General") for style in reader.wb._cell_styles]
        settings = self.archive.read(reader.parser.workbook_part_name)
        self.never_calculated = re.search(rb'fullCalcOnLoad="(1|true)"', settings) is not None

        self.parts: dict[str, str] = {}
        self.visible: list[str] = []
        for sheet, link in reader.parser.find_sheets():
            if link.Type.endswith("/worksheet"):
                self.parts[sheet.name] = link.target
                if sheet.state == "visible":
                    self.visible.append(sheet.name)

        if not self.parts:
            raise InputError('has no sheet that can be read. Save it as "Excel Workbook", not as "Strict Open XML".')

        self.strings: list[str] = []
        self.unread_strings = self._read_strings(reader.package.find(SHARED_STRINGS))

    def open_sheet(self, name: str) -> IO[bytes]:
        return self.archive.open(self.parts[name])

    def lines(self, sheet: str) -> Iterator[Line]:
        line, last_filled = Line(1, {}), 0
        column = -1
        with self.open_sheet(sheet) as source:
            for _, node in iterparse(source):
                if node.tag == CELL:
                    address = node.get("r")
                    column = coordinate_to_tuple(address)[1] - 1 if address else column + 1
                    text = self._text(node)
                    if text is None:
                        line.cells[column] = UNCALCULATED
                    elif text:
                        line.cells[column] = text
                    check_columns(len(line.cells))
                    node.clear()
                elif node.tag == ROW:
                    line.number = int(node.get("r", line.number))
                    check_rows(line.number)
                    node.clear()
                    if line.cells:
                        line.empty_above, last_filled = line.number - last_filled - 1, line.number
                    yield line
                    line = Line(line.number + 1, {})
                    column = -1

    def _text(self, cell: Element) -> str | None:
        """None for a formula with no stored value. An error such as #N/A is no value either, and is empty."""
        kind = cell.get("t", "n")
        stored = cell.findtext(VALUE)
        if kind == "inlineStr":
            inline = cell.find(INLINE_TEXT)
            return "" if inline is None else self._plain(_joined_runs(inline))
        if cell.find(FORMULA) is not None:
            is_empty_text = kind == "str" and stored is not None
            is_placeholder = self.never_calculated and stored == "0"  # XlsxWriter's result for every formula
            if is_placeholder or not (stored or is_empty_text):
                return None
        if not stored or kind == "e":
            return ""
        if kind == "s":
            return self._shared_string(int(stored))
        if kind == "b":
            is_true = stored in ("1", "true")
            return self._remembering(str(is_true).upper(), is_true)
        if kind == "d":
            return stored.removesuffix("Z").replace("T", " ").removesuffix(" 00:00:00")
        if kind == "n":
            style = int(cell.get("s") or 0)
            number_format = self.formats[style] if style < len(self.formats) else "General"
            text = as_shown(stored, number_format, self.epoch)
            if self.epoch != WINDOWS_EPOCH and is_date_format(number_format):
                return text  # its number means another day in most workbooks
            return self._remembering(text, float(stored), number_format)
        return self._plain(stored)

    def _plain(self, escaped: str) -> str:
        written = unescape(escaped)
        return self._remembering(written.replace("\r\n", "\n").strip(), written)

    def _remembering(self, text: str, written: str | float, number_format: str = "General") -> str:
        return Cell(text, written, number_format) if self.whole and written != text else text

    def _shared_string(self, index: int) -> str:
        """Excel keeps all text in one table, which is parsed only as far as this cell needs."""
        while index >= len(self.strings):
            text = next(self.unread_strings, None)
            if text is None:
                raise ValueError("a cell's text is missing")
            self.strings.append(text)
        return self.strings[index]

    def _read_strings(self, part: Any) -> Iterator[str]:
        if part is None:
            return
        with self.archive.open(part.PartName[1:]) as source:
            for _, node in iterparse(source):
                if node.tag == SHARED_TEXT:
                    yield self._plain(_joined_runs(node))
                    node.clear()


def _joined_runs(node: Element) -> str:
    """Plain text, or runs of styled text. A phonetic guide is no part of the cell."""
    return "".join(run.findtext(TEXT) or "" for run in (node, *node.findall(RUN)))
