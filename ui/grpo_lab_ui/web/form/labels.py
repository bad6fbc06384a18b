"""The engine's messages name settings by their keys, for a terminal. The page names them by their fields' labels."""

import re
from collections.abc import Mapping
from typing import Any

from grpo_lab.config.sections import Stage
from grpo_lab.core.errors import ConfigError
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.rewards.registry import split_key
from grpo_lab_ui.web.form.catalog import specs_for

WITHOUT_A_FIELD = {"rewards": "Reward layers", "stages": "Stages", "env.name": "Task"}
SET_FLAG = re.compile(r"(?P<verb>\b(?:[Aa]dd|[Uu]se|[Pp]ass) )?`?--set (?P<key>[\w.]+)=(?P<value>[^\s`]*[^\s`.,;])`?")
OPENING_KEY = re.compile(r"^[a-z_][\w.]*(?<!\.py)(?=: )", re.MULTILINE)
# With a dot or an underscore, so no ordinary word. Not inside a path, an address or a quotation of someone's text.
KEY_IN_TEXT = re.compile(r"""(?<![\w./\\'"“-])`?([a-z]+(?:[._][a-z0-9]+)+)`?(?![\w/\\(='"”-]|\.\w)""")


def label_of(key: str, env_name: str = "dataset") -> str | None:
    """None if no field has this key."""
    if key in WITHOUT_A_FIELD:
        return WITHOUT_A_FIELD[key]
    section, _, rest = key.partition(".")
    if section == "rewards":
        return f"Layer {split_key(rest)[1]}"
    if section == "stages":
        number, _, column = rest.partition(".")
        spec = Stage.model_fields.get(column.partition(".")[0])
        return f"Stage {number}, {spec.title}" if spec else None
    for name in (env_name, *ENVIRONMENTS):
        if key in specs_for(name):
            return specs_for(name)[key].title
    return None


def in_page_words(message: Exception | str, env_name: str = "dataset") -> str:
    """An error or a remedy, with labels in the place of keys and `--set` flags. Tasks label some keys differently."""
    if isinstance(message, ConfigError):
        lines = []
        for key, problem in message.problems.items():
            lines.append(f"{label_of(key, env_name) or key}: {in_page_words(problem, env_name)}")
        return "\n".join(lines)

    def for_flag(match: re.Match[str]) -> str:
        verb = "Set" if (match["verb"] or "").istitle() else "set"
        return f"{verb} “{label_of(match['key'], env_name) or match['key']}” to {match['value']}"

    def for_opening(match: re.Match[str]) -> str:
        return label_of(match[0], env_name) or match[0]

    def for_key(match: re.Match[str]) -> str:
        key = match[1]
        if key.startswith("rewards."):  # as likely a file, rewards.py
            return match[0]
        label = label_of(key, env_name) or label_of(f"train.{key}")
        return f"“{label}”" if label else match[0]

    text = SET_FLAG.sub(for_flag, str(message))
    text = OPENING_KEY.sub(for_opening, text)
    return KEY_IN_TEXT.sub(for_key, text)


def changes_in_page_words(changes: Mapping[str, Any], env_name: str = "dataset") -> list[str]:
    """Like "Completion tokens: 128"."""
    return [f"{label_of(key, env_name) or key}: {value_in_words(value)}" for key, value in changes.items()]


def value_in_words(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "none" if value is None else str(value)
