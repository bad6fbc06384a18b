"""Places for files that a browser or a client is to fetch. Gradio serves what is in its own folder."""

import secrets
from pathlib import Path

from gradio.utils import get_upload_folder

from grpo_lab.core.errors import InputError
from grpo_lab.envs.dataset.tables import SUFFIXES
from grpo_lab.inference.prediction.writers import suffix_of


def served_folder() -> Path:
    folder = Path(get_upload_folder()) / secrets.token_hex(16)
    folder.mkdir(parents=True)
    return folder


def predictions_file(source: Path, suffix: str) -> Path:
    """An empty suffix is the source's."""
    own = suffix_of(source)
    suffix = f".{suffix.lower().removeprefix('.')}" if suffix else own
    if suffix not in SUFFIXES:
        raise InputError(f"The suffix must be one of: {', '.join(SUFFIXES)}")
    return served_folder() / f"{source.name[: -len(own)]}-predictions{suffix}"
