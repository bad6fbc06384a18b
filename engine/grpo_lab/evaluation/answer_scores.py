"""Precision and recall by label or by JSON field. Names here are cells of the person's data, except in `summary`."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from pydantic import BaseModel

NO_LABEL = ""  # in a confusion matrix, a reply that is none of the labels
NO_LABEL_TITLE = "(no label)"


class Counts(BaseModel):
    """How often the answers have something, the replies have it, and both do."""

    name: str
    wanted: int
    given: int
    agreed: int
    precision: float | None  # None if it was never given
    recall: float | None
    f1: float

    @classmethod
    def of(cls, name: str, wanted: int, given: int, agreed: int) -> "Counts":
        return cls(
            name=name,
            wanted=wanted,
            given=given,
            agreed=agreed,
            precision=agreed / given if given else None,
            recall=agreed / wanted if wanted else None,
            f1=2 * agreed / (wanted + given) if agreed else 0.0,
        )


class Counting:
    def __init__(self) -> None:
        self.wanted, self.given, self.agreed = Counter[str](), Counter[str](), Counter[str]()

    def add(self, wanted: Iterable[str], given: Iterable[str], agreed: Iterable[str]) -> None:
        self.wanted.update(wanted)
        self.given.update(given)
        self.agreed.update(agreed)

    def by_name(self) -> list[Counts]:
        names = sorted(self.wanted | self.given, key=_in_natural_order)
        return [Counts.of(name, self.wanted[name], self.given[name], self.agreed[name]) for name in names]

    def in_all(self) -> Counts:
        return Counts.of("all", self.wanted.total(), self.given.total(), self.agreed.total())


class LabelScores(BaseModel):
    classes: list[Counts]  # those in the held-out answers or in the replies
    macro_f1: float
    confusion: dict[str, dict[str, int]]  # by the right label, then the given one. Empty for sets of labels.
    ignored: list[str]  # rare classes that it all but never gives

    def summary(self) -> str:
        precision = fmean(each.precision or 0 for each in self.classes)
        recall = fmean(each.recall or 0 for each in self.classes)
        lowest = min(each.f1 for each in self.classes)
        return (
            f"Over {len(self.classes):,} labels, macro precision is {precision:.3f}, recall {recall:.3f} and F1 "
            f"{self.macro_f1:.3f}. The weakest label's F1 is {lowest:.3f}."
        )

    def warning(self) -> str:
        if not self.ignored:
            return ""
        return (
            f"It ignores rare classes: it never or hardly ever gives {len(self.ignored):,} of the "
            f"{len(self.classes):,} labels, and its macro-F1 is {self.macro_f1:.3f}."
        )

    def table(self) -> list[list[str]]:
        """The weakest first."""
        return _table("Label", sorted(self.classes, key=lambda each: (each.f1, -each.wanted)))

    def columns(self) -> list[str]:
        """Of the confusion matrix. Its rows are the keys of `confusion`."""
        names = [each.name for each in self.classes]
        return [*names, NO_LABEL] if any(NO_LABEL in row for row in self.confusion.values()) else names

    def matrix(self) -> list[list[str]]:
        columns = self.columns()
        table = [["Right \\ given", *(name or NO_LABEL_TITLE for name in columns)]]
        for name, row in self.confusion.items():
            table.append([name, *(str(row.get(given, "·")) for given in columns)])
        return table

    def mistakes(self, most: int) -> list[list[str]]:
        """The commonest, under a header. Empty if there are none."""
        counts: Counter[tuple[str, str]] = Counter()
        for name, row in self.confusion.items():
            for given, count in row.items():
                if given != name:
                    counts[name, given or NO_LABEL_TITLE] = count
        rows = [[name, given, f"{count:,}"] for (name, given), count in counts.most_common(most)]
        return [["Right label", "Taken for", "Times"], *rows] if rows else []


class FieldScores(BaseModel):
    fields: list[Counts]  # the commonest first
    slots: Counts  # over all pairs of a field and a value

    def summary(self) -> str:
        slots = self.slots
        return (
            f"Over {slots.wanted:,} pairs of a field and a value, precision is {slots.precision or 0:.3f}, recall "
            f"{slots.recall or 0:.3f} and slot F1 {slots.f1:.3f}."
        )

    def table(self) -> list[list[str]]:
        return _table("Field", self.fields)


def _table(title: str, parts: list[Counts]) -> list[list[str]]:
    table = [[title, "Precision", "Recall", "F1", "In answers", "In replies"]]
    for part in parts:
        shares = ["–" if share is None else f"{share:.3f}" for share in (part.precision, part.recall, part.f1)]
        table.append([part.name, *shares, f"{part.wanted:,}", f"{part.given:,}"])
    return table


def _in_natural_order(name: str) -> tuple[int, str]:
    """Numbers by their size, and then words."""
    return (len(name), name) if name.isdecimal() else (2**31, name.casefold())
