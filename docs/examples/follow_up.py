"""Rewards that need no answers: ask the customer one short, open question about what they wrote."""

import re

MOST_WORDS = 15
QUESTION_WORDS = {"what", "when", "where", "which", "who", "why", "how"}


def rules_kept(reply: str, message: str) -> list[bool]:
    said, heard = (re.findall(r"[a-z']+", text.lower()) for text in (reply, message))
    shared = set(said) & set(heard) - QUESTION_WORDS - {"your"}
    return [
        re.fullmatch(r"[^.!?\n]+\?", reply.strip()) is not None,
        4 <= len(said) <= MOST_WORDS,
        bool(said) and said[0] in QUESTION_WORDS,
        bool({"you", "your"} & set(said)),
        any(len(word) >= 4 for word in shared),
    ]


def some_rules(completions: list[str], text: list[str], **_: object) -> list[float]:
    """`text` is the table's column of that name."""
    kept = [rules_kept(reply, message) for reply, message in zip(completions, text, strict=True)]
    return [sum(rules) / len(rules) for rules in kept]


def all_rules(completions: list[str], text: list[str], **_: object) -> list[float]:
    return [float(share == 1) for share in some_rules(completions, text)]
