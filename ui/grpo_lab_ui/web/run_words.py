"""What a run did and what it recommends, in the words that every tab uses."""

from grpo_lab.runs.choices import trained_steps
from grpo_lab.runs.run import Run


def steps_taken(run: Run, grpo_steps: int) -> str:
    """Like "120 supervised and 40 GRPO steps"."""
    supervised = run.steps_done("warm_start") if run.config.warm_start.steps else 0
    counts = {"supervised": supervised, "GRPO": grpo_steps}
    taken = [f"{count:,} {kind}" for kind, count in counts.items() if count]
    if not taken:
        return "0 steps"
    return f"{' and '.join(taken)} {'step' if supervised + grpo_steps == 1 else 'steps'}"


def recommendation(run: Run) -> str:
    """Empty until the run has trained weights."""
    if not trained_steps(run):
        return ""
    if not run.saved_step():
        return "Recommended: trained, the supervised model."
    if run.best_step() is None:
        return "Recommended: trained, the last step. No step was validated."
    step = run.recommended_step()
    if step:
        return f"Recommended: step {step}, the best on validation."
    return f"Recommended: {'start' if run.start_is_trained else 'base'}. No GRPO step beat it on validation."
