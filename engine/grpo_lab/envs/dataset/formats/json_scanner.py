"""Stepping through JSON text a value at a time, so that a long list or object need not be read to its end."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from grpo_lab.core.errors import InputError
from grpo_lab.envs.dataset.formats.limits import too_deep
from grpo_lab.envs.dataset.formats.values import WrittenFloat

CHUNK = 2**16
CUT_WITHIN = 32  # this near the end of what has been read, a number or a word such as null may be incomplete
SPACE = re.compile(r"[ \t\r\n\ufeff]*")  # files that were joined keep their byte-order marks


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] != value:
                raise ValueError(f"an object has two values for the key {key[:80]!r}")
    return found


def _constant(name: str) -> float | None:
    return None if name == "NaN" else WrittenFloat(name)  # NaN is how pandas writes an empty cell


DECODER = json.JSONDecoder(parse_float=WrittenFloat, parse_constant=_constant, object_pairs_hook=_object)


class JsonScanner:
    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.position = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = SPACE.match(self.text, self.position)
            assert space is not None
            self._move_to(space.end())
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                if (self._is_near_end(error.pos) or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                raise self._invalid(error.msg.removesuffix(" at"), error.pos) from None
            except ValueError as error:
                raise InputError(f"line {self.line}: {error}") from None
            except RecursionError:
                raise too_deep(f"line {self.line}") from None
            if not (self._is_near_end(end) and self._read_more()):
                self._move_to(end)
                return value

    def items(self) -> Iterator[Any]:
        """Of the list that comes next."""
        for _ in self._entries("[", "]"):
            yield self.value()

    def keys(self) -> Iterator[str]:
        """Of the object that comes next. The caller reads each one's value."""
        seen = set()
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._invalid("Expecting a key in double quotes", self.position)
            key = self.value()
            if key in seen:
                raise InputError(f"line {self.line}: an object has two values for the key {key[:80]!r}")
            seen.add(key)
            self._take(":")
            yield key

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._take(",")
                yield
        self._take(closing)

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            wanted = f"',' or {mark!r}" if mark in "]}" else repr(mark)
            raise self._invalid(f"Expecting {wanted}", self.position)
        self.position += 1

    def _invalid(self, problem: str, position: int) -> InputError:
        """Names the line where the value began too, as a row that was cut short fails on the next."""
        found = self.text[position : position + 20].partition("\n")[0]
        where = f"at {found!r}" if found else "at the end"
        line = self.line + self.text.count("\n", self.position, position)
        if line > self.line:
            where += f" on line {line}"
        return InputError(f"line {self.line}: not valid JSON ({problem} {where})")

    def _is_near_end(self, position: int) -> bool:
        return position > len(self.text) - CUT_WITHIN

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        # A long value is parsed again after each read, so reads grow with it.
        more = self.file.read(max(CHUNK, 3 * (len(self.text) - self.position)))
        if more:
            self.text = self.text[self.position :] + more
            self.position = 0
        return bool(more)
