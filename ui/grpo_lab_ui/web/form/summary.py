"""What will run, in a few plain lines. They are made from the very settings that Start uses."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from grpo_lab.diagnosis.planner.plan import Plan
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.rewards.registry import split_key
from grpo_lab.runs.curves import layer_colours
from grpo_lab_ui.web.form.catalog import hints_of, specs_for
from grpo_lab_ui.web.form.draft import SWEEP_FIELDS
from grpo_lab_ui.web.form.names import short_source, task_title

Settings = Mapping[str, Any]  # by dotted key. While a field is wrong, its value is the text that was typed.
RUNS_NAMED = 6
NOTHING = "Nothing"


class Line(NamedTuple):
    topic: str
    choice: str
    reason: str
    keys: Sequence[str]  # of the fields that change it
    layers: Sequence[tuple[str, str, str]] = ()  # each one's name, weight and colour


def summary_lines(settings: Settings, plan: Plan | None, is_planned: bool) -> list[Line]:
    if not is_planned:
        return [*_task(settings), *_source(settings), _held_out(settings), _layers(settings), *_training(settings)]
    if plan is None:
        return _source(settings)
    lines = {line.topic: line for line in _source(settings)}
    layers, held_out = _layers(settings), _held_out(settings)
    if all(planned.topic != layers.topic for planned in plan.lines):  # an environment brings its own
        lines[layers.topic] = layers
    for planned in plan.lines:
        choice = planned.choice if "model" in planned.keys else planned.choice[:1].upper() + planned.choice[1:]
        lines[planned.topic] = Line(planned.topic, choice, planned.reason, planned.keys)
    # The planner gives its reasons for these two, but leaves out the weights and where the held-out rows come from.
    lines[layers.topic] = layers._replace(reason=lines[layers.topic].reason)
    counts = lines.get(held_out.topic)
    if counts and counts.choice[0].isdigit() and held_out.choice != NOTHING:
        held_out = held_out._replace(reason=f"{counts.choice}. {counts.reason}")
    lines[held_out.topic] = held_out
    return list(lines.values())


def runs_line(sweep_lists: Sequence[str], variants: Sequence[str]) -> Line:
    """There are no variants while there is no config to vary."""
    keys = SWEEP_FIELDS
    if not sweep_lists:
        return Line("Runs", "One run", "", keys)
    if not variants:
        return Line("Runs", "Several runs", "; ".join(sweep_lists), keys)
    more = f"; and {len(variants) - RUNS_NAMED} more" if len(variants) > RUNS_NAMED else ""
    return Line("Runs", _counted(len(variants), "run"), "; ".join(variants[:RUNS_NAMED]) + more, keys)


def layer_weights(settings: Settings) -> dict[str, Any]:
    """By key of `[rewards]`."""
    weights = {}
    for key, weight in settings.items():
        if key.startswith("rewards.") and weight is not None:
            weights[key.removeprefix("rewards.")] = weight
    return weights


def _task(settings: Settings) -> list[Line]:
    name = settings["env.name"]
    if name in ("dataset", "python", "openenv"):  # the next line says it all
        return []
    keys = [key for key, spec in specs_for(name).items() if key.startswith("env.") and not hints_of(spec)["advanced"]]
    return [Line("Task", task_title(settings), ENVIRONMENTS[name].description, keys)]


def _source(settings: Settings) -> list[Line]:
    name = settings["env.name"]
    source = settings.get("env.path") or settings.get("env.url")
    if name == "python":
        return [Line("Environment", short_source(source or "None yet"), "", ("env.path", "env.options"))]
    if name == "openenv":
        keys = ("env.url", "env.path", "env.instructions", "env.max_turns")
        return [Line("Environment", short_source(source or "None yet"), "OpenEnv", keys)]
    if not source and name != "dataset":
        return []
    facts = []
    for word, key in (("Sheet", "sheet"), ("Prompts from", "prompt_column"), ("Answers from", "answer_column")):
        if settings.get(f"env.{key}"):
            facts.append(f"{word} “{settings[f'env.{key}']}”.")
    if settings.get("env.prompt_template"):
        facts.append(f"Prompt template “{settings['env.prompt_template']}”.")
    data_keys = ("env.path", "env.prompt_column", "env.answer_column", "env.context_columns", "env.sheet")
    return [Line("Data", short_source(source or "None yet"), " ".join(facts), data_keys)]


def _held_out(settings: Settings) -> Line:
    keys = ("env.test_path", "env.test_split", "env.test_fraction", "env.hold_out", "eval.episodes")
    episodes = settings["eval.episodes"]
    if episodes == 0 or settings.get("env.hold_out") is False:
        return Line("Held out", NOTHING, "The run will not be evaluated.", keys)
    share = settings.get("env.test_fraction")
    if settings.get("env.test_path"):
        choice = short_source(settings["env.test_path"])
    elif settings.get("env.test_split"):
        choice = f"The split “{settings['env.test_split']}”"
    elif isinstance(share, float):
        choice = f"{share:.0%} of the rows"
    else:
        choice = "Problems that training never sees"
    return Line("Held out", choice, f"The verdict is on up to {_number(episodes)} of them.", keys)


def _layers(settings: Settings) -> Line:
    weights = {split_key(key)[1]: weight for key, weight in layer_weights(settings).items()}
    layers = [(name, _number(weights[name]), colour) for name, colour in layer_colours(list(weights)).items()]
    unknown = "The environment’s own layers" if settings["env.name"] == "python" else "No layer yet"
    return Line("Reward", "" if layers else unknown, "", ("rewards",), layers)


def _training(settings: Settings) -> list[Line]:
    trained = "All weights are trained." if settings["lora.all_weights"] else f"LoRA of rank {settings['lora.rank']}."
    if settings.get("adapter"):
        trained = f"From the adapter {settings['adapter']}."
    model = Line("Model", short_source(settings.get("model") or "None yet"), trained, ("model", "adapter", "lora.rank"))

    parts = [_counted(settings["warm_start.steps"], "supervised step")] if settings["warm_start.steps"] else []
    if settings.get("train.max_steps"):
        parts.append(_counted(settings["train.max_steps"], "GRPO step"))
    elif settings.get("train.epochs"):
        parts.append(f"GRPO for {_counted(settings['train.epochs'], 'epoch')}")
    elif settings.get("train.max_steps") is None:
        parts.append("GRPO")
    length = ", then ".join(parts) or "No training"
    if settings.get("train.max_minutes"):
        length += f", within {_number(settings['train.max_minutes'])} min"
    keys = ("warm_start.steps", "train.max_steps", "train.learning_rate", "sampling.max_completion_length")
    return [model, Line("Length", length, _grpo_steps(settings), keys)]


def _grpo_steps(settings: Settings) -> str:
    if settings.get("train.max_steps") == 0:
        return ""
    prompts = _counted(settings["train.prompts_per_step"], "prompt")
    replies = (
        f"{settings['sampling.num_generations']} replies of up to {settings['sampling.max_completion_length']} tokens"
    )
    rate = settings["train.learning_rate"]
    if not settings.get("stages"):
        return f"A step samples {replies} for each of {prompts}. The learning rate is {_number(rate)}."
    stages = []
    for number, stage in enumerate(settings["stages"], start=1):
        if not isinstance(settings["curriculum.start_stage"], int) or number >= settings["curriculum.start_stage"]:
            stages.append(f"{stage.get('name') or number} (rate {_number(stage.get('learning_rate') or rate)})")
    return f"A step samples {replies} for each of {prompts}. Stages: {', '.join(stages)}."


def _number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _counted(number: Any, noun: str) -> str:
    return f"{_number(number)} {noun}{'' if number == 1 else 's'}"
