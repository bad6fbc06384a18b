"""Opening runs of earlier formats.

Format 1 differs in three ways. Its copies of a person's code import `engine`, and are rewritten here, once. Its rows
are read by `envs/dataset/format_1`. Its checkpoints are transformers' Trainer's, which `training/checkpoint.py` loads.
"""

import re
from pathlib import Path

from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.files import atomically
from grpo_lab.envs.options import RowsOptions

RENAMED_IMPORTS = [
    (rb"\bfrom engine(?:\.envs)? import (contract|images) as\b", rb"import grpo_lab as"),
    (rb"\bfrom engine(?:\.envs)? import (contract|images)\b", rb"import grpo_lab as \1"),
    (rb"(?<![\w.])engine\.(envs\.contract|images)\b", rb"grpo_lab"),
    (rb"(?<![\w.])engine\.(errors|seeds|settings)\b", rb"grpo_lab.core.\1"),
    (rb"(?<![\w.])engine\.(envs|rewards)\.", rb"grpo_lab.\1."),
]
OLD_IMPORT = re.compile(rb"^\s*(from|import) engine\b", re.MULTILINE)


def from_format_1(config: RunConfig, folder: Path) -> RunConfig:
    for file in (folder / "inputs").rglob("*.py"):
        old = file.read_bytes()
        new = with_new_imports(old)
        if new != old:
            with atomically(file) as partial:
                partial.write_bytes(new)
    if isinstance(config.env, RowsOptions):
        return config.model_copy(update={"env": config.env.model_copy(update={"run_format": 1})})
    return config


def with_new_imports(source: bytes) -> bytes:
    if OLD_IMPORT.search(source):
        for pattern, replacement in RENAMED_IMPORTS:
            source = re.sub(pattern, replacement, source)
    return source
