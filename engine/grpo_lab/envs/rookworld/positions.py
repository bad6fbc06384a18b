"""Positions, from seeded play or the person's file. A position's split follows from the position itself."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

import chess
import chess.pgn

from grpo_lab.core.errors import InputError
from grpo_lab.envs.contract import Split
from grpo_lab.envs.rookworld.records import HISTORY

VALUES = {chess.PAWN: 1, chess.KNIGHT: 3, chess.BISHOP: 3, chess.ROOK: 5, chess.QUEEN: 9, chess.KING: 0}
FEWEST_PLIES = 4  # earlier positions are too few to hold some out
MAX_POSITIONS = 500_000
CAPTURE_WEIGHT = 4


class Position(NamedTuple):
    fen: str
    earlier: tuple[str, ...] = ()  # the last moves before it


def split_of(board: chess.Board) -> Split:
    """The same for its mirror image, and wherever it is met."""
    tenth = zlib.crc32((board if board.turn else board.mirror()).board_fen().encode()) % 10
    if tenth == 0:
        return "test"
    return "validation" if tenth == 1 else "train"


def played(rng: Random, split: Split, most_plies: int) -> Position:
    """From a game of random moves. Only the last is drawn again to reach the split, so all splits are equally deep."""
    while True:
        board, plies = chess.Board(), rng.randint(FEWEST_PLIES, most_plies)
        while board.ply() < plies - 1 and any(board.legal_moves):
            board.push(_random_move(rng, board))
        for _ in range(board.legal_moves.count()):
            board.push(_random_move(rng, board))
            if split_of(board) == split and any(board.legal_moves):
                return _position(board)
            board.pop()


def _random_move(rng: Random, board: chess.Board) -> chess.Move:
    moves = list(board.legal_moves)
    return rng.choices(moves, [CAPTURE_WEIGHT if board.is_capture(move) else 1 for move in moves])[0]


def read_positions(path: Path) -> dict[Split, list[Position]]:
    found: dict[Split, dict[str, Position]] = {"train": {}, "validation": {}, "test": {}}
    try:
        for count, board in enumerate(_games(path) if path.suffix.lower() == ".pgn" else _fens(path)):
            if count == MAX_POSITIONS:
                raise InputError(f"{path.name} has over {MAX_POSITIONS:,} positions. Give a part of it.")
            if any(board.legal_moves):
                found[split_of(board)].setdefault(board.epd(), _position(board))
    except OSError as error:
        raise InputError(f"{path.name} cannot be read: {error.strerror}") from None
    if not found["train"]:
        raise InputError(f"{path.name} has no position to train on.")
    return {split: Random(0).sample(list(each.values()), len(each)) for split, each in found.items()}


def legal_board(fen: str) -> chess.Board:
    """Stockfish can crash on any other."""
    try:
        board = chess.Board(fen)
    except ValueError as error:
        raise InputError(f"not a FEN: {str(error)[:200]}") from None
    if not board.is_valid():
        raise InputError(f"not a position that a game can reach: {fen}")
    return board


def _position(board: chess.Board) -> Position:
    return Position(board.fen(), tuple(move.uci() for move in board.move_stack[-HISTORY:]))


def _fens(path: Path) -> Iterator[chess.Board]:
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, start=1):
            fields = line.removeprefix("P: ").split()
            if fields and not fields[0].startswith("#") and line.strip().casefold() != "fen":
                counters = fields[4:6] if all(map(str.isdecimal, fields[4:6])) else []  # EPD has operations there
                try:
                    yield legal_board(" ".join(fields[:4] + counters))
                except InputError as error:
                    raise InputError(f"{path.name}, line {number}: {error}") from None


def _games(path: Path) -> Iterator[chess.Board]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, game in enumerate(iter(lambda: chess.pgn.read_game(file), None), start=1):
            if game.errors or type(board := game.board()) is not chess.Board or board.chess960 or not board.is_valid():
                raise InputError(f"{path.name}, game {number}: {next(iter(game.errors), 'not standard chess')}")
            for move in game.mainline_moves():
                board.push(move)
                yield board
