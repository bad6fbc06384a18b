"""FS-GRPO (arXiv 2604.14568): answer a question about an image in the cheapest format that works."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo_lab.core.errors import ConfigError
from grpo_lab.core.messages import Prompt, Reply, as_text, prompt_text
from grpo_lab.core.seeds import seeded
from grpo_lab.core.settings import setting
from grpo_lab.envs.contract import Layer, Outcome, Problem, ScriptedPolicy, Split
from grpo_lab.envs.dataset.environment import Dataset, Question
from grpo_lab.envs.dataset.options import DatasetOptions
from grpo_lab.envs.fs_grpo import formats
from grpo_lab.envs.fs_grpo.episode import ImageQuestion
from grpo_lab.envs.fs_grpo.pictures import draw_chart, draw_shapes
from grpo_lab.envs.fs_grpo.policies import POLICIES
from grpo_lab.envs.fs_grpo.questions import KINDS, ask, work_out
from grpo_lab.envs.options import RowsOptions
from grpo_lab.envs.registered import LoadContext, RegisteredEnvironment

COMMON_ANSWERS = 3


class FormatSelectionOptions(RowsOptions):
    path: str | None = setting(None, "Data", "Like verl’s train.parquet. Empty uses built-in pictures.", widget="file")
    test_path: str | None = setting(None, "Held-out file", "Like val.parquet. Empty holds out a part.", widget="file")
    max_prompt_length: int = setting(8192, "Prompt tokens", "A longer prompt is left out and counted.", ge=1)
    train_pictures: int = setting(2000, "Training pictures", "Built-in ones.", ge=1, le=10**6)


class FormatSelection(RegisteredEnvironment):
    """The same layers over the built-in pictures, or over a dataset."""

    Options = FormatSelectionOptions
    options: FormatSelectionOptions
    description = "Answer a question about an image in the cheapest format that works."
    reply_hint = formats.INSTRUCTION
    count_tokens_from = formats.FREE_TOKENS

    def __init__(self, options: FormatSelectionOptions) -> None:
        super().__init__(options)
        self.data = _dataset(options) if options.path else None

    @property
    def layers(self) -> Mapping[str, Layer]:
        return {
            "answer": Layer(1.0, "1.5, 1.3 or 1 if right and −0.5, −0.2 or 0 if wrong, by format; −1 for no format."),
            "diversity": Layer(0.5, "How rare the reply’s format is in its group. In training only."),
        }

    @property
    def train_size(self) -> int:
        return self.data.train_size if self.data else self.options.train_pictures

    def held_out_size(self, split: Split) -> int | None:
        return self.data.held_out_size(split) if self.data else None

    def problem(self, split: Split, index: int) -> Problem:
        return self.data.problem(split, index) if self.data else super().problem(split, index)

    def identities(self, problem: Problem) -> set[str]:
        return self.data.identities(problem) if self.data else set()

    def reset(self, seed: int) -> ImageQuestion:
        return _from_data(self.data.reset(seed)) if self.data else copy(_built_in(seed))

    def episode_from_row(self, row: Mapping[str, Any]) -> Any:
        if "seed" in row and not self.data:
            return super().episode_from_row(row)
        return _from_data((self.data or _dataset(self.options)).episode_from_row(row))

    def score_group(self, replies: Sequence[Sequence[Reply]]) -> Mapping[str, Sequence[float | None]]:
        return {"diversity": formats.diversity([formats.parse(own[-1]) for own in replies])}

    def scripted_policies(self) -> Mapping[str, ScriptedPolicy]:
        return {name: policy for name, policy in POLICIES.items() if not (self.data and name == "heuristic")}

    def constant_replies(self, problems: Sequence[Problem]) -> Sequence[str]:
        answers = Counter(as_text(self.reset(problem.seed).answer) for problem in problems).most_common(COMMON_ANSWERS)
        return [
            formats.write(name, perception=".", reasoning=".", answer=each)
            for name in formats.FORMATS
            for each, _ in answers
        ]

    def demonstrated(self) -> Sequence[int]:
        return self.data.demonstrated() if self.data else super().demonstrated()

    def demonstration(self, episode: ImageQuestion) -> str | None:
        return episode.demonstration

    def figures(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        facts = [outcome.facts for outcome in outcomes]
        figures = {"accuracy": fmean(each["right"] for each in facts)}
        for name in (*formats.FORMATS, "invalid"):
            own = [each for each in facts if each["format"] == name]
            figures[f"Share of each format/{name}"] = len(own) / len(facts)
            if own and name != "invalid":
                figures[f"Accuracy by format/{name}"] = fmean(each["right"] for each in own)
            counts = [each["tokens"] for each in own if each["tokens"]]
            if counts:
                figures[f"Tokens by format/{name}"] = fmean(counts)
        return figures

    def curves(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        return {name: value for name, value in self.figures(outcomes).items() if "/" in name}

    def task_names(self) -> Sequence[str]:
        return ()

    @classmethod
    def side_files(cls, options: FormatSelectionOptions) -> Sequence[Path]:
        return Dataset.side_files(_dataset(options).resolved_options()) if options.path else ()

    def resolved_options(self) -> FormatSelectionOptions:
        if self.data and self.data.why_no_answers():
            raise ConfigError({"env.path": "has no answers. It needs reward_model.ground_truth, or an answer column."})
        return self.options

    def why_no_answers(self) -> None:
        return None  # `resolved_options` refuses data without them

    def why_no_demonstrations(self) -> str | None:
        if self.data and self.data.why_no_demonstrations():
            return "Add a column called demonstration"
        return None

    def table(self) -> list[list[str]]:
        return self.data.table() if self.data else []

    def load(self, context: LoadContext) -> list[str]:
        def fits(prompt: Prompt, limit: int) -> bool:
            return context.fits(_instructed(prompt), limit)

        return self.data.load(replace(context, fits=fits)) if self.data else []


def _dataset(options: FormatSelectionOptions) -> Dataset:
    shared = {"name", "path", "test_path", "max_prompt_length", "run_format"}
    return Dataset(DatasetOptions(**options.model_dump(include=shared)))


def _instructed(prompt: Any) -> Any:
    """Unless the data's own prompt already tells of the formats."""
    if "<answer>" in prompt_text(prompt) or not isinstance(prompt, list):
        return prompt
    system = prompt[:1] if prompt[0]["role"] == "system" else []
    content = f"{prompt_text(system)}\n\n{formats.INSTRUCTION}".strip()
    return [{"role": "system", "content": content}, *prompt[len(system) :]]


def _from_data(question: Question) -> ImageQuestion:
    return ImageQuestion(
        _instructed(question.observe()),
        as_text(question.answer) or None,
        question.columns,
        question.example.demonstration,
    )


@lru_cache(maxsize=4096)
def _built_in(seed: int) -> ImageQuestion:
    """Its demonstration is in any of the formats, as the warm start has to teach them all."""
    rng = seeded("fs-grpo", seed)
    kind = rng.choice(KINDS)
    image, things = (draw_chart if kind.for_chart else draw_shapes)(rng)
    question = ask(kind, things, rng)
    parts = [
        {"type": "text", "text": formats.INSTRUCTION},
        {"type": "image", "image": image},
        {"type": "text", "text": question},
    ]
    worked = work_out(question, things)
    demonstration = formats.write(rng.choice(list(formats.FORMATS)), **worked._asdict())
    return ImageQuestion([{"role": "user", "content": parts}], worked.answer, {"depth": kind.depth}, demonstration)
