"""The built-in systems as the first page offers them: the preset that suits this machine, and how long it takes."""

from typing import NamedTuple

from grpo_lab.config.loading import load_config, settings_of
from grpo_lab.core.hardware import count_cores, find_gpu, has_fast_bf16
from grpo_lab.runs.status import duration
from grpo_lab.runs.store import RunStore

FP32_SLOWDOWN = 3.0  # the quickstart's check on a Zen 3 core, against its time on Zen 5
CORE_SCALING = 0.8  # twice the cores are taken to give 2 ** 0.8 times the speed
MOST_USEFUL_CORES = 8
SPREAD = 1.4  # each way: one class of CPU differs by about this much
RUNS_SEARCHED = 10
# What a run writes into its own config, or what does not change its time.
IGNORED = ("model_revision", "seed", "device", "precision", "quantization", "gradient_checkpointing")


class Demo(NamedTuple):
    title: str
    cpu_preset: str
    minutes: float  # measured on Zen 5 in bf16; the system's page in docs/ has the figure
    cores: int  # that it had then
    gpu_preset: str
    gpu_gigabytes: float  # that the GPU preset needs, a little under a card's nominal size


DEMOS = {
    "rhythm": Demo("Rhythm", "quickstart", 12, 1, "rhythm", 14),
    "cern": Demo("CERN", "cern-cpu", 22, 1, "cern", 14),
    "lifestack": Demo("LifeStack", "lifestack-cpu", 15, 1, "lifestack", 11),
    "rookworld": Demo("RookWorld", "rookworld-cpu", 19, 2, "rookworld", 7.5),
    "fs-grpo": Demo("FS-GRPO", "fs-grpo-cpu", 12, 1, "fs-grpo", 78),
}


def preset_for(demo: Demo) -> str:
    gpu = find_gpu()
    if gpu and gpu.memory_bytes >= demo.gpu_gigabytes * 2**30:
        return demo.gpu_preset
    return demo.cpu_preset


def time_of(preset: str, store: RunStore) -> str | None:
    """What its last run here took, or else an estimate. None where there is no measurement to start from."""
    seconds = _last_run_seconds(preset, store)
    if seconds:
        return f"Took {duration(seconds)}"
    demo = next((each for each in DEMOS.values() if each.cpu_preset == preset), None)
    if demo is None or find_gpu():
        return None
    minutes = demo.minutes * (demo.cores / min(count_cores(), MOST_USEFUL_CORES)) ** CORE_SCALING
    if not has_fast_bf16():
        minutes *= FP32_SLOWDOWN
    return f"About {_rounded(minutes / SPREAD)}–{_rounded(minutes * SPREAD)} min"


def _rounded(minutes: float) -> int:
    return round(minutes) if minutes < 15 else 5 * round(minutes / 5)


def _last_run_seconds(preset: str, store: RunStore) -> float | None:
    config = load_config(preset)
    wanted = {key: value for key, value in settings_of(config).items() if key not in IGNORED}
    of_this_task = [run for run in store.runs() if f"-{config.env.name}-" in run.id]
    for run in of_this_task[:RUNS_SEARCHED]:
        status = run.status()
        if status.state == "finished" and not run.damage and wanted.items() <= settings_of(run.config).items():
            return status.seconds_spent
    return None
