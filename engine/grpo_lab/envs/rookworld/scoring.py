"""What a move leads to, and how a reply to each task is scored. A malformed one gets each layer's worst."""

import chess

from grpo_lab.core.messages import Scores
from grpo_lab.envs.rookworld.records import Analysis, Transition

BY_RANK = (1.0, 0.8, 0.6, 0.4, 0.2)
OTHER_LEGAL, ILLEGAL = 0.1, -1.0
DECIDED = 10.0  # pawns, beyond which one evaluation is as good as another
TOLERANCE = 3.0  # pawns of error that earn nothing
LEVEL = 0.3  # within this of 0 there is no wrong sign
WRONG_SIGN = -0.5


def transition(board: chess.Board, move: str) -> Transition:
    if move not in legal_moves(board):
        return Transition(board.fen(), -1.0, 0, 1)
    after = board.copy(stack=False)
    after.push_uci(move)
    if after.is_game_over():
        return Transition(after.fen(), 1.0 if after.is_checkmate() else 0.5, 1, 0)
    return Transition(after.fen(), 0.001, 0, 0)


def legal_moves(board: chess.Board) -> list[str]:
    return sorted(move.uci() for move in board.legal_moves)


def score_analysis(board: chess.Board, given: Analysis | None, truth: Analysis) -> Scores:
    if given is None:
        return {"format_valid": 0.0, "best_move": ILLEGAL, "candidates": -1.0, "evals": WRONG_SIGN}
    legal, true_evals = legal_moves(board), dict(zip(truth.moves, truth.evals, strict=True))
    stated = dict(zip(given.moves, given.evals, strict=True))  # so a move that is listed again counts once
    best = OTHER_LEGAL if given.best in legal else ILLEGAL
    if given.best in true_evals:  # moves that tie share the higher rank
        best = BY_RANK[truth.evals.index(true_evals[given.best])]
    found = [move for move in stated if move in true_evals]
    return {
        "format_valid": 1.0,
        "best_move": best,
        # A share, not a count: a model that cannot find legal moves would gain by naming only one.
        "candidates": len(found) / len(true_evals) - sum(move not in legal for move in stated) / len(stated),
        "evals": sum(_closeness(stated[move], true_evals[move]) for move in found) / len(true_evals),
    }


def score_transition(given: Transition | None, truth: Transition) -> Scores:
    right = [bool(given) and stated == true for stated, true in zip(given or truth, truth, strict=True)]
    return {"format_valid": float(given is not None), "next_state": float(right[0]), "outcome": sum(right[1:]) / 3}


def _closeness(stated: float, true: float) -> float:
    if stated * true < 0 and min(abs(stated), abs(true)) > LEVEL:
        return WRONG_SIGN
    stated, true = (max(-DECIDED, min(DECIDED, value)) for value in (stated, true))
    return max(0.0, 1 - abs(stated - true) / TOLERANCE)
