"""An image's places in a prompt, as ids that differ from image to image.

So whatever shares work between equal ids, the prefix tree above all, shares it between equal images and no others.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL import Image as Pillow

from grpo_lab.core.errors import InputError
from grpo_lab.core.images import Image

INDEX_BITS = 18


@dataclass(frozen=True)
class Shown:
    """An image with the options that it is processed with."""

    image: Image
    options: str  # JSON
    grid: tuple[int, int] | None = field(compare=False)  # rows and columns of tokens, for a model that knows them


class ImageToken(int):
    """Negative, so that it is no token of any vocabulary."""

    shown: Shown
    index: int


class ImageEncoder:
    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.placeholder: int = processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))
        self._layouts: dict[tuple[tuple[int, int], str], tuple[list[int], tuple[int, int] | None]] = {}

    def process(self, pixels: Pillow.Image, options: str) -> Any:
        text = str(self.processor.image_token)
        try:
            return self.processor(
                text=[text],
                images=[[pixels]],
                add_special_tokens=False,
                return_tensors="pt",
                images_kwargs=json.loads(options),
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"The model's processor refuses an image or env.image_options: {error}") from None

    def expand(self, ids: list[int], images: list[Image], options: Mapping[str, Any]) -> list[int]:
        """Each placeholder becomes its image's tokens, with whatever the model puts around them."""
        if ids.count(self.placeholder) != len(images):
            token = self.processor.image_token
            raise InputError(f"A prompt has {len(images)} images, and {token} {ids.count(self.placeholder)} times.")
        waiting, settings = iter(images), json.dumps(options, sort_keys=True)
        parts = (self._tokens(next(waiting), settings) if token == self.placeholder else [token] for token in ids)
        return [token for part in parts for token in part]

    def _tokens(self, image: Image, options: str) -> list[int]:
        if (image.size, options) not in self._layouts:  # which depends on the size alone
            processed = self.process(Pillow.new("RGB", image.size, "white"), options)
            grid = processed.get("image_grid_thw")
            merged = (
                None if grid is None else tuple((grid[0, 1:] // self.processor.image_processor.merge_size).tolist())
            )
            self._layouts[image.size, options] = processed["input_ids"][0].tolist(), merged
        layout, grid = self._layouts[image.size, options]
        shown, ids, index = Shown(image, options, grid), [], 0
        key = int(hashlib.sha256(f"{image.digest}{options}".encode()).hexdigest()[:11], 16)
        for token in layout:
            if token == self.placeholder:
                token = ImageToken(-1 - (key << INDEX_BITS | index))
                token.shown, token.index, index = shown, index, index + 1
            ids.append(token)
        return ids
