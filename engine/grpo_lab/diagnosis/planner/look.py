"""A short look at the starting model on the task, in a process of its own: how it does, and how fast it goes."""

import tempfile
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from grpo_lab.config.loading import INPUT_KEYS, settings_of
from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import WorkError
from grpo_lab.core.failures import KILLED, explain
from grpo_lab.core.importing import importing
from grpo_lab.process import rpc
from grpo_lab.rewards.registry import split_key
from grpo_lab.runs.status import Progress

LOOKS_KEPT = 32
KEPT_SECONDS = 1800  # a model's folder, or a file that a reward reads, may change unseen
UNSEEN_SETTINGS = ("train.", "eval.", "warm_start.", "default_checkpoint", "seed")


class Look(NamedTuple):
    model_width: int
    train_size: int
    validation_size: int | None  # None if there is no end to them
    test_size: int | None
    demonstration_tokens: int | None  # in the longest of nearly all; None if the task has no demonstrations
    demonstration_reward: float | None
    reward: float  # the starting model's mean
    groups: int
    groups_with_signal: int
    reply_tokens: int  # that most of its better replies stay within
    cut_off_share: float  # of those
    enough_tokens: int | None  # a shorter limit that would cost no reward
    loading_seconds: float
    demonstration_seconds: float  # to train on one
    rollout_seconds: float  # to sample and score one, in a batch


_kept: dict[str, tuple[float, Look]] = {}
_keeping = threading.Lock()


def look_at(config: RunConfig, is_quiet: bool) -> Generator[Progress, None, Look]:
    """A look on a busy machine is not kept, as its times are too long."""
    key = _key(config)
    when, look = _kept.get(key, (0.0, None))
    if look and time.monotonic() - when < KEPT_SECONDS:
        return look
    yield Progress(phase="loading")
    with tempfile.TemporaryFile() as log, closing(rpc.Client(__name__, log)) as client:
        call = client.call(config)
        try:
            yield from call.items()
        except rpc.ProcessEnded:
            raise WorkError(f"The look at the model ended early. {KILLED.cause}") from None
    look = Look(*call.result)
    with _keeping:
        if is_quiet:
            _kept[key] = (time.monotonic(), look)
        if len(_kept) > LOOKS_KEPT:
            del _kept[next(iter(_kept))]
    return look


def _key(config: RunConfig) -> str:
    settings = {key: value for key, value in settings_of(config).items() if not key.startswith(UNSEEN_SETTINGS)}
    named = [settings.get(key) for key in INPUT_KEYS] + [split_key(key)[0] for key in config.rewards]
    files = [Path(name).stat() for name in named if name and Path(name).is_file()]
    mode = (config.train.mode, config.train.horizon)
    return repr([settings, mode, [(file.st_size, file.st_mtime_ns) for file in files]])


def _measure(send: Callable[[Progress], None], config: RunConfig) -> tuple[object, ...]:
    began = time.perf_counter()
    with importing("torch"):
        from grpo_lab.diagnosis.planner.measuring import measure

    return tuple(measure(config, send, time.perf_counter() - began))


if __name__ == "__main__":
    for incoming in rpc.incoming_calls():
        incoming.answer(_measure, lambda error: WorkError(str(explain(error))))
