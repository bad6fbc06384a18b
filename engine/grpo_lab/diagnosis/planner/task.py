"""The part of a plan that needs no model: the columns, the layers, an instruction, the split and the model's name."""

from grpo_lab.core.errors import ConfigError
from grpo_lab.core.hardware import GPU_PRESET_BYTES, find_gpu
from grpo_lab.diagnosis.planner.draft import THE_PERSONS, Draft, PlanLine
from grpo_lab.diagnosis.planner.rows import Kind, RowFacts, columns_by_content, study_rows
from grpo_lab.envs.dataset.options import DatasetOptions
from grpo_lab.rewards.registry import BUILT_IN, split_key
from grpo_lab.runs.store import RunStore

SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MULTILINGUAL_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
GPU_MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
SMALL_VISION_MODEL, GPU_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct", "Qwen/Qwen3-VL-2B-Instruct"

LAYERS: dict[Kind, tuple[str, str]] = {
    "labels": ("exact_match", "The answers are {labels} labels."),
    "label_sets": ("set_match", "Each answer is a set of labels, of {labels} in all. A reply earns its F1."),
    "numbers": ("math_answer", "The answers are numbers, which may be written in several ways."),
    "worked_numbers": ("math_answer", "The answers are worked solutions, so only their final values are compared."),
    "options": ("multiple_choice", "Each question has options, of which one is right."),
    "json": ("json_match", "The answers are JSON. A reply earns the share of fields that it gets right."),
    "tool_calls": ("json_match", "The answers are tool calls. A reply needs the right tool, and earns by argument."),
    "text": ("token_f1", "The answers are free text. A reply earns for the words that it shares with one."),
}
# They name no label or field, as an export shows the instruction and must hold no cell of the data.
INSTRUCTIONS: dict[Kind, str] = {
    "labels": "Classify the text. Reply with its label alone.",
    "label_sets": "Reply with all the labels that fit the text, with commas between.",
    "numbers": "Solve the problem, and end with the answer.",
    "worked_numbers": "Solve the problem step by step, and end with the answer.",
    "options": "Reply with the letter of the right option.",
    "json": "Extract the fields from the text. Reply with JSON alone.",
}


def plan_task(draft: Draft, store: RunStore) -> RowFacts | None:
    """Returns what the rows say, if the task has rows."""
    is_code = str(draft.given.get("env.path")).lower().endswith(".py")
    draft.choose({"model": SMALLEST_MODEL, "env.name": "python" if is_code else "dataset"})
    options, facts = draft.config().env, None
    if isinstance(options, DatasetOptions):
        facts = _plan_rows(draft, options)
    _plan_model(draft, facts, store)
    return facts


def _plan_rows(draft: Draft, options: DatasetOptions) -> RowFacts:
    own_layers = [key for key in draft.given if key.startswith("rewards.") and draft.given[key] is not None]
    names = [key.removeprefix("rewards.") for key in own_layers]
    needs_answer = not names or any(name in BUILT_IN and BUILT_IN[name].needs_answer for name in names)
    inferred = columns_by_content(options, needs_answer)
    draft.choose(inferred)
    facts = study_rows(options.model_copy(update={key.removeprefix("env."): name for key, name in inferred.items()}))
    options = facts.options

    question = options.prompt_column or "your template"
    choice = f"from {question} to {options.answer_column}" if options.answer_column else f"prompts from {question}"
    reason = "Chosen by what the columns hold." if inferred else "Chosen by the columns’ names."
    draft.explain("Task", choice, reason, "env.prompt_column", "env.answer_column")

    if own_layers:
        shown = ", ".join(split_key(name)[1] for name in names)
        draft.lines.append(PlanLine("Reward", shown, THE_PERSONS, own_layers))
    elif facts.kind:
        layer, reason = LAYERS[facts.kind]
        draft.choose({f"rewards.{layer}": 1.0})
        draft.explain("Reward", layer, reason.format(labels=facts.labels), f"rewards.{layer}")
    else:
        problem = "no column holds answers, and no reward layer was chosen. Choose an answer column, or a layer."
        raise ConfigError({"env.answer_column": problem})

    # With a person's own layers the wanted form is unknown, and an instruction could ask for another.
    kind = facts.kind
    if kind in INSTRUCTIONS and not facts.has_instruction and set(names) <= {LAYERS[kind][0]}:
        draft.choose({"env.system_prompt": INSTRUCTIONS[kind]})
    instruction = (draft.chosen | draft.given).get("env.system_prompt")
    if instruction:
        draft.explain("Instruction", f"“{instruction}”", "The rows give none.", "env.system_prompt")

    if facts.kind == "labels" and not options.group_column:
        draft.choose({"env.stratify": True})
    return facts


def _plan_model(draft: Draft, facts: RowFacts | None, store: RunStore) -> None:
    gpu = None if draft.given.get("device") == "cpu" else find_gpu()
    is_large = bool(gpu and gpu.memory_bytes >= GPU_PRESET_BYTES)
    parent = store.find(str(draft.given.get("adapter") or "").partition(":")[0])
    if parent:
        model, reason = parent.config.model, "The adapter was trained on it."
    elif facts and facts.has_images:
        model, reason = GPU_VISION_MODEL if is_large else SMALL_VISION_MODEL, "The rows have images."
    elif gpu:
        model, reason = GPU_MODEL if is_large else MULTILINGUAL_MODEL, f"It trains quickly on this {gpu.name}."
    elif facts and not facts.is_latin:
        model, reason = MULTILINGUAL_MODEL, "The text is not in Latin letters, which the smallest models barely read."
    else:
        model, reason = SMALLEST_MODEL, "There is no GPU, and on a CPU a small model gets the most training."
    draft.choose({"model": model})
    draft.explain("Model", draft.config().model, reason, "model")
