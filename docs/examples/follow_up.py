"""A reward that needs no answers: ask the customer one short question about what they wrote."""

import re

MOST_WORDS = 15
QUESTION_WORDS = {"what", "when", "where", "which", "who", "why", "how"}


def words(text: str) -> list[str]:
    return re.findall(r"[a-z']+", text.lower())


def follow_up(completions: list[str], text: list[str], **_: object) -> list[float]:
    """`text` is the table's column of that name."""
    scores = []
    for reply, message in zip(completions, text, strict=True):
        said, heard = words(reply), words(message)
        is_one_question = re.fullmatch(r"[^.!?\n]+\?", reply.strip()) is not None
        is_short_and_open = 4 <= len(said) <= MOST_WORDS and said[0] in QUESTION_WORDS
        addresses_them = bool({"you", "your"} & set(said))
        is_on_topic = any(len(word) >= 4 and word not in QUESTION_WORDS for word in set(said) & set(heard))
        scores.append(float(is_one_question and is_short_and_open and addresses_them and is_on_topic))
    return scores
