"""What a row holds: JSON's kinds of value, bytes, and three kinds that remember how the file had them."""

from typing import Any

Row = dict[str, Any]


class Label(str):
    """A `ClassLabel` value: its name, with the number that the dataset stores."""

    number: int

    def __new__(cls, name: str, number: int) -> "Label":
        label = super().__new__(cls, name)
        label.number = number
        return label

    def __reduce__(self) -> tuple[type["Label"], tuple[str, int]]:
        return Label, (str(self), self.number)


class Cell(str):
    """A cell's text, with what its file holds: the text with its spaces, or a sheet's number with its format."""

    written: str | float
    number_format: str

    def __new__(cls, text: str, written: str | float = "", number_format: str = "General") -> "Cell":
        cell = super().__new__(cls, text)
        cell.written, cell.number_format = written, number_format
        return cell


class WrittenFloat(float):
    """A float that prints as it was written, so that the answer 1.50 does not become 1.5."""

    def __init__(self, text: str | float) -> None:
        self.text = str(text)

    def __str__(self) -> str:
        return self.text
