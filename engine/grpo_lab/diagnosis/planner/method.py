"""The part of a plan that depends on the model: the reply's length, the method, and how the time is divided."""

import math

from grpo_lab.diagnosis.findings import ALL_WEIGHTS_WARM_RATE
from grpo_lab.diagnosis.planner.draft import Draft
from grpo_lab.diagnosis.planner.look import Look
from grpo_lab.diagnosis.planner.rows import RowFacts

DEFAULT_MINUTES = 30
LENGTH_KEYS = ("train.max_steps", "train.epochs", "stages")
UNBUDGETED_GRPO_STEPS = 500

FREE_REPLY_TOKENS = 96  # for the look, where nothing says how long a reply should be
WORKING_TOKENS = 256
REPLY_MARGIN = 1.25
FEW_CUT_OFF = 0.25

ADAPTER = {"lora.rank": 16, "lora.alpha": 32}
ADAMW_RATE, MUON_RATE, GRPO_RATE = 1e-3, 3e-3, 4e-4
RATES_WIDTH, MUON_STEPS = 576, 100  # the model's width and the length that those suit
ALL_WEIGHTS_GRPO_RATE = 2e-6
BATCH_SIZE = 16
MOST_EPOCHS, USUAL_EPOCHS, FEWEST_STEPS = 10, 4, 60
LITTLE_SIGNAL = 0.25  # of groups
WORKS_IT_OUT = 0.25  # of problems that the model solves by itself
PROMPTS_A_STEP, SAMPLES = 8, 8
UPDATE_COST = 2.5  # a GRPO step's time over its sampling's

EVALUATION_SHARE, CHECKS_SHARE, SPARE_SHARE = 0.15, 0.1, 0.03  # of the time
USUAL_CHECKS = 8
FEWEST_TESTED, MOST_TESTED, MOST_VALIDATED = 100, 2000, 200


def plan_method(draft: Draft, facts: RowFacts | None, look: Look | None) -> float | None:
    """Returns the projected seconds. Without a look, the choices are those for a usual model."""
    draft.choose({"default_checkpoint": "recommended", "eval.greedy": True, "train.beta": 0.0})
    draft.choose({"eval.greedy_validation": draft.config().eval.greedy})
    if not draft.config().lora.all_weights:
        draft.choose(ADAPTER)
    if not draft.is_given(*LENGTH_KEYS, "warm_start.steps"):  # which a budget could cut short
        draft.choose({"train.max_minutes": DEFAULT_MINUTES})

    source, reason = _choose_warm_start(draft, facts, look)
    _plan_reply(draft, facts, look, is_taught=source == "demonstrations")
    evaluation_seconds = _plan_held_out(draft, facts, look)
    warm_seconds = _plan_warm_start(draft, source, facts, look, evaluation_seconds)
    grpo_seconds = _plan_grpo(draft, source, look)
    _explain_method(draft, reason)

    minutes = draft.config().train.max_minutes
    if minutes:
        reason = "It ends sooner if validation stops improving."
        draft.explain("Time", f"at most {minutes:g} minutes", reason, "train.max_minutes")
    if not look:
        return None
    return min(look.loading_seconds + warm_seconds + grpo_seconds + evaluation_seconds, 60 * (minutes or math.inf))


def _choose_warm_start(draft: Draft, facts: RowFacts | None, look: Look | None) -> tuple[str | None, str]:
    """What the warm start imitates, or None for no warm start, and why."""
    if draft.given.get("warm_start.steps") == 0:
        return None, ""
    if draft.is_given("warm_start.source"):
        return draft.given["warm_start.source"], "You chose what it imitates."
    if not look:
        if draft.is_given("warm_start.steps") or (facts and (facts.kind or facts.has_demonstrations)):
            return "demonstrations", "Imitating right replies is the quickest way to learn them."
        return None, "There is only a reward to learn from."

    if look.demonstration_reward is not None:
        scores = f"The model now earns {look.reward:.2f} and the given replies {look.demonstration_reward:.2f}"
        if draft.is_given("warm_start.steps"):
            return "demonstrations", ""
        if look.demonstration_reward <= look.reward:
            return None, f"{scores}, so imitating them would not help."
        if _has_bare_numbers(facts) and look.reward >= WORKS_IT_OUT * look.demonstration_reward:
            return None, f"{scores}. They are bare numbers, and imitating those would teach it to skip its working."
        return "demonstrations", f"{scores}, and imitating is the quickest way to learn."

    signal = f"Rewards differed within {look.groups_with_signal} of {look.groups} groups of the model’s samples"
    if look.groups_with_signal >= LITTLE_SIGNAL * look.groups and not draft.is_given("warm_start.steps"):
        return None, f"{signal}, which is enough for GRPO to learn from."
    if look.groups_with_signal:
        return "best_samples", f"{signal}, too few for GRPO alone, so its rare good ones are found and imitated first."
    return "best_samples", (
        f"{signal}, and it earned {look.reward:.2f}. It will search more widely, and stop if it finds nothing better. "
        "A layer that gives part credit, or some right replies, would help more."
    )


