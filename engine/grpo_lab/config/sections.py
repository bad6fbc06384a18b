"""The tables of a run's settings, each with its own limits and help."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ValidationError, ValidationInfo, field_validator, model_validator

from grpo_lab.core.settings import URL_PATTERN, Json, Names, Settings, setting, suggest

DEFAULT_STEPS = 100
MAX_STEPS = 10**7
BEST_SAMPLE_EPOCHS = 3  # the most that a warm start goes over them
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 16, 100
CISPO_CAP = 5.0  # what TRL advises, after the ScaleRL paper
LENGTHS = ("max_steps", "epochs", "max_minutes")
TRACKERS = ("tensorboard", "wandb", "trackio")
Mode = Literal["auto", "decisions", "episodes"]
Optimiser = Literal["adamw_torch_fused", "adamw_torch", "adamw_8bit", "adafactor", "sgd", "muon"]
SCHEDULE = re.compile(r"constant|(linear|cosine)( to -?\d{1,6}(\.\d+)?)?")


class Sampling(Settings):
    num_generations: int = setting(
        8, "Samples a prompt", "The group: completions of one prompt that are compared.", ge=2, le=1024
    )
    max_completion_length: int = setting(
        32, "Completion tokens", "A longer reply is cut off and counts as truncated.", ge=1, le=32_768
    )
    temperature: float = setting(1.0, "Temperature", "Higher explores more.", ge=0.01, le=10)
    top_p: float = setting(1.0, "Top-p", "Sample from this much of the probability; 1 is all.", gt=0, le=1)
    top_k: int = setting(0, "Top-k", "Sample from this many tokens; 0 is all.", ge=0)
    min_p: float = setting(0.0, "Min-p", "Leave out tokens under this share of the likeliest’s; 0 is off.", ge=0, le=1)
    repetition_penalty: float = setting(
        1.0, "Repetition penalty", "Above 1, tokens of the prompt and the reply so far are less likely.", ge=0.1, le=10
    )
    stop_strings: Json[list[str]] | None = setting(
        None, "Stop strings", 'A reply ends once it has written one, and keeps it. Like ["</answer>"].'
    )
    by_task: Json[dict[str, dict[str, float]]] | None = setting(
        None, "By task", 'In a mix of tasks, like {"policy": {"temperature": 0.5, "top_p": 0.9}}.', widget="long"
    )

    @field_validator("stop_strings")
    @classmethod
    def _few_and_short(cls, strings: list[str] | None) -> list[str] | None:
        if len(strings or []) > MAX_STOP_STRINGS:
            raise ValueError(f"give at most {MAX_STOP_STRINGS}")
        if any(not 1 <= len(text) <= MAX_STOP_LENGTH for text in strings or []):
            raise ValueError(f"each must have 1 to {MAX_STOP_LENGTH} characters")
        return strings

    @field_validator("by_task")
    @classmethod
    def _task_settings_are_valid(cls, by_task: Any) -> Any:
        allowed = [name for name in cls.model_fields if name not in ("num_generations", "stop_strings", "by_task")]
        for task, own in (by_task or {}).items():
            for key, value in own.items():
                if key not in allowed:
                    raise ValueError(f"{task} cannot set {key}. {suggest(key, allowed)}")
                try:
                    cls.model_validate({key: value})
                except ValidationError as error:
                    raise ValueError(f"{task}’s {key} {error.errors()[0]['msg'].removeprefix('Input ')}") from None
        return by_task

    def for_task(self, name: str) -> "Sampling":
        return Sampling.model_validate(
            self.model_dump(exclude={"by_task"}, exclude_none=True) | (self.by_task or {})[name]
        )


def _needing_checks(patience: int, info: ValidationInfo) -> int:
    if patience and info.data.get("eval_steps") == 0:
        raise ValueError("counts checks on validation, and there are none while eval_steps is 0")
    return patience


class WarmStart(Settings):
    steps: int = setting(
        0, "Warm-start steps", "Supervised steps on demonstrations before GRPO; 0 skips them.", ge=0, le=MAX_STEPS
    )
    batch_size: int = setting(8, "Demonstrations a step", "Examples in each supervised step.", ge=1, le=4096)
    learning_rate: float = setting(1e-3, "Warm-start rate", "The peak rate, which falls to 0.", gt=0, le=1)
    optim: Optimiser = setting("adamw_torch_fused", "Warm-start optimiser", "Muon often needs fewer steps than AdamW.")
    eval_steps: int = setting(
        0, "Validate the warm start every", "Steps between checks of its loss on validation problems; 0 is off.", ge=0
    )
    patience: int = setting(
        0, "Warm-start patience", "It winds down after this many checks without a new best; 0 is off.", ge=0
    )
    time_share: float = setting(0.4, "Warm-start time share", "The most that it takes of a time budget.", gt=0, le=1)
    source: Literal["demonstrations", "best_samples"] = setting(
        "demonstrations", "Warm-start source", "The task’s demonstrations or answers, or the model’s own best samples."
    )
    tries: int = setting(256, "Problems to sample", "For best_samples: each gets a group of samples.", ge=1, le=10**6)

    @field_validator("patience")
    @classmethod
    def _has_checks(cls, patience: int, info: ValidationInfo) -> int:
        return _needing_checks(patience, info)


class Train(Settings):
    max_steps: int | None = setting(
        None, "GRPO steps", "Give this or epochs. At 0 the run is its warm start alone.", ge=0, le=MAX_STEPS
    )
    epochs: float | None = setting(None, "Epochs", "Passes over the training problems.", gt=0, le=10**4)
    max_minutes: float | None = setting(
        None, "Time budget (minutes)", "The run, with its evaluation, is shortened to fit. Optional.", gt=0, le=10**6
    )
    prompts_per_step: int = setting(2, "Prompts a step", "Groups that a step samples.", ge=1, le=4096)
    prompts_per_update: int | None = setting(
        None, "Prompts an update", "Splits a step’s groups into several updates. Empty makes one.", ge=1
    )
    num_iterations: int = setting(1, "Passes a step", "How many times a step trains on its samples.", ge=1, le=100)
    mode: Mode = setting(
        "auto", "Train on", "Single decisions from replayed states, or episodes. Auto is the task’s own way."
    )
    horizon: int | None = setting(None, "Horizon", "An episode’s most turns. Empty plays it from start to end.", ge=1)
    discount: float = setting(1.0, "Discount", "Each later turn’s reward counts this much less.", gt=0, le=1)
    max_resamples: int = setting(
        0, "Replacement prompts", "Fresh prompts that a step may try in place of groups with no signal.", ge=0, le=4096
    )
    prompt_selection: Literal["uniform", "learnable"] = setting(
        "uniform", "Prompt choice", "learnable asks again what gave signal, and seldom what did not."
    )
    learning_rate: float = setting(5e-5, "Learning rate", "The optimiser's peak rate.", gt=0, le=1)
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = setting(
        "linear", "Rate schedule", "How the rate falls after warm-up. Plain constant has no warm-up."
    )
    warmup_ratio: float = setting(0.0, "Warm-up share", "The share of steps over which the rate rises.", ge=0, lt=1)
    optim: Optimiser = setting("adamw_torch_fused", "Optimiser", "Fused AdamW is the fastest; 8-bit saves memory.")
    adam_beta1: float = setting(0.9, "Adam’s β1", "How slowly AdamW’s mean of the gradient moves.", ge=0, lt=1)
    adam_beta2: float = setting(0.999, "Adam’s β2", "How slowly AdamW’s mean of its square moves.", ge=0, lt=1)
    adam_epsilon: float = setting(1e-8, "Adam’s ε", "Added to AdamW’s divisor, to keep it above 0.", ge=1e-30, le=1)
    weight_decay: float = setting(0.0, "Weight decay", "Pulls the adapter's weights towards zero.", ge=0, le=1)
    max_grad_norm: float = setting(1.0, "Gradient clip", "A larger gradient is scaled down; 0 is off.", ge=0)
    beta: float = setting(0.04, "KL weight (β)", "Holds the model near its start; 0 is off, and faster.", ge=0)
    use_bias_correction_kl: bool = setting(
        True, "Bias-corrected KL", "TRL's unbiased KL gradient. Off gives the plain k3 estimator."
    )
    entropy_coef: float = setting(0.0, "Entropy bonus", "Keeps samples varied, so that groups have signal.", ge=0)
    epsilon: float = setting(
        0.2, "Clip range", "How far a step’s later updates may move a token’s probability.", gt=0, lt=1
    )
    epsilon_high: float | None = setting(
        None, "Upper clip range", "Empty is the same as the lower. For cispo it is the ratio’s cap: empty is 5.", gt=0
    )
    reward_schedules: Json[dict[str, str]] | None = setting(
        None, "Weight schedules", 'By layer, like {"diversity": "cosine"} to fall to 0, or "linear to 0.2".'
    )
    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo"] = setting(
        "dapo", "Loss variant", "As in TRL. dapo weighs tokens equally, grpo completions."
    )
    importance_sampling_level: Literal["token", "sequence"] = setting(
        "token", "Ratio level", "sequence is GSPO: one probability ratio for a whole completion."
    )
    scale_rewards: Literal["group", "batch", "none"] = setting(
        "group", "Advantage scaling", "Whose deviation of rewards the advantages are divided by."
    )
    top_entropy_quantile: float = setting(
        1.0, "Share of tokens trained", "The loss and entropy bonus reach only the most uncertain tokens.", gt=0, le=1
    )
    mask_truncated_completions: bool = setting(
        False, "Ignore truncated replies", "Leave replies that were cut off out of the loss."
    )
    save_steps: int = setting(20, "Checkpoint every", "Steps between checkpoints. Stop saves one too.", ge=1)
    save_total_limit: int = setting(10, "Checkpoints kept", "The newest ones, and the best too. 0 keeps all.", ge=0)
    eval_steps: int = setting(
        50, "Validate every", "Steps between held-out checks, which find the best; 0 is off.", ge=0
    )
    patience: int = setting(0, "Patience", "GRPO ends after this many checks without a new best; 0 is off.", ge=0)
    max_idle_steps: int = setting(
        40, "Steps without a gradient", "GRPO ends after this many in a row with no signal; 0 is off.", ge=0
    )
    report_to: Names = setting([], "Also report to", f"Any of {', '.join(TRACKERS)}, with commas between.")

    @field_validator("prompts_per_update")
    @classmethod
    def _divides_the_step(cls, prompts: int | None, info: ValidationInfo) -> int | None:
        if prompts and info.data.get("prompts_per_step", prompts) % prompts:
            raise ValueError(f"must divide prompts_per_step, which is {info.data['prompts_per_step']}")
        return prompts

    @field_validator("patience")
    @classmethod
    def _has_checks(cls, patience: int, info: ValidationInfo) -> int:
        return _needing_checks(patience, info)

    @field_validator("reward_schedules")
    @classmethod
    def _known_shapes(cls, schedules: dict[str, str] | None) -> dict[str, str] | None:
        for name, text in (schedules or {}).items():
            if not SCHEDULE.fullmatch(text):
                raise ValueError(f"{name}: write constant, linear or cosine, and any end weight like: linear to 0.2")
        return schedules

    @field_validator("report_to")
    @classmethod
    def _known_trackers(cls, names: list[str]) -> list[str]:
        names = [name for name in dict.fromkeys(map(str.lower, names)) if name != "none"]
        for name in names:
            if name not in TRACKERS:
                raise ValueError(f"no tracker is called {name!r}. {suggest(name, TRACKERS)}")
        return names

    @model_validator(mode="before")
    @classmethod
    def _default_length(cls, table: Any) -> Any:
        if isinstance(table, dict) and all(table.get(key) is None for key in LENGTHS):
            return {**table, "max_steps": DEFAULT_STEPS}
        return table

    @field_validator("epochs")
    @classmethod
    def _one_length(cls, epochs: float | None, info: ValidationInfo) -> float | None:
        if epochs is not None and info.data.get("max_steps") is not None:
            raise ValueError("give either epochs or max_steps, not both")
        return epochs

    @property
    def upper_clip(self) -> float:
        """`epsilon_high`, or its default. Most losses clip the ratio at 1 plus this, and cispo at this itself."""
        if self.epsilon_high is not None:
            return self.epsilon_high
        return CISPO_CAP if self.loss_type == "cispo" else self.epsilon

    def why_clip_is_wrong(self) -> str | None:
        """Not a validator, as a stored run with such a value must still open and resume."""
        if self.loss_type != "cispo" or self.upper_clip >= 1:
            return None
        return (
            f"cispo caps the ratio at {self.upper_clip:g} itself, not at 1 plus that, so even a fresh sample's ratio "
            f"of 1 is cut down. Give 1 or more, or leave it empty for {CISPO_CAP:g}."
        )

    def scheduled(self, weights: Mapping[str, float], progress: float) -> dict[str, float]:
        """The weights once this share of the run is done."""
        shares_left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        scheduled = dict(weights)
        for name, text in (self.reward_schedules or {}).items():
            shape, _, end = text.partition(" to ")
            scheduled[name] = float(end or 0) + (weights[name] - float(end or 0)) * shares_left[shape]
        return scheduled

    def steps(self, train_size: int) -> int:
        """At most: a time budget may end the run sooner."""
        if self.max_steps is not None:
            return self.max_steps
        return math.ceil((self.epochs or 0) * train_size / self.prompts_per_step) or MAX_STEPS


class Lora(Settings):
    all_weights: bool = setting(
        False, "Train all weights instead", "Needs about 22 bytes a weight, and a rate near 1e-6."
    )
    rank: int = setting(8, "LoRA rank", "The adapter's size. A starting adapter keeps its own.", ge=1, le=1024)
    alpha: float = setting(16.0, "LoRA alpha", "The adapter's effect is scaled by alpha / rank.", gt=0)
    target_modules: Names = setting([], "LoRA targets", "Like q_proj, v_proj. Empty is all the linear layers.")


class Backend(Settings):
    trainer: Literal["auto", "native", "unsloth"] = setting(
        "auto", "Trainer", "Auto is the native, shared-prefix one. Unsloth is an extra, for NVIDIA GPUs."
    )
    sampler: Literal["auto", "native", "vllm"] = setting(
        "auto", "Sampler", "Auto is the native one, unless Unsloth or a vLLM server is given."
    )
    parallel: Literal["auto", "ddp", "fsdp"] = setting(
        "auto", "Several processes", "Auto takes FSDP for all weights and DDP for LoRA, if there are several."
    )
    processes: int | None = setting(
        None, "Processes", "On each machine. Empty is one or, with DDP or FSDP chosen, one a GPU.", ge=1, le=64
    )
    machines: int = setting(1, "Machines", "They share the store’s folder, and join with one command.", ge=1, le=64)
    vllm_url: str | None = setting(
        None, "vLLM server", "The address of trl vllm-serve. Empty runs vLLM on the run’s GPUs.", pattern=URL_PATTERN
    )
    tensor_parallel: int = setting(1, "vLLM tensor parallelism", "Processes that hold one engine.", ge=1, le=64)
    vllm_memory: float = setting(0.4, "vLLM’s memory", "Its share of each of the run’s GPUs.", gt=0, lt=1)
    vllm_context: int = setting(4096, "vLLM’s context", "The most tokens in a prompt with its reply.", ge=16)


class Eval(Settings):
    episodes: int = setting(
        200, "Held-out problems", "How many to evaluate on. At 0 a run evaluates nothing.", ge=0, le=100_000
    )
    mode: Mode = setting(
        "auto", "Evaluate on", "One decision for each held-out seed, or its whole episode. Auto is as in training."
    )
    greedy: bool = setting(False, "Greedy decoding", "Take the likeliest token instead of sampling as in training.")
    split: Literal["test", "validation"] = setting(
        "test", "Held-out split", "Tune settings on validation, and keep test for the final word."
    )
    samples: int = setting(1, "Samples a problem", "More narrow the intervals, and give pass@k.", ge=1, le=256)
    seed: int = setting(0, "Sampling seed", "Every policy that is compared gets the same random numbers from it.", ge=0)
    success_layer: str | None = setting(
        None, "Success layer", "A score of 1 on it is a success. Empty takes the layer that checks answers."
    )
    validation_episodes: int = setting(
        100, "Validation problems", "For the checks during training; never test problems.", ge=2, le=100_000
    )
    greedy_validation: bool = setting(
        False, "Greedy validation", "Choose the best checkpoint by greedy replies. Off samples as in training."
    )

    @field_validator("episodes")
    @classmethod
    def _enough_for_an_interval(cls, episodes: int) -> int:
        if episodes == 1:
            raise ValueError("an interval needs at least 2 problems; 0 turns evaluation off")
        return episodes


class Stage(Settings):
    """What it leaves out is the run's own setting, and for difficulty the one that was reached."""

    name: str = setting("", "Name", "Marks the stage on the charts.", max_length=40)
    steps: int = setting(..., "Steps", "Its length.", ge=1, le=MAX_STEPS)
    learning_rate: float | None = setting(None, "Rate", "Its peak rate.", gt=0, le=1)
    rewards: dict[str, float] = setting({}, "Layer weights", "Like format=1, success=0.")
    difficulty: str | None = setting(None, "Difficulty", "At its beginning.")
    threshold: float | None = setting(None, "Threshold", "The validation reward that raises the difficulty.")
    mode: Mode | None = setting(None, "Mode", "decisions or episodes.")
    horizon: int | None = setting(None, "Horizon", "An episode’s most turns.", ge=1)
    discount: float | None = setting(None, "Discount", "For episodes.", gt=0, le=1)
    temperature: float | None = setting(None, "Temperature", "For sampling.", ge=0.01, le=10)


