"""RookWorld's wire format, which its published model depends on column for column."""

import re
from collections.abc import Sequence
from typing import NamedTuple

MOVES_COLUMN, EVALS_COLUMN, BEST_COLUMN = 92, 125, 168
CANDIDATES = 5
HISTORY = 10
_UCI = re.compile(r"[a-h][1-8][a-h][1-8][qrbn]?")
_NUMBER = re.compile(r"-?[0-9]{1,6}(\.[0-9]{1,20})?")
_FEN = re.compile(r"([1-8a-zA-Z]{1,8}/){7}[1-8a-zA-Z]{1,8} [wb] (-|[KQkq]{1,4}) (-|[a-h][36]) [0-9]{1,4} [0-9]{1,4}")


class Analysis(NamedTuple):
    moves: Sequence[str]
    evals: Sequence[float]  # pawns, from the mover's side
    best: str


class Transition(NamedTuple):
    fen: str
    reward: float
    terminated: int
    truncated: int


def policy_prompt(fen: str) -> str:
    return f"P: {fen}"


def simulator_prompt(fen: str, move: str, earlier: Sequence[str]) -> str:
    return f"A: {fen}+{move}+{' '.join([*earlier, move][-HISTORY:])}+"


def write_analysis(fen: str, analysis: Analysis) -> str:
    """What follows the prompt, so it begins with spaces."""
    record = policy_prompt(fen)
    fields = (f"M: {' '.join(analysis.moves)}", f"E: {' '.join(map(str, analysis.evals))}", f"B: {analysis.best}")
    for column, field in zip((MOVES_COLUMN, EVALS_COLUMN, BEST_COLUMN), fields, strict=True):
        record = f"{record} ".ljust(column) + field
    return record.removeprefix(policy_prompt(fen))


def write_transition(transition: Transition) -> str:
    return "+".join(map(str, transition))


def read_analysis(text: str) -> Analysis | None:
    """Whatever its padding."""
    parts = re.split(r"([MEB]):", text)
    if parts[0].strip() or parts[1::2] != ["M", "E", "B"]:
        return None
    moves, evals, best = (part.split() for part in parts[2::2])
    is_whole = 0 < len(moves) == len(evals) <= CANDIDATES and len(best) == 1
    if not (is_whole and all(map(_UCI.fullmatch, moves + best)) and all(map(_NUMBER.fullmatch, evals))):
        return None
    return Analysis(moves, [float(each) for each in evals], best[0])


def read_transition(text: str) -> Transition | None:
    fen, *numbers = (part.strip() for part in text.split("+"))
    if not (
        _FEN.fullmatch(fen) and len(numbers) == 3 and _NUMBER.fullmatch(numbers[0]) and {*numbers[1:]} <= {"0", "1"}
    ):
        return None
    return Transition(fen, float(numbers[0]), int(numbers[1]), int(numbers[2]))


def is_move(text: str) -> bool:
    return bool(_UCI.fullmatch(text))