def _has_bare_numbers(facts: RowFacts | None) -> bool:
    return bool(facts and facts.kind == "numbers" and not facts.has_demonstrations)


def _plan_reply(draft: Draft, facts: RowFacts | None, look: Look | None, is_taught: bool) -> None:
    if look and is_taught and look.demonstration_tokens:
        tokens = REPLY_MARGIN * look.demonstration_tokens + 2
        reason = f"The given replies take up to {look.demonstration_tokens}."
    elif look and look.cut_off_share < FEW_CUT_OFF:
        tokens = REPLY_MARGIN * look.reply_tokens + 2
        reason = f"Most of the model’s better replies take up to {look.reply_tokens}."
    elif look and look.enough_tokens:
        tokens, reason = look.enough_tokens, "The model writes on and on, and earns as much when it is cut off there."
    elif _has_bare_numbers(facts):
        tokens, reason = WORKING_TOKENS, "That leaves room to work an answer out."
    elif facts and is_taught:
        tokens, reason = min(WORKING_TOKENS, facts.longest_reply / 3 + 4), "Judged from the answers’ lengths."
    else:
        tokens, reason = FREE_REPLY_TOKENS, "Nothing says how long a reply should be."
    draft.choose({"sampling.max_completion_length": 4 * math.ceil(tokens / 4)})
    limit = draft.config().sampling.max_completion_length
    draft.explain("Replies", f"up to {limit} tokens", reason, "sampling.max_completion_length")


def _plan_held_out(draft: Draft, facts: RowFacts | None, look: Look | None) -> float:
    """Returns the final evaluation's seconds."""
    config, seconds = draft.config(), 0.0
    choice = "problems that it never trains on"
    if look:
        budget = 60 * (config.train.max_minutes or DEFAULT_MINUTES)
        each = 2 * look.rollout_seconds  # the base, and the trained model
        tested = _within(budget * EVALUATION_SHARE / each, FEWEST_TESTED, MOST_TESTED)
        validated = _within(budget * CHECKS_SHARE / USUAL_CHECKS / look.rollout_seconds, FEWEST_TESTED, MOST_VALIDATED)
        draft.choose({"eval.episodes": tested, "eval.validation_episodes": validated})
        settings = draft.config().eval
        tested = min(settings.episodes, _at_most(look.test_size))
        validated = min(settings.validation_episodes, _at_most(look.validation_size))
        choice, seconds = f"{tested:,} for the test and {validated:,} for validation", tested * each
    if facts is None:
        draft.explain("Held out", choice, "As many as the time allows.", "eval.episodes")
        return seconds
    options = draft.config().env.model_dump()
    if options["test_path"] or options["test_split"]:
        reason = "The test rows are your own."
    elif options["stratify"]:
        reason = "Each label gives the same share of its rows."
    else:
        reason = "Rows that repeat a question stay on one side."
    draft.explain("Held out", choice, reason, "env.test_fraction", "env.test_path", "eval.episodes")
    return seconds


