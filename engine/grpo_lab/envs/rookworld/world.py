"""From a seed or a prompt to a RookWorld episode."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import chess

from grpo_lab.core.errors import InputError
from grpo_lab.core.seeds import seeded
from grpo_lab.envs.contract import FIRST_SEED, Episode
from grpo_lab.envs.rookworld import records
from grpo_lab.envs.rookworld.episodes import ChooseMove, Game, PredictMove
from grpo_lab.envs.rookworld.positions import Position, legal_board, played, read_positions
from grpo_lab.envs.rookworld.scoring import legal_moves, transition
from grpo_lab.envs.rookworld.stockfish import Stockfish

ILLEGAL_SHARE = 0.05  # of the simulator's moves
CONSTANT_MOVES = 5


class World:
    def __init__(self, options: Any) -> None:
        self.options, self.stockfish = options, Stockfish(options.depth)
        self.given = read_positions(Path(options.path)) if options.path else None
        self._problem = lru_cache(maxsize=8192)(self._draw_problem)

    def episode(self, seed: int) -> Episode:
        if self.options.game:
            return Game(chess.Board(), self.stockfish)
        (fen, earlier), move = self._problem(seed)
        return PredictMove(chess.Board(fen), move, earlier) if move else ChooseMove(chess.Board(fen), self.stockfish)

    def episode_for(self, prompt: str) -> Episode:
        fen, *rest = (part.strip() for part in prompt.strip()[2:].split("+"))
        if prompt.lstrip().startswith("P:") and not rest:
            board = legal_board(fen)
            if not any(board.legal_moves):
                raise InputError(f"there is no legal move in {fen}")
            return ChooseMove(board, self.stockfish)
        if prompt.lstrip().startswith("A:") and rest and records.is_move(rest[0]):
            return PredictMove(legal_board(fen), rest[0], "".join(rest[1:]).replace(",", " ").split()[:-1])
        raise InputError('"prompt" must be like P: FEN, or A: FEN+move+history+')

    def constant_replies(self, seeds: Sequence[int]) -> list[str]:
        """The moves that are most often legal, and the usual ending of a simulator's reply."""
        boards = (each.board for each in map(self.episode, seeds) if isinstance(each, ChooseMove))
        counts = Counter(move for board in boards for move in legal_moves(board))
        moves = [f"M: {move} E: 0.0 B: {move}" for move, _ in counts.most_common(CONSTANT_MOVES)]
        return [*moves, records.write_transition(records.Transition(chess.STARTING_FEN, 0.001, 0, 0))]

    def _draw_problem(self, seed: int) -> tuple[Position, str | None]:
        """With the move to predict, if it is for the simulator."""
        rng = seeded("rookworld", seed)
        split = max((name for name, first in FIRST_SEED.items() if first <= max(0, seed)), key=FIRST_SEED.__getitem__)
        given, most_plies = self.given, self.options.most_plies
        position = given[split][seed - FIRST_SEED[split]] if given else played(rng, split, most_plies)
        if rng.random() < self.options.policy_share:
            return position, None
        board = chess.Board(position.fen)
        if rng.random() < ILLEGAL_SHARE:
            return position, "".join(rng.sample(chess.SQUARE_NAMES, 2))
        endings = [move for move in legal_moves(board) if transition(board, move).terminated]  # else too rare to learn
        return position, rng.choice(endings or legal_moves(board))
