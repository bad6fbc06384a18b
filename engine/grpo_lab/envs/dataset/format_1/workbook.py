"""Format 1's opening of a workbook."""

from collections.abc import Iterator
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

ITEM, RUN, TEXT = (f"{{{SHEET_MAIN_NS}}}{name}" for name in ("si", "r", "t"))


def open_sheets(file: IO[bytes]) -> list[Any]:
    reader: Any = _Reader(file, read_only=True, data_only=True)
    reader.read()
    for sheet in reader.wb.worksheets:
        sheet.reset_dimensions()  # some programs write a wrong size, which would cut rows off
    return reader.wb.worksheets


class _Reader(ExcelReader):
    """Excel keeps all text in one table, which openpyxl would parse whole before giving the first row."""

    shared_strings: Any

    def read_strings(self) -> None:
        if part := self.package.find(SHARED_STRINGS):
            self.shared_strings = _LazyStrings(self.archive.open(part.PartName[1:]))


class _LazyStrings:
    def __init__(self, source: IO[bytes]) -> None:
        self.nodes: Iterator[Any] = (node for _, node in iterparse(source) if node.tag == ITEM)
        self.strings: list[str] = []

    def __getitem__(self, index: int) -> str:
        while index >= len(self.strings) and (node := next(self.nodes, None)) is not None:
            # Plain text, or runs of styled text; a phonetic guide is no part of the cell.
            self.strings.append("".join(run.findtext(TEXT) or "" for run in (node, *node.findall(RUN))))
            node.clear()
        return unescape(self.strings[index]).replace("\r\n", "\n")
