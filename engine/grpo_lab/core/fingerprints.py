"""Telling whether files have changed, by their content, without reading large ones again and again."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_path

from grpo_lab.core.files import write_text

# What transformers and PEFT read from a model's folder. A README or a log may come and go.
MODEL_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "config.json", "generation_config.json", "adapter_config.json"),
    *("tokenizer*", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates/*", "*processor_config.json"),
)
LARGE_BYTES = 2**23  # from this size on, a hash is kept on disk for other processes
STABLE_SECONDS = 2  # a file that is younger could be written again and keep its times
SAMPLED_BYTES = 2**30
SAMPLES = 256
SAMPLE_BYTES = 2**20


def model_files(folder: Path) -> list[Path]:
    found: set[Path] = set()
    for pattern in MODEL_FILES:
        found.update(file for file in folder.glob(pattern) if file.is_file())
    return sorted(found)


def model_fingerprint(folder: Path) -> dict[str, str]:
    """Each file's SHA-256, by its name in the folder."""
    return {file.relative_to(folder).as_posix(): file_digest(file) for file in model_files(folder)}


def stamp(file: Path) -> tuple[int, ...]:
    """Changes whenever the file is written. `cp -p` can put the modification time back, but not the change time."""
    facts = file.stat()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def file_digest(file: Path) -> str:
    return _digest(file, _whole_sha256)


def data_digest(file: Path) -> str:
    """A very large file is sampled, as it is hashed within a reward's time limit."""
    return _digest(file, _sampled_sha256 if file.stat().st_size > SAMPLED_BYTES else _whole_sha256)


def _digest(file: Path, method: Callable[[Path], str]) -> str:
    facts = file.stat()
    if any(abs(time.time() - moment) < STABLE_SECONDS for moment in (facts.st_mtime, facts.st_ctime)):
        return method(file)
    return _remembered_digest(file.resolve(), stamp(file), method)


@lru_cache(maxsize=2**14)
def _remembered_digest(file: Path, stamped: tuple[int, ...], method: Callable[[Path], str]) -> str:
    if file.stat().st_size < LARGE_BYTES:
        return method(file)
    memo = user_cache_path("grpo-lab", appauthor=False) / "digests" / hashlib.sha256(os.fsencode(file)).hexdigest()
    key = f"{method.__name__} {stamped}"
    with suppress(OSError):
        stored_key, _, digest = memo.read_text(encoding="utf-8").partition("\n")
        if stored_key == key and digest:
            return digest
    digest = method(file)
    with suppress(OSError):  # a cache that cannot be written only costs time
        write_text(memo, f"{key}\n{digest}")
    return digest


def _whole_sha256(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _sampled_sha256(file: Path) -> str:
    size = file.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with file.open("rb") as content:
        for number in range(SAMPLES):
            content.seek((size - SAMPLE_BYTES) * number // (SAMPLES - 1))
            digest.update(content.read(SAMPLE_BYTES))
    return digest.hexdigest()
