"""A run as a few zip archives, which together are one moment of it, even while its worker writes.

A checkpoint or another folder is one archive, named after its files' sizes and times, so it is sent only once.
"""

import os
import re
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from grpo_lab.core.errors import WorkError
from grpo_lab.core.files import atomically
from grpo_lab.core.redaction import holds_token, without_tokens
from grpo_lab.evaluation.comparison import digest

Listing = dict[str, tuple[int, int]]  # each file's size and time, by its path in the run
STATUS = "status.json"
TOP = "run"  # the archive of the files that are in no folder
ATTEMPTS = 20
CHUNK_BYTES = 2**20


def pack(run_folder: Path, scratch: Path, held: Collection[str]) -> dict[str, Path | None]:
    """Every archive's name, with its file unless it is in `held`. `scratch` must be on the run's disk."""
    names = _archives(_listing(run_folder)).keys()
    if names <= set(held):
        return dict.fromkeys(names)
    for attempt in range(ATTEMPTS):
        frozen = scratch / str(attempt)
        with suppress(FileNotFoundError):  # a checkpoint was pruned just then
            archives = _freeze(run_folder, frozen, held)
            if archives:
                new = {
                    name: _zip(frozen, files, scratch / name) for name, files in archives.items() if name not in held
                }
                return {name: new.get(name) for name in archives}
    raise WorkError("Its files kept changing. The next backup tries again.")


def unpack(archives: Mapping[str, Path], run_folder: Path) -> None:
    """The run appears whole, or not at all."""
    tops = [name for name in archives if name.startswith(f"{TOP}.")]
    if len(tops) != 1 or not tops[0].endswith(f".{_seal(archives.keys() - set(tops))}.zip"):
        raise WorkError("An archive of it is missing. Take it from the backup's history, or delete the run there.")
    try:
        with atomically(run_folder) as folder:
            for file in archives.values():
                with zipfile.ZipFile(file) as archive:
                    for member in archive.infolist():
                        os.utime(archive.extract(member, folder), ns=(int(member.comment),) * 2)
    except (zipfile.BadZipFile, ValueError) as error:
        raise WorkError(f"An archive of it is damaged ({error}). If that lasts, delete the run there.") from None


def _freeze(run_folder: Path, frozen: Path, held: Collection[str]) -> dict[str, Listing] | None:
    """In the order that a resume needs: the status is no newer than the checkpoints, and the logs are no older."""
    frozen.mkdir(parents=True)
    (frozen / STATUS).hardlink_to(run_folder / STATUS)
    listing = _listing(run_folder) | _listing(frozen)
    archives = _archives(listing)
    for name, files in archives.items():
        for path in files:
            if name not in held and "/" in path:
                (frozen / path).parent.mkdir(parents=True, exist_ok=True)
                (frozen / path).hardlink_to(run_folder / path)  # instant, and it outlasts pruning
    if _listing(run_folder).keys() != listing.keys():
        return None
    for path in listing:
        if "/" not in path and path != STATUS:
            shutil.copyfile(run_folder / path, frozen / path)  # logs change in place
    return archives


def _listing(folder: Path) -> Listing:
    listing = {}
    for path, entry in _files(folder, ""):
        with suppress(FileNotFoundError):
            listing[path] = (entry.stat().st_size, entry.stat().st_mtime_ns)
    return listing


def _files(folder: Path, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Without locks, links and what is hidden because it is still being written."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            is_input = prefix.startswith("inputs/")
            if entry.is_symlink() or (not is_input and (entry.name.startswith(".") or entry.name.endswith(".lock"))):
                continue
            if entry.is_dir():
                yield from _files(Path(entry.path), f"{prefix}{entry.name}/")
            elif entry.is_file():
                yield prefix + entry.name, entry


def _archives(listing: Listing) -> dict[str, Listing]:
    parts: dict[str, Listing] = defaultdict(dict)
    for path, facts in sorted(listing.items()):
        folders = PurePosixPath(path).parent.parts
        parts[re.sub(r"\W", "-", "-".join(folders[: 3 if folders[:1] == ("checkpoints",) else 1]))][path] = facts
    top = parts.pop("", {})
    archives = {f"{part}-{digest(files)}.zip": files for part, files in parts.items()}
    return archives | {f"{TOP}.{digest(top)}.{_seal(archives)}.zip": top}


def _seal(others: Collection[str]) -> str:
    return digest(sorted(others))


def _zip(frozen: Path, files: Listing, target: Path) -> Path:
    with zipfile.ZipFile(target, "w") as archive:
        for path, (_, modified) in files.items():
            member = zipfile.ZipInfo(path)
            member.comment = str(modified).encode()
            with (frozen / path).open("rb") as source, archive.open(member, "w", force_zip64=True) as stored:
                if b"\0" in source.peek()[:4096]:
                    shutil.copyfileobj(source, stored, CHUNK_BYTES)
                else:
                    _copy_without_tokens(source, stored, keep_offsets=path.endswith(".jsonl"))
    return target


def _copy_without_tokens(source: IO[bytes], target: IO[bytes], keep_offsets: bool) -> None:
    def cleaned(line: bytes) -> bytes:
        clean = without_tokens(line.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return b" " * (len(line) - len(clean)) * keep_offsets + clean

    while lines := source.readlines(CHUNK_BYTES):
        chunk = b"".join(lines)
        target.write(b"".join(map(cleaned, lines)) if holds_token(chunk.decode(errors="surrogateescape")) else chunk)
