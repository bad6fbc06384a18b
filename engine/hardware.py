"""What this machine has, found without importing torch."""

import os
import subprocess
from functools import cache
from typing import NamedTuple

import psutil

GPU_PRESET_BYTES = 14 * 2**30  # a T4 has a little under 15


class Gpu(NamedTuple):
    name: str
    memory_bytes: int


@cache
def find_gpu() -> Gpu | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits", "--id=0"]
    try:
        name, _, mebibytes = subprocess.check_output(query, text=True, timeout=10).rpartition(",")
        return Gpu(name.strip(), int(mebibytes) * 2**20)
    except (OSError, subprocess.SubprocessError, ValueError):
        return None


def describe_hardware() -> str:
    if gpu := find_gpu():
        return f"{gpu.name}, {gpu.memory_bytes / 2**30:.0f} GB"
    return f"{os.cpu_count()} CPU cores, {psutil.virtual_memory().total / 2**30:.0f} GB, no NVIDIA GPU"


def suggested_preset() -> str:
    gpu = find_gpu()
    return "rhythm" if gpu and gpu.memory_bytes >= GPU_PRESET_BYTES else "quickstart"
