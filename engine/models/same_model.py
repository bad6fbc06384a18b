"""Whether two names mean one base model. An adapter fits any model of the right shape, and is nonsense on another."""

import filecmp
import re
from pathlib import Path, PureWindowsPath

from huggingface_hub import try_to_load_from_cache

_QUANTISED = re.compile(r"(-(unsloth|bnb|[48]bit))+$")


def is_same_model(first: str, second: str) -> bool:
    """By their weights' files if this machine has both, and otherwise by name, whoever's copy it is."""
    if first == second:
        return True
    ours, theirs = _weight_files(first), _weight_files(second)
    if (
        ours
        and len(ours) == len(theirs)
        and all(filecmp.cmp(*pair, shallow=False) for pair in zip(ours, theirs, strict=True))
    ):
        return True
    both_folders = Path(first).is_dir() and Path(second).is_dir()
    return not both_folders and _plain_name(first) == _plain_name(second)


def _weight_files(name: str) -> list[Path]:
    if Path(name).is_dir():
        return sorted(Path(name).glob("*.safetensors"))
    cached = try_to_load_from_cache(name, "config.json") if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) else None
    return _weight_files(str(Path(cached).parent)) if isinstance(cached, str) else []


def _plain_name(name: str) -> str:
    parts = PureWindowsPath(name).parts  # which splits at both kinds of slash
    in_hub_cache = [part.rpartition("--")[2] for part in parts if part.startswith("models--")]
    return _QUANTISED.sub("", (in_hub_cache or parts)[-1].casefold())
