"""Multiple choice: a row's options, however they are laid out, and which of them its answer means."""

import re
from collections.abc import Callable, Mapping, Sequence
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import as_text
from grpo_lab.core.seeds import seeded
from grpo_lab.envs.dataset.conversations import from_json_text

LIST_NAMES = ("choices", "options", "answerchoices", "answeroptions", "endings", "candidates")
MARKED_NAMES = ("targetscores", "mc1targets")  # these say themselves which option is right
# One column for each option: A, B, C; option1, option2; opa, opb; ending0, ending1.
OPTION_COLUMN = re.compile(r"(option|opt|op|choice|answer|ending|sol|)([a-j]|\d)")
WRONG_OPTION_COLUMN = re.compile(r"(distractor|incorrectanswer|wronganswer)\d")
OWN_LABEL = re.compile(r"\(?([A-Za-z]) ?[).:]\s*")


class Options(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...]  # the data's own. The prompt always letters them from A.
    right: int | None = None  # where the options themselves say so

    def lettered(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def are_listed_in(self, question: str) -> bool:
        squeezed = "".join(question.split())
        return all(
            any(f"{letter}{mark}{''.join(text.split())}" in squeezed for mark in ".):")
            for letter, text in zip(LETTERS, self.texts, strict=False)
        )


def guess_columns(by_plain_name: Mapping[str, str]) -> list[str]:
    """The columns that their names mark as options."""
    for name in (*LIST_NAMES, *MARKED_NAMES):
        if name in by_plain_name:
            return [by_plain_name[name]]
    series: dict[str, dict[str, str]] = {}
    for plain, name in by_plain_name.items():
        found = OPTION_COLUMN.fullmatch(plain)
        if found:
            series.setdefault(found[1], {})[found[2]] = name
    for members in series.values():
        marks = "".join(sorted(members))
        if len(marks) > 1 and any(run.startswith(marks) for run in ("abcdefghij", "0123456789", "123456789")):
            return [members[mark] for mark in marks]
    return [name for plain, name in by_plain_name.items() if WRONG_OPTION_COLUMN.fullmatch(plain)]


def read_options(cells: Sequence[Any]) -> Options | None:
    """From one cell that lists them, or from a cell for each. None if there are not two."""
    listed = from_json_text(cells[0]) if len(cells) == 1 else list(cells)
    if isinstance(listed, str):
        listed = _split_text(listed)
    if isinstance(listed, dict):
        options = _from_object(listed)
    elif isinstance(listed, list) and listed and all(isinstance(each, dict) for each in listed):
        options = _from_object({key: [each.get(key) for each in listed] for key in listed[0]})
    elif isinstance(listed, list):
        options = _from_texts([as_text(each) for each in listed])
    else:
        options = None
    if options is None or len(options.texts) < 2:
        return None
    if len(options.texts) > len(LETTERS):
        raise InputError(
            f"it has {len(options.texts)} options, and letters end at {len(LETTERS)}. Set env.choices_columns to "
            "none, and list the options with env.prompt_template."
        )
    return options if options.right is None else shuffled(options.texts, options.right)


def shuffled(texts: Sequence[str], right: int) -> Options:
    """Data that marks the right option mostly puts it first, which a model would learn."""
    order = seeded("options", *texts).sample(range(len(texts)), len(texts))
    return Options(tuple(texts[place] for place in order), tuple(LETTERS[: len(texts)]), order.index(right))


def _split_text(text: str) -> list[str]:
    """`a ) 38 , b ) 27`, or an option on each line."""
    if "\n" in text:
        return [line for line in text.splitlines() if line.strip()]
    return re.split(r"\s*[,;|]\s*(?=\(?[A-Ja-j] ?[).:])|\s+(?=\(?[B-J]\))", text)


def _from_texts(texts: list[str]) -> Options:
    while texts and not texts[-1]:  # a row with fewer options than the table has columns
        texts.pop()
    labels = tuple(LETTERS[: len(texts)])
    own = [OWN_LABEL.match(text) for text in texts]
    if tuple(found and found[1].upper() for found in own) == labels:
        texts = [OWN_LABEL.sub("", text, count=1) for text in texts]
    return Options(tuple(texts), labels)


def _from_object(fields: dict[str, Any]) -> Options | None:
    """Lists side by side, {label: text}, or {text: 1 if it is right, else 0}."""
    texts = next((fields[key] for key in ("text", "choices", "value") if isinstance(fields.get(key), list)), None)
    if texts is not None:
        keys = ("is_correct", "correct", "label", "labels", "key")
        beside = next((fields[key] for key in keys if isinstance(fields.get(key), list)), None)
    elif any(isinstance(value, dict | list) for value in fields.values()):
        return None
    elif _marks_one(list(fields.values())) and not all(len(key) == 1 and key.isalpha() for key in fields):
        texts, beside = list(fields), list(fields.values())
    else:
        given = {label: text for label, text in fields.items() if text is not None}
        texts, beside = list(given.values()), list(given)
    options = _from_texts([as_text(text) for text in texts])
    if beside is None or len(beside) != len(options.texts):
        return options
    if _marks_one(beside):
        return options._replace(right=beside.index(1))
    if all(isinstance(label, str) for label in beside):
        return options._replace(labels=tuple(label.strip().upper() for label in beside))
    return options if len(set(beside)) == len(beside) else None  # several are marked as right


def _marks_one(marks: list[Any]) -> bool:
    return all(mark in (0, 1) for mark in marks) and marks.count(1) == 1


def _only(matches: Sequence[bool]) -> int | None:
    return matches.index(True) if True in matches else None


def _by_label(answer: Any, options: Options) -> int | None:
    label = as_text(answer).strip("().: ").upper()
    return _only([label == each for each in options.labels])


def _by_text(answer: Any, options: Options) -> int | None:
    text = as_text(answer)
    place = _only([text == each for each in options.texts])
    if place is None:
        place = _only([text.casefold() == each.casefold() for each in options.texts])
    if place is None and OWN_LABEL.match(text):
        place = _only([OWN_LABEL.sub("", text, count=1) == each for each in options.texts])
    return place


def _by_number(number: Any, options: Options, first: int) -> int | None:
    found = re.fullmatch(r"(\d{1,3})(\.0)?", as_text(number))
    return int(found[1]) - first if found and 0 <= int(found[1]) - first < len(options.texts) else None


# The values of env.answer_format, the likeliest first. A class label has both a name and a number.
FORMATS: dict[str, Callable[[Any, Options], int | None]] = {
    "label": _by_label,
    "index_from_0": lambda answer, options: _by_number(getattr(answer, "number", answer), options, 0),
    "index_from_1": lambda answer, options: _by_number(answer, options, 1),
    "text": _by_text,
}


def right_option(answer: Any, options: Options, answer_format: str) -> int | None:
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    return FORMATS[answer_format](answer, options)


def fitting_formats(rows: Sequence[tuple[Any, Options]]) -> list[str]:
    """Those that read the most of these answers, and read them differently. Empty if none reads half of them.

    It is decided for a whole table, as in one row the answer 2 may be the third option, the second, or the option 2.
    """
    readings = {name: [right_option(answer, options, name) for answer, options in rows] for name in FORMATS}
    fewest_missed = min(places.count(None) for places in readings.values())
    if 2 * fewest_missed > len(rows):
        return []
    best: list[str] = []
    for name, places in readings.items():
        if places.count(None) == fewest_missed and all(places != readings[other] for other in best):
            best.append(name)
    if best[0] == "label":  # the data's own labels outrank a count
        return best[:1]
    if best == ["index_from_0", "index_from_1"] and not any(isinstance(answer, str) for answer, _ in rows):
        return best[:1]  # a program wrote them, and programs count from 0
    return best
