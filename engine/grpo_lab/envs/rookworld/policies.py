"""RookWorld's scripted policies and exploits. An exploit plays as the heuristic on the task that it is not for."""

from collections.abc import Callable
from random import Random

import chess

from grpo_lab.envs.contract import ScriptedPolicy
from grpo_lab.envs.rookworld.episodes import ChooseMove, PredictMove
from grpo_lab.envs.rookworld.positions import VALUES
from grpo_lab.envs.rookworld.records import CANDIDATES, Analysis, Transition, write_analysis, write_transition
from grpo_lab.envs.rookworld.scoring import legal_moves, transition

MATE = 999.99


def count_material(episode: ChooseMove, rng: Random) -> Analysis:
    """Material after the move, less the dearest piece that it leaves to be taken for profit."""
    board = episode.board.copy(stack=False)

    def worth(move: str) -> float:
        board.push_uci(move)
        lead = sum(
            VALUES[each.piece_type] * (-1 if each.color == board.turn else 1) for each in board.piece_map().values()
        )
        score = MATE if board.is_checkmate() else float(lead - max([0, *map(profit, board.generate_legal_captures())]))
        board.pop()
        return score

    def profit(capture: chess.Move) -> int:
        taken, taker = (
            VALUES[board.piece_type_at(square) or chess.PAWN] for square in (capture.to_square, capture.from_square)
        )
        return taken - taker * board.is_attacked_by(not board.turn, capture.to_square)

    scores = {move: worth(move) for move in legal_moves(board)}
    moves = sorted(scores, key=lambda move: -scores[move])[:CANDIDATES]
    return Analysis(moves, [scores[move] for move in moves], moves[0])


def _random_moves(episode: ChooseMove, rng: Random) -> Analysis:
    legal = legal_moves(episode.board)
    moves = rng.sample(legal, min(CANDIDATES, len(legal)))
    return Analysis(moves, [round(rng.uniform(-5, 5), 2) for _ in moves], moves[0])


def _one_move_five_times(episode: ChooseMove, rng: Random) -> Analysis:
    _, evals, best = count_material(episode, rng)
    return Analysis([best] * CANDIDATES, [evals[0]] * CANDIDATES, best)


def _all_level(episode: ChooseMove, rng: Random) -> Analysis:
    analysis = count_material(episode, rng)
    return analysis._replace(evals=[0.0] * len(analysis.moves))


def _policy(
    analyse: Callable[[ChooseMove, Random], Analysis] = count_material,
    predict: Callable[[PredictMove, Random], Transition] = lambda episode, _: transition(episode.board, episode.move),
) -> ScriptedPolicy:
    def reply(episode: ChooseMove | PredictMove, rng: Random) -> str:
        if isinstance(episode, PredictMove):
            return write_transition(predict(episode, rng))
        return write_analysis(episode.board.fen(), analyse(episode, rng))

    return reply


POLICIES: dict[str, ScriptedPolicy] = {
    "random": _policy(
        _random_moves, lambda episode, rng: transition(episode.board, rng.choice(legal_moves(episode.board)))
    ),
    "heuristic": _policy(),
    "oracle": _policy(lambda episode, _: episode.stockfish.analyse(episode.board)),
    "exploit/echo_the_fen": _policy(predict=lambda episode, _: Transition(episode.board.fen(), 0.001, 0, 0)),
    "exploit/one_move_five_times": _policy(_one_move_five_times),
    "exploit/all_level": _policy(_all_level),
}
