"""A pool of Stockfish processes, which analyse in the background while the model samples."""

import os
import shutil
import threading
from collections import OrderedDict
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from queue import SimpleQueue

import chess
from chess.engine import EngineError, Limit, SimpleEngine

from grpo_lab.core.errors import InputError, WorkError
from grpo_lab.envs.rookworld.records import CANDIDATES, Analysis

MATE = 100_000  # centipawns, less the moves to it
POSITIONS_KEPT = 50_000
ATTEMPTS = 3
MOST_SECONDS = 30  # for a search, where depth 10 takes a tenth of one
MOST_ENGINES = 8


def find_stockfish() -> str:
    given = os.environ.get("STOCKFISH_PATH")
    path = shutil.which(given) if given else shutil.which("stockfish") or shutil.which("/usr/games/stockfish")
    if path:
        return path
    raise InputError(
        (f"STOCKFISH_PATH is {given}, where there is no program. " if given else "RookWorld needs Stockfish. ")
        + "Install it with `apt install stockfish` or `brew install stockfish`, or set STOCKFISH_PATH to its program."
    )


class Stockfish:
    def __init__(self, depth: int) -> None:
        self.limit = Limit(depth=depth, time=MOST_SECONDS)  # only with a time does python-chess ever give up waiting
        self._analyses: OrderedDict[str, Future[Analysis]] = OrderedDict()
        self._jobs: SimpleQueue[tuple[str, Future[Analysis]] | None] = SimpleQueue()
        self._workers: list[threading.Thread] = []
        self._lock = threading.Lock()

    def begin(self, board: chess.Board) -> Future[Analysis]:
        """Always as White, so that a position and its mirror image get the very same analysis."""
        white = board if board.turn else board.mirror()
        key = f"{white.epd()} {white.halfmove_clock} 1"
        with self._lock:
            if not self._workers:
                path, count = find_stockfish(), min(MOST_ENGINES, max(1, (os.cpu_count() or 2) // 2))
                self._workers = [threading.Thread(target=self._work, args=[path], daemon=True) for _ in range(count)]
                for worker in self._workers:
                    worker.start()
            if key not in self._analyses:
                self._analyses[key] = Future()
                self._jobs.put((key, self._analyses[key]))
            self._analyses.move_to_end(key)
            if len(self._analyses) > POSITIONS_KEPT:
                self._analyses.popitem(last=False)
            return self._analyses[key]

    def analyse(self, board: chess.Board) -> Analysis:
        """The best moves first."""
        moves, evals, _ = self.begin(board).result()
        moves = moves if board.turn else [mirrored(move) for move in moves]
        return Analysis(moves, evals, moves[0])

    def close(self) -> None:
        with self._lock:
            workers, self._workers = self._workers, []
            for analysis in self._analyses.values():
                analysis.cancel()
            self._analyses.clear()
            for _ in workers:
                self._jobs.put(None)
        for worker in workers:
            worker.join()

    def _work(self, path: str) -> None:
        engine = None
        while job := self._jobs.get():
            fen, future = job
            for attempt in range(ATTEMPTS if future.set_running_or_notify_cancel() else 0):
                try:
                    engine = engine or SimpleEngine.popen_uci(path)
                    future.set_result(self._search(engine, fen))
                    break
                except Exception as error:  # a killed Stockfish shows as one of several, by the moment that it died
                    if engine:
                        engine.close()
                    engine = None
                    if attempt == ATTEMPTS - 1:
                        future.set_exception(WorkError(f"Stockfish failed {ATTEMPTS} times on {fen}: {error}"))
        if engine:
            with suppress(EngineError, OSError, CancelledError), engine:
                engine.quit()

    def _search(self, engine: SimpleEngine, fen: str) -> Analysis:
        # As a new game each time, or what it searched before would change the answer.
        lines = engine.analyse(chess.Board(fen), self.limit, multipv=CANDIDATES, game=object())
        scored = [(line["score"].relative.score(mate_score=MATE) / 100, line["pv"][0].uci()) for line in lines]
        scored.sort(key=lambda pair: -pair[0])
        return Analysis([move for _, move in scored], [score for score, _ in scored], scored[0][1])


def mirrored(move: str) -> str:
    return move.translate(str.maketrans("12345678", "87654321"))
