from pathlib import Path
from typing import Literal

from pydantic import ValidationInfo, field_validator

from grpo_lab.core.settings import setting
from grpo_lab.envs.options import RowsOptions

NONE = "none"  # instead of a column's name, where one would be guessed


class DatasetOptions(RowsOptions):
    path: str | None = setting(
        None, "Data", "A CSV, TSV, JSON, JSONL, Parquet or xlsx file, or a Hub dataset's id.", widget="file"
    )
    prompt_column: str | None = setting(None, "Prompt column", "Text or chat messages. Empty guesses.", widget="column")
    answer_column: str | None = setting(
        None, "Answer column", "What layers compare with. Empty guesses; none is off.", widget="column"
    )
    context_columns: str | None = setting(
        None,
        "Context columns",
        "Sent with the question, such as a passage. Commas go between them; none is off.",
        widget="column",
    )
    demonstration_column: str | None = setting(
        None, "Demonstration column", "Good replies, for the warm start. Empty takes the answers.", widget="column"
    )
    image_column: str | None = setting(
        None,
        "Image column",
        "Images, or their files’ names. Empty guesses; none is off.",
        widget="column",
        advanced=True,
    )
    choices_columns: str | None = setting(
        None,
        "Options columns",
        "For multiple choice: a list of options, or a column for each. Empty guesses; none is off.",
        widget="column",
        advanced=True,
    )
    answer_format: Literal["auto", "label", "index_from_0", "index_from_1", "text"] = setting(
        "auto", "Answer format", "How a multiple-choice answer names its option.", advanced=True
    )
    system_column: str | None = setting(
        None, "System column", "A row’s own system prompt. Empty guesses; none is off.", widget="column", advanced=True
    )
    closing_turn: Literal["auto", "answer", "prefill"] = setting(
        "auto", "Closing assistant turn", "Taken out as the answer, or kept as the reply’s opening.", advanced=True
    )
    prefill: str | None = setting(
        None, "Prefill", "The opening of every reply, which the model goes on from.", widget="long", advanced=True
    )
    task_column: str | None = setting(
        None, "Task column", "Each value gets its own curves and sampling settings.", widget="column", advanced=True
    )
    system_prompt: str | None = setting(None, "System prompt", "Goes before every prompt that has none.", widget="long")
    prompt_template: str | None = setting(
        None, "Prompt template", "Instead of a prompt column: text with {column} in it.", widget="long"
    )
    test_path: str | None = setting(
        None, "Held-out file", "Empty holds out part of the data.", widget="file", advanced=True
    )
    test_fraction: float = setting(
        0.2,
        "Held-out share",
        "For the test; a quarter as many validate.",
        ge=0,
        le=0.5,
        advanced=True,
    )
    stratify: bool = setting(False, "Split by label", "Holds out the same share of each answer’s rows.", advanced=True)
    group_column: str | None = setting(
        None, "Grouping column", "Rows that share its value stay on one side.", widget="column", advanced=True
    )
    difficulty_column: str | None = setting(
        None, "Difficulty column", "Lets a curriculum train on one level at a time.", widget="column", advanced=True
    )
    difficulty: str | None = setting(None, "Difficulty", "Use only the rows with this value in it.", advanced=True)
    split_seed: int = setting(0, "Split seed", "Runs with the same one hold out the same rows.", advanced=True)
    max_prompt_length: int = setting(
        2048, "Prompt tokens", "A longer prompt is left out and counted, never cut.", ge=1, advanced=True
    )
    raw_prompt: bool = setting(False, "Raw prompt", "Send text as it is, with no chat template.", advanced=True)
    sheet: str | None = setting(None, "Sheet", "Of an xlsx or JSON file that has several tables.", advanced=True)
    config: str | None = setting(None, "Hub config", "Of a Hub dataset that has several.", advanced=True)
    split: str = setting("train", "Hub split", "The split to train on.", advanced=True)
    test_split: str | None = setting(None, "Hub held-out split", "Empty holds out part of the data.", advanced=True)
    revision: str | None = setting(None, "Hub revision", "Empty fixes the newest when a run starts.", advanced=True)

    @property
    def on_hub(self) -> bool:
        return bool(self.path) and not Path(str(self.path)).is_absolute()

    @field_validator("raw_prompt")
    @classmethod
    def _no_system_prompt_when_raw(cls, raw: bool, info: ValidationInfo) -> bool:
        if raw and info.data.get("system_prompt"):
            raise ValueError("a raw prompt has no place for a system prompt: put that text in the template")
        return raw
