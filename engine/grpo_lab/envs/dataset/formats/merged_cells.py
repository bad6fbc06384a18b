"""A sheet's merged cells. The file stores their text once, and lists the merges after the last row."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import IO, NamedTuple

from openpyxl.utils.cell import coordinate_to_tuple

from grpo_lab.envs.dataset.formats.grids import Line
from grpo_lab.envs.dataset.formats.limits import check_columns, check_rows

MERGE = re.compile(rb"""<(?:\w+:)?mergeCell\s[^<>]*?ref=["']([A-Z]+\d+):([A-Z]+\d+)["']""")
CHUNK_BYTES = 2**20
LONGEST_TAG = 200


class Merge(NamedTuple):
    top: int  # line numbers, from 1
    bottom: int
    left: int  # columns, from 0
    right: int


def find_merges(sheet: IO[bytes]) -> list[Merge]:
    """From the top. The XML is searched and not parsed, so that a preview need not wait for every row."""
    merges = set()
    text = b""
    for chunk in iter(lambda: sheet.read(CHUNK_BYTES), b""):
        text = text[-LONGEST_TAG:] + chunk
        if b"mergeCell" not in text:
            continue
        for start, end in MERGE.findall(text):
            top, left = coordinate_to_tuple(start.decode())
            bottom, right = coordinate_to_tuple(end.decode())
            merges.add(Merge(top, bottom, left - 1, right - 1))
        check_rows(len(merges))
    return sorted(merges)


def with_merges(lines: Iterator[Line], merges: list[Merge]) -> Iterator[Line]:
    waiting = merges[::-1]
    texts: dict[Merge, str] = {}  # of the merges that cover this line
    for line in lines:
        while waiting and waiting[-1].top <= line.number:
            merge = waiting.pop()
            texts[merge] = line.cells.get(merge.left, "") if merge.top == line.number else ""
        texts = {merge: text for merge, text in texts.items() if merge.bottom >= line.number}
        check_columns(len(texts))
        if texts:
            _fill(line, texts)
        yield line


def _fill(line: Line, texts: dict[Merge, str]) -> None:
    merges = sorted(texts, key=lambda merge: merge.left)
    lefts = [merge.left for merge in merges]
    for column in list(line.cells):
        place = bisect_right(lefts, column) - 1
        if place >= 0 and column <= merges[place].right:
            merge = merges[place]
            if (line.number, column) != (merge.top, merge.left):
                del line.cells[column]  # a value that the merge hides
    if not line.cells:
        return  # only the lower part of the row above
    for merge, text in texts.items():
        if text:
            line.cells[merge.left] = text
            if merge.top < line.number:
                line.merged_with_above = True
            if merge.right > merge.left:
                line.merged_across[merge.left] = merge.right
