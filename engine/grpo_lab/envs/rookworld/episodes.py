"""The two tasks, each of one step, and a whole game for Play."""

from collections.abc import Sequence

import chess
import chess.svg

from grpo_lab.core.messages import Reply, Scores
from grpo_lab.core.seeds import seeded
from grpo_lab.envs.contract import Episode, Outcome
from grpo_lab.envs.play import MOVE_WAS_REPLACED, Move
from grpo_lab.envs.rookworld import records
from grpo_lab.envs.rookworld.scoring import legal_moves, score_analysis, score_transition, transition
from grpo_lab.envs.rookworld.stockfish import Stockfish

NOT_APPLICABLE: Scores = dict.fromkeys(("best_move", "candidates", "evals", "next_state", "outcome"))
LONGEST_GAME = 200  # plies


class ChooseMove(Episode):
    task, done = "policy", False

    def __init__(self, board: chess.Board, stockfish: Stockfish) -> None:
        self.board, self.stockfish = board, stockfish
        self.columns = {"colour": chess.COLOR_NAMES[board.turn]}

    def observe(self) -> str:
        self.stockfish.begin(self.board)  # it thinks while the model does
        return records.policy_prompt(self.board.fen())

    def step(self, reply: Reply) -> Outcome:
        self.done = True
        given = records.read_analysis(reply.text) if reply.finished else None
        layers = score_analysis(self.board, given, self.stockfish.analyse(self.board))
        score = layers["best_move"] or 0.0
        facts = {"colour": chess.COLOR_NAMES[self.board.turn], "legal": score > 0, "best": score == 1}
        return Outcome(NOT_APPLICABLE | layers, given and given.best, facts)

    def picture(self, reveal: bool) -> str:
        best = self.stockfish.analyse(self.board).best if reveal and any(self.board.legal_moves) else None
        return _drawn(self.board, best)

    def moves(self) -> list[Move]:
        named = sorted((self.board.san(move), move.uci()) for move in self.board.legal_moves)
        return [Move(san, f"M: {uci} E: 0.0 B: {uci}", other_names=(uci, san.rstrip("+#"))) for san, uci in named]


class Game(ChooseMove):
    """Each turn is the policy task. A reply with no legal move gets a random one, so that the game goes on."""

    def step(self, reply: Reply) -> Outcome:
        outcome = super().step(reply)
        move = outcome.action if outcome.facts["legal"] else seeded(self.board.fen()).choice(legal_moves(self.board))
        played = self.board.san_and_push(chess.Move.from_uci(str(move)))
        self.done = self.board.is_game_over() or self.board.ply() >= LONGEST_GAME
        result = f", {self.board.result()}" if self.board.is_game_over() else ""
        is_random = not outcome.facts["legal"]
        action = f"{played}{' (at random)' if is_random else ''}{result}"
        return Outcome(outcome.layers, action, {**outcome.facts, MOVE_WAS_REPLACED: is_random})


class PredictMove(Episode):
    task, done = "simulator", False

    def __init__(self, board: chess.Board, move: str, earlier: Sequence[str]) -> None:
        self.board, self.move, self.earlier = board, move, earlier
        self.columns = {"colour": chess.COLOR_NAMES[board.turn]}

    def observe(self) -> str:
        return records.simulator_prompt(self.board.fen(), self.move, self.earlier)

    def step(self, reply: Reply) -> Outcome:
        self.done = True
        given = records.read_transition(reply.text) if reply.finished else None
        layers = score_transition(given, transition(self.board, self.move))
        return Outcome(NOT_APPLICABLE | layers, given and given.fen, {"next_state": layers["next_state"]})

    def picture(self, reveal: bool) -> str:
        return _drawn(chess.Board(transition(self.board, self.move).fen) if reveal else self.board, self.move)


def _drawn(board: chess.Board, arrow: str | None) -> str:
    arrows = [(chess.parse_square(arrow[:2]), chess.parse_square(arrow[2:4]))] if arrow else []
    return str(chess.svg.board(board, arrows=arrows, lastmove=board.peek() if board.move_stack else None))
