"""A row's images: bytes in the file, data URLs, or files in the data's own folder."""

import base64
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image as Pillow

from grpo_lab.core.errors import InputError
from grpo_lab.core.images import Image
from grpo_lab.core.messages import Message
from grpo_lab.envs.dataset.options import NONE

MARKER = "<image>"
IMAGE_NAMES = ("images", "image")
_OR_IGNORE = f"To ignore the column, set env.image_column to {NONE}."


def entries_of(cell: Any) -> list[Any]:
    """One for each image: its bytes, a picture, or text that names it."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    listed = cell if isinstance(cell, list) else [cell]
    found = [
        each.get("bytes") or each.get("image") or each.get("path") if isinstance(each, dict) else each
        for each in listed
    ]
    return [each.strip() if isinstance(each, str) else each for each in found if each and each == each]


def file_named(entry: Any, folder: Path | None) -> Path | None:
    if not isinstance(entry, str) or entry.startswith("data:"):
        return None
    parts = re.split(r"[\\/]", entry)
    if folder is None or ".." in parts or not parts[0] or ":" in entry:
        raise InputError(
            f"the image {entry[:80]!r} must be a file in the data's own folder, named from there. {_OR_IGNORE}"
        )
    file = folder.joinpath(*parts)
    if not file.is_file():
        raise InputError(f"there is no image {entry[:80]!r} beside the data (an upload brings none). {_OR_IGNORE}")
    return file


def image_of(entry: Any, folder: Path | None) -> Image:
    if isinstance(entry, Pillow.Image):
        return Image.of(entry)
    file = file_named(entry, folder)
    if file:
        entry = file.read_bytes()
    elif isinstance(entry, str):
        with suppress(ValueError):
            entry = base64.b64decode(entry.partition(",")[2])
    image = Image(entry if isinstance(entry, bytes) else b"")
    _ = image.size  # which refuses anything that is no image
    return image


def with_images(messages: list[Message], images: list[Image]) -> list[Message]:
    """Each goes where a marker or an empty image part is. With none of those, they open the last user's turn."""
    split = [message | {"content": _parts(message["content"])} for message in messages]
    places = [part for message in split for part in message["content"] if part["type"] == "image"]
    if not places:
        places = [{"type": "image"} for _ in images]
        asking = next((message for message in reversed(split) if message["role"] == "user"), split[-1])
        asking["content"][:0] = places
    if len(places) != len(images):
        raise InputError(f"it has {len(images)} images, and its prompt has {len(places)} places for one")
    for place, image in zip(places, images, strict=True):
        place["image"] = image
    return split


def with_own_images(messages: list[Message], folder: Path | None, ignore: bool) -> list[Message]:
    """For messages whose parts hold or name their images themselves."""
    if all(isinstance(message["content"], str) for message in messages):
        return messages
    read = []
    for message in messages:
        content = message["content"]
        if isinstance(content, list) and ignore:
            content = "\n".join(part["text"] for part in content if part["type"] == "text")
        elif isinstance(content, list):
            content = [_with_image(part, folder) if part["type"] == "image" else part for part in content]
        read.append(message | {"content": content})
    return read


def _with_image(part: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    entries = entries_of(part.get("image"))
    if not entries:
        raise InputError(f"its prompt has a place for an image, and no column gives one. {_OR_IGNORE}")
    return {"type": "image", "image": image_of(entries[0], folder)}


def _parts(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return [
            part
            for each in content
            for part in _parts(MARKER if each.get("type") == "image" else each.get("text") or "")
        ]
    pieces = filter(None, re.split(f"({MARKER})", str(content)))
    return [{"type": "image"} if piece == MARKER else {"type": "text", "text": piece} for piece in pieces]
