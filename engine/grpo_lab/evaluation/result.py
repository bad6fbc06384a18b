"""An evaluation's result, and what it says in words and tables. Imports no torch."""

from textwrap import shorten
from typing import Any

from pydantic import BaseModel

from grpo_lab.config.sections import Eval
from grpo_lab.evaluation import headline
from grpo_lab.evaluation.answer_scores import FieldScores, LabelScores
from grpo_lab.evaluation.bars import Bar
from grpo_lab.evaluation.headline import History
from grpo_lab.evaluation.measure import Measure, percent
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
    history: History | None = None
    measure: Measure | None = None  # None in a result of an earlier release; read `main_measure`
    labels: LabelScores | None = None  # the judged policy's, if the answers are labels
    fields: FieldScores | None = None  # the same, if they are JSON
    notes: list[str] = []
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
    def judged_step(self) -> int | None:
        """None unless the judged policy is the run's start or one of its checkpoints."""
        return self.history.grpo_steps.get(self.judged) if self.history else None

    @property
    def main_measure(self) -> Measure:
        if self.measure:
            return self.measure
        means = {name: Interval(mean=each.mean, low=each.mean, high=each.mean) for name, each in self.policies.items()}
        return Measure(
            kind="reward",
            count=self.settings.episodes,
            unit=self._unit,
            policies=means,
            judged_vs=self.trained_vs,
            start_vs_base=self.start_vs_base,
        )

    @property
    def _unit(self) -> str:
        return "problems" if self.settings.mode == "decisions" else "episodes"

    @property
    def _own_history(self) -> History | None:
        """If the comparison is of the run's own weights with what they came from."""
        if self.judged_step is None or not {"base", "start"} <= self.policies.keys():
            return None
        return self.history if self.reference in ("base", "start") else None

    @property
    def overall_gain(self) -> Interval:
        """In the main measure: since before the run or, if that is not compared, over the reference."""
        history, judged_vs = self._own_history, self.main_measure.judged_vs
        return judged_vs[history.origin if history and history.origin != self.judged else self.reference]

    @property
    def improved(self) -> bool:
        beats_constant = not headline.against_constant(self.main_measure)
        return self.overall_gain.direction > 0 and beats_constant and not self.regressions

    def verdict(self) -> str:
        return f"{self.headline()} {self.intervals()}"

    def headline(self) -> str:
        """It holds no cell of the person's data, as it goes into the model card."""
        measure, history, judged = self.main_measure, self._own_history, self.judged
        if history:
            sentences = [
                headline.since_origin(measure, history, judged),
                headline.credit(measure, history, judged, self.trained_vs.get("start")),
                headline.which_checkpoint(measure, history, judged),
            ]
        else:
            sentences = [headline.against_rival(measure, judged, self.reference)]
        if self.reference != "constant":
            sentences.append(headline.against_constant(measure))
        if self.labels:
            sentences.append(self.labels.warning())
        if measure.kind == "slot_f1":
            sentences.append(f"{percent(self.policies[judged].pass_at[1])} of the replies are wholly right.")
        return " ".join(filter(None, sentences))

    def intervals(self) -> str:
        """The comparison in reward, which is what training pursued."""
        history, subject = self._own_history, f"“{self.judged}”"
        rivals = {self.reference: f"“{self.reference}”"}
        if history:
            subject, rivals = "the model", {}
            if history.before_grpo or not self.judged_step:
                rivals["base"] = "its base"
            if self.judged_step:
                rivals["start"] = "its start"
        rivals["constant"] = "the best constant reply"
        parts = [_compared(self.trained_vs[name], words) for name, words in rivals.items() if name in self.trained_vs]
        if len(parts) > 1:
            parts[-1] = f"and {parts[-1]}"
        sentence = f"In reward, with {self.decoding()}, {subject} is {', '.join(parts)}"
        if self.regressions:
            sentence += f", but it is worse on {' and '.join(f'{n} ({gain})' for n, gain in self.regressions.items())}"
        return sentence + ("." if self.paired else "; the comparison is unpaired.")

    def decoding(self) -> str:
        if self.settings.greedy:
            return "greedy decoding"
        as_in_training = not any(key.startswith("sampling.") for key in self.changes)
        return "replies sampled as in training" if as_in_training else "sampled replies"

    def method(self) -> str:
        settings = self.settings
        pairing = "paired differences" if self.paired else "unpaired differences, as the environment ignores seeds"
        problems = f"{settings.episodes} held-out {self._unit} ({settings.split} split)"
        decoding = self.decoding()
        if settings.samples > 1:
            decoding += f", {settings.samples} samples each"
        when = f" after GRPO step {self.step:,}," if self.step else ""
        sentences = [f"Evaluated{when} on {problems}, with {decoding}."]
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
        sentences += [self._missing_scores(), *self.notes]
        chosen = {"best": self.best_step}
        if self.history and self.best_step is not None:
            chosen["recommended"] = self.history.grpo_steps.get("recommended")
        for name, step in chosen.items():
            if name in self.policies:
                sentences.append(f"{name.capitalize()} is step {step}, chosen on validation problems.")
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

    def credits_table(self) -> list[list[str]]:
        """Where the difference came from: in the main measure, if that is another, and in reward."""
        measure, history = self.main_measure, self.history
        pair = f"{self.judged} − {self.reference}"
        by_grpo = bool(self.judged_step) and self.reference == "start"
        source = "GRPO" if by_grpo else pair
        gains: dict[str, tuple[Interval | None, Interval | None]] = {}
        before_grpo = history and history.before_grpo
        if before_grpo:
            gains[f"{before_grpo.capitalize()} (start − base)"] = (measure.start_vs_base, self.start_vs_base)
        if by_grpo or not (self._own_history and self.judged_step == 0):
            gains[f"GRPO ({pair})" if by_grpo else pair] = (measure.judged_vs[self.reference], self.gain)
        elif history and history.grpo_steps.get("trained"):
            gains["GRPO’s last step (trained − start)"] = (-measure.judged_vs["trained"], -self.trained_vs["trained"])
        if len(self.trained_vs_start_by_layer) > 1:
            for name, difference in self.trained_vs_start_by_layer.items():
                gains[f"{source} on {name}, unweighted"] = (None, difference)
        gains["Use of the prompt (greedy; own − swapped prompts)"] = (None, self.prompt_use)
        for name, other in self.other_tasks.items():
            gains[f"{source} on the task {name}"] = (None, other.gain)

        table = [["Where the difference came from", measure.title, "Reward"]]
        for name, (measured, reward) in gains.items():
            if reward:
                table.append([name, measure.written_difference(measured) if measured else "", str(reward)])
        if measure.kind == "reward":
            return [[name, reward] for name, _, reward in table]
        return table

    def table(self) -> list[list[str]]:
        """For the terminal, the page, the report and the model card alike."""
        judged = self.judged.capitalize() if self.judged in ("trained", "recommended") else self.judged
        columns: dict[str, dict[str, Any]] = {f"{judged} − this": self.trained_vs, "Wins / ties / losses": self.tallies}
        return policy_table(self.policies, {title: cells for title, cells in columns.items() if cells})

    def bars(self) -> list[Bar]:
        """For a chart of the main measure. The run's policies that have the same weights share a bar."""
        names: dict[str, list[str]] = {}
        for name in self.policies:
            if not name.startswith("exploit/"):
                is_own = name == "base" or (self.history and name in self.history.grpo_steps)
                names.setdefault(self.trial_files.get(name, name) if is_own else name, []).append(name)
        measure = self.main_measure
        return [Bar(same, measure.policies[same[0]], measure.of(same[0])) for same in names.values()]

    def figures_table(self) -> list[list[str]]:
        """The environment's own; empty if it has none."""
        shown = {name: score.figures for name, score in self.policies.items() if not name.startswith("exploit/")}
        names = dict.fromkeys(name for figures in shown.values() for name in figures)
        rows = [[name, *(_number(figures.get(name)) for figures in shown.values())] for name in names]
        return [["Figure", *shown], *rows] if rows else []


def _compared(difference: Interval, rival: str) -> str:
    if difference.direction:
        return f"{'better' if difference.direction > 0 else 'worse'} than {rival} ({difference})"
    return f"not distinguishable from {rival} at this sample size ({difference})"


def policy_table(policies: dict[str, PolicyScore], columns: dict[str, dict[str, Any]] | None = None) -> list[list[str]]:
    """A header and a row for each policy. `columns` are further ones, by title and policy. Layers come last."""
    columns = columns or {}
    if any(score.missing for score in policies.values()):
        columns = columns | {"Missing scores": {name: sum(score.missing.values()) for name, score in policies.items()}}
    macro_f1 = {name: _number(score.macro_f1) for name, score in policies.items() if score.macro_f1 is not None}
    slot_f1 = {name: _number(score.slot_f1) for name, score in policies.items() if score.slot_f1 is not None}
    columns = columns | {title: cells for title, cells in {"Macro-F1": macro_f1, "Slot F1": slot_f1}.items() if cells}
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
