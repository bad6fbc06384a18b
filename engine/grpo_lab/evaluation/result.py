"""An evaluation's result, and what it says in words and tables. Imports no torch."""

from textwrap import shorten
from typing import Any

from pydantic import BaseModel

from grpo_lab.config.sections import Eval
from grpo_lab.evaluation.statistics import Interval, Tally
from grpo_lab.evaluation.trials import PolicyScore


class Evaluation(BaseModel):
    """Where a field says trained and start, read `judged` and `reference`: those are their usual values."""

    step: int  # of the run's latest checkpoint
    settings: Eval
    changes: dict[str, Any] = {}  # from the run's own settings
    paired: bool = True
    judged: str = "trained"
    reference: str = "start"
    policies: dict[str, PolicyScore]
    trained_vs: dict[str, Interval]
    tallies: dict[str, Tally] = {}
    start_vs_base: Interval | None  # the credit of the warm start or the starting adapter
    trained_vs_start_by_layer: dict[str, Interval]  # unweighted
    prompt_use: Interval | None  # greedy reward with its own prompts, less that with other states' prompts
    success_layer: str | None = None
    best_step: int | None = None
    left_out: int = 0  # held-out problems that one of the models had trained on
    cases_file: str | None = None
    trial_files: dict[str, str] = {}  # by policy
    other_tasks: dict[str, "Evaluation"] = {}

    @property
    def gain(self) -> Interval:
        return self.trained_vs[self.reference]

    @property
    def regressions(self) -> dict[str, Interval]:
        return {name: other.gain for name, other in self.other_tasks.items() if other.gain.high < 0}

    @property
    def improved(self) -> bool:
        gains = [gain for name, gain in self.trained_vs.items() if name in (self.reference, "constant")]
        return all(gain.low > 0 for gain in gains) and not self.regressions

    def verdict(self) -> str:
        subject = "After GRPO the model" if self.judged == "trained" else f"“{self.judged}”"
        own_start = self.reference == "start" and self.judged == "trained"
        rivals = {self.reference: "its start" if own_start else f"“{self.reference}”"}
        rivals["constant"] = "the best constant reply"
        parts = [_compared(self.trained_vs[name], words) for name, words in rivals.items() if name in self.trained_vs]
        sentence = f"{subject} is {', and '.join(parts)}"
        if self.regressions:
            sentence += f", but it is worse on {' and '.join(f'{n} ({gain})' for n, gain in self.regressions.items())}"
        return sentence + ("." if self.paired else "; the comparison is unpaired.")

    def method(self) -> str:
        settings = self.settings
        pairing = "paired differences" if self.paired else "unpaired differences, as the environment ignores seeds"
        unit = "problems" if settings.mode == "decisions" else "episodes"
        as_in_training = not any(key.startswith("sampling.") for key in self.changes)
        decoding = "sampled as in training" if as_in_training else "sampled"
        if settings.greedy:
            decoding = "greedy decoding"
        if settings.samples > 1:
            decoding += f", {settings.samples} samples each"
        sentences = [f"Step {self.step}, on {settings.episodes} held-out {unit} ({settings.split} split), {decoding}."]
        changed = [f"{key} = {value}" for key, value in self.changes.items() if not key.startswith("eval.")]
        if changed:
            sentences.append(f"Changed from the run: {', '.join(changed)}.")
        sentences.append(f"Brackets are 95% intervals on {pairing}.")
        if self.success_layer:
            sentences.append(f"A success is a score of 1 on {self.success_layer}.")
        if self.left_out:
            sentences.append(
                f"Left out: {self.left_out:,} that one of the models, or a run that it continues, had trained on."
            )
        sentences.append(self._missing_scores())
        if "best" in self.policies:
            sentences.append(f"Best is step {self.best_step}, chosen on validation problems.")
            if settings.split != "test":
                sentences.append("Those overlap these, which flatters it.")
        return " ".join(filter(None, sentences))

    def _missing_scores(self) -> str:
        counts = []
        for policy, score in self.policies.items():
            counts += [f"{count:,} of {policy} on {layer}" for layer, count in score.missing.items()]
        if not counts:
            return ""
        return f"Missing scores, each counted as its layer's worst or 0, whichever is worse: {', '.join(counts)}."

    def credits(self) -> dict[str, Interval]:
        by_grpo = (self.judged, self.reference) == ("trained", "start")
        pair = f"{self.judged} − {self.reference}"
        source = "GRPO" if by_grpo else pair
        credits = {"Before GRPO (start − base)": self.start_vs_base}
        credits[f"GRPO ({pair})" if by_grpo else pair] = self.gain
        for name, difference in self.trained_vs_start_by_layer.items():
            credits[f"{source} on {name}, unweighted"] = difference
        credits["Use of the prompt (greedy; own − swapped prompts)"] = self.prompt_use
        for name, other in self.other_tasks.items():
            credits[f"{source} on the task {name}"] = other.gain
        return {name: gain for name, gain in credits.items() if gain}

    def table(self) -> list[list[str]]:
        """For the terminal, the page, the report and the model card alike."""
        judged = self.judged.capitalize() if self.judged == "trained" else self.judged
        columns: dict[str, dict[str, Any]] = {f"{judged} − this": self.trained_vs, "Wins / ties / losses": self.tallies}
        return policy_table(self.policies, {title: cells for title, cells in columns.items() if cells})

    def figures_table(self) -> list[list[str]]:
        """The environment's own; empty if it has none."""
        shown = {name: score.figures for name, score in self.policies.items() if not name.startswith("exploit/")}
        names = dict.fromkeys(name for figures in shown.values() for name in figures)
        rows = [[name, *(_number(figures.get(name)) for figures in shown.values())] for name in names]
        return [["Figure", *shown], *rows] if rows else []


def _compared(difference: Interval, rival: str) -> str:
    if difference.low > 0 or difference.high < 0:
        return f"{'better' if difference.low > 0 else 'worse'} than {rival} ({difference})"
    return f"not distinguishable from {rival} at this sample size ({difference})"


def policy_table(policies: dict[str, PolicyScore], columns: dict[str, dict[str, Any]] | None = None) -> list[list[str]]:
    """A header and a row for each policy. `columns` are further ones, by title and policy. Layers come last."""
    columns = columns or {}
    if any(score.missing for score in policies.values()):
        columns = columns | {"Missing scores": {name: sum(score.missing.values()) for name, score in policies.items()}}
    layers = list(next(iter(policies.values())).layers) if policies else []
    ks = sorted({k for score in policies.values() for k in score.pass_at})
    table = [["Policy", "Reward", *columns, *("Success" if k == 1 else f"pass@{k}" for k in ks), *layers]]
    for name, score in policies.items():
        label = f"{name} ({shorten(score.reply, 40, placeholder='…')})" if score.reply else name
        further = [str(cells.get(name, "")) for cells in columns.values()]
        rates = [f"{score.pass_at[k]:.1%}" if k in score.pass_at else "–" for k in ks]
        table.append([label, _number(score.mean), *further, *rates, *map(_number, score.layers.values())])
    return table


def _number(value: float | None) -> str:
    return "–" if value is None else f"{value:z.3f}"