def _plan_warm_start(
    draft: Draft, source: str | None, facts: RowFacts | None, look: Look | None, evaluation_seconds: float
) -> float:
    """Returns its projected seconds."""
    if source is None:
        return 0.0
    config = draft.config()
    budget = 60 * (config.train.max_minutes or math.inf)
    draft.choose({"warm_start.source": source, "warm_start.batch_size": BATCH_SIZE})
    draft.choose({"warm_start.learning_rate": ALL_WEIGHTS_WARM_RATE if config.lora.all_weights else ADAMW_RATE})
    if source == "best_samples":
        draft.choose({"warm_start.steps": FEWEST_STEPS, "warm_start.tries": 512})
        settings = draft.config().warm_start
        tries = min(settings.tries, look.train_size) if look else 0
        return min(settings.time_share * budget, tries * 2 * SAMPLES * look.rollout_seconds) if look else 0.0

    batch_size = draft.config().warm_start.batch_size
    rows = look.train_size if look else facts.rows if facts else 1000
    epoch = rows / batch_size
    step_seconds = batch_size * look.demonstration_seconds if look else 0.0
    share = max(0.3, 1 - SPARE_SHARE - evaluation_seconds / budget) if look else 0.7
    affordable = share * budget / step_seconds if step_seconds else math.inf
    draft.choose({"warm_start.time_share": round(share, 2)})
    steps = draft.config().warm_start.steps or min(max(FEWEST_STEPS, USUAL_EPOCHS * epoch), affordable)
    _choose_muon(draft, look.model_width if look else RATES_WIDTH, steps)
    if draft.is_given("warm_start.steps"):
        return steps * step_seconds

    most = _within(MOST_EPOCHS * epoch, FEWEST_STEPS, 100_000)
    # A check is a forward pass over the validation rows, which costs about half of training on as many.
    check_steps = min(MOST_VALIDATED, _at_most(look and look.validation_size)) / batch_size / 2
    between = max(10, check_steps / CHECKS_SHARE, min(epoch / 2, affordable / 10))
    draft.choose({"warm_start.steps": most, "warm_start.eval_steps": min(most, round(between))})
    if draft.config().warm_start.eval_steps:
        draft.choose({"warm_start.patience": 2})
    return steps * step_seconds


def _choose_muon(draft: Draft, width: int, steps: float) -> None:
    """It needs fewer steps than AdamW, but trains matrices alone. A wider model or a longer run wants a lower rate."""
    config = draft.config()
    if config.lora.all_weights or config.adapter or draft.given.get("warm_start.optim", "muon") != "muon":
        return
    rate = MUON_RATE * min(1, RATES_WIDTH / width) * min(1, MUON_STEPS / steps) ** 0.3
    draft.choose({"warm_start.optim": "muon", "warm_start.learning_rate": float(f"{rate:.2g}")})


def _plan_grpo(draft: Draft, source: str | None, look: Look | None) -> float:
    """Returns its projected seconds."""
    is_taught = source == "demonstrations"
    rate = GRPO_RATE * min(1, RATES_WIDTH / look.model_width if look else 1)
    if is_taught:  # it needs only adjusting
        rate /= 10
    draft.choose(
        {
            "sampling.num_generations": 2 * SAMPLES if source == "best_samples" else SAMPLES,
            "train.prompts_per_step": PROMPTS_A_STEP if is_taught else PROMPTS_A_STEP // 2,
            "train.prompt_selection": "learnable",
            "train.learning_rate": ALL_WEIGHTS_GRPO_RATE if draft.config().lora.all_weights else float(f"{rate:.2g}"),
            "train.eval_steps": 10,
            "train.max_idle_steps": 10,
        }
    )
    is_open_ended = not draft.is_given(*LENGTH_KEYS)
    if is_open_ended and draft.config().train.eval_steps:
        draft.choose({"train.patience": 2 if is_taught else 4})
    if is_open_ended and not draft.config().train.max_minutes:
        draft.choose({"train.max_steps": UNBUDGETED_GRPO_STEPS})
    if not look:
        return 0.0

    config = draft.config()
    train = config.train
    steps = train.steps(look.train_size)
    if train.patience:  # a taught model seldom gains for long, and another usually does
        steps = min(steps, train.eval_steps * (train.patience + (1 if is_taught else 10)))
    step_seconds = UPDATE_COST * train.prompts_per_step * config.sampling.num_generations * look.rollout_seconds
    checks = 1 + steps / train.eval_steps if train.eval_steps and steps else 0
    validated = min(config.eval.validation_episodes, _at_most(look.validation_size))
    return steps * step_seconds + checks * validated * look.rollout_seconds


def _explain_method(draft: Draft, reason: str) -> None:
    config = draft.config()
    warm_start, train = config.warm_start, config.train
    parts = []
    if warm_start.steps and warm_start.source == "best_samples":
        parts.append("supervised tuning on the model’s own best samples")
    elif warm_start.steps:
        length = "until validation stops improving" if warm_start.patience else f"for {warm_start.steps:,} steps"
        parts.append(f"supervised tuning {length}")
    if train.patience:
        parts.append("GRPO for as long as it helps")
    elif train.max_steps != 0:
        parts.append(f"GRPO for {train.max_steps:,} steps" if train.max_steps else "GRPO")
    draft.explain("Method", ", then ".join(parts), reason, "warm_start.steps", "train.max_steps")


def _within(value: float, least: int, most: int) -> int:
    return max(least, int(min(most, value)))


def _at_most(size: int | None) -> int:
    return MOST_TESTED * 1000 if size is None else size