class Curriculum(Settings):
    start_stage: int = setting(1, "Start at stage", "A later one goes with an earlier run’s adapter.", ge=1)
    threshold: float | None = setting(
        None, "Raise difficulty at", "The validation reward, at the present difficulty, that raises it. Optional."
    )
    difficulty: str | None = setting(
        None, "First difficulty", "Empty is the stage’s or, with a threshold, the easiest."
    )
    levels: Names = setting([], "Difficulty levels", "Easiest first. Empty takes the task’s own.")


@dataclass(frozen=True)
class Decoding:
    """How tokens are chosen. It needs no torch, so the web server can describe a request."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_strings: tuple[str, ...] = ()
    by_task: tuple[tuple[str, "Decoding"], ...] = ()  # for tasks that have their own

    @classmethod
    def of(cls, sampling: Sampling, greedy: bool = False) -> "Decoding":
        by_task = tuple((name, cls.of(sampling.for_task(name), greedy)) for name in sampling.by_task or {})
        return cls(
            max_new_tokens=sampling.max_completion_length,
            temperature=0.0 if greedy else sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            stop_strings=tuple(sampling.stop_strings or ()),
            by_task=by_task,
        )

    def for_task(self, name: str | None) -> "Decoding":
        return dict(self.by_task).get(name or "", self)
