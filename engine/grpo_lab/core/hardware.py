"""What this machine has, found without importing torch."""

import os
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

GPU_PRESET_BYTES = 14 * 2**30  # a T4 has a little under 15


class Gpu(NamedTuple):
    name: str
    memory_bytes: int


@cache
def _visible_gpus() -> list[Gpu]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen in ("", "-1"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        rows = [line.rpartition(",") for line in subprocess.check_output(query, text=True, timeout=10).splitlines()]
        gpus = [Gpu(name.strip(), int(mebibytes) * 2**20) for name, _, mebibytes in rows]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []
    return gpus[: len(chosen.split(",")) if chosen else None]  # a machine's cards are taken to be alike


def find_gpu() -> Gpu | None:
    return next(iter(_visible_gpus()), None)


def count_gpus() -> int:
    return len(_visible_gpus())


def count_cores() -> int:
    """Those that this process may use. A container, as on a Space, shows all of its host's."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # "max" is no limit
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text(encoding="utf-8").split())
        cores = min(cores, max(1, quota // period))
    return cores


@cache
def has_fast_bf16() -> bool:
    """Of the CPU. Only Linux says, and elsewhere the answer is no."""
    try:
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text(encoding="utf-8")
    except OSError:
        return False


def describe_hardware() -> str:
    if gpu := find_gpu():
        return f"{gpu.name}, {gpu.memory_bytes / 2**30:.0f} GB"
    cores = count_cores()
    return f"{cores} CPU core{'s' * (cores > 1)}, {psutil.virtual_memory().total / 2**30:.0f} GB, no NVIDIA GPU"


def suggested_preset() -> str:
    gpu = find_gpu()
    return "rhythm" if gpu and gpu.memory_bytes >= GPU_PRESET_BYTES else "quickstart"
