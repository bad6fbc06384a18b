"""Images for a vision-language model: their tokens in a prompt, the frozen tower, and the language model's inputs.

An image's token ids differ from image to image. So whatever shares work between equal ids, the prefix tree above all,
shares it between equal images and no others.
"""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from PIL import Image as Pillow
from torch import Tensor
from transformers import PreTrainedModel

from grpo_lab.core.errors import InputError
from grpo_lab.core.images import Image
from grpo_lab.models.devices import total_memory
from grpo_lab.models.fast.prefix_tree import Ints, PrefixTree

INDEX_BITS = 18
MEMORY_SHARE = 0.05  # for the features of recent images
TOWER_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


@dataclass(frozen=True)
class ImageInput:
    """An image with the options that it is processed with."""

    image: Image
    options: str  # JSON
    grid: tuple[int, int] | None = field(compare=False)  # rows and columns of tokens, for a model that knows them


class ImageToken(int):
    """Negative, so that it is no token of any vocabulary."""

    source: ImageInput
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
        expanded = []
        for token in ids:
            expanded += self._tokens(next(waiting), settings) if token == self.placeholder else [token]
        return expanded

    def _tokens(self, image: Image, options: str) -> list[int]:
        if (image.size, options) not in self._layouts:  # which depends on the size alone
            processed = self.process(Pillow.new("RGB", image.size, "white"), options)
            grid = processed.get("image_grid_thw")
            if grid is not None:
                grid = tuple((grid[0, 1:] // self.processor.image_processor.merge_size).tolist())
            self._layouts[image.size, options] = processed["input_ids"][0].tolist(), grid
        layout, grid = self._layouts[image.size, options]
        source, ids, index = ImageInput(image, options, grid), [], 0
        key = int(hashlib.sha256(f"{image.digest}{options}".encode()).hexdigest()[:11], 16)
        for token in layout:
            if token == self.placeholder:
                token = ImageToken(-1 - (key << INDEX_BITS | index))
                token.source, token.index, index = source, index, index + 1
            ids.append(token)
        return ids


class Vision:
    """One serves a base model and all its adapters, so an image goes through the tower once for them all."""

    def __init__(self, model: PreTrainedModel, encoder: ImageEncoder) -> None:
        self.model, self.encoder = model, encoder
        self._features: OrderedDict[tuple[str, str], Tensor] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def inputs(self, embed: torch.nn.Module, tree: PrefixTree, nodes: Ints) -> dict[str, Any]:
        device, tokens = self.model.device, tree.tokens[nodes]
        embeds = embed(torch.from_numpy(tokens.clip(min=0)).to(device))
        by_node = np.zeros((3, len(tree.tokens)), dtype=np.int64)
        for row, path in zip(tree.rows, tree.paths, strict=True):
            by_node[:, path] = positions_of(row)
        positions = torch.from_numpy(by_node[:, None, nodes]).to(device)
        has_grid = hasattr(self.model.base_model, "get_rope_index")
        inputs = {"inputs_embeds": embeds[None], "position_ids": positions if has_grid else positions[0]}
        if (tokens < 0).any():
            features = self._token_features(tree, tokens[tokens < 0].tolist())
            mask = torch.from_numpy(tokens < 0).to(device)
            inputs["inputs_embeds"] = embeds.masked_scatter(mask[:, None], features[0])[None]
            if len(features) > 1:  # Qwen3-VL adds the others to its first layers' outputs
                inputs |= {"visual_pos_masks": mask[None], "deepstack_visual_embeds": list(features[1:])}
        return inputs

    def _token_features(self, tree: PrefixTree, ids: list[int]) -> Tensor:
        # The tree's arrays have plain numbers. Its rows still have the tokens, which know their images.
        by_id = {int(token): token for token in chain(*tree.rows) if isinstance(token, ImageToken)}
        parts = []
        for source, run in groupby((by_id[each] for each in ids), attrgetter("source")):
            parts.append(self._features_of(source)[:, [token.index for token in run]])
        return torch.cat(parts, dim=1)

    @torch.no_grad()
    def _features_of(self, source: ImageInput) -> Tensor:
        """[kinds, tokens, hidden]."""
        key = (source.image.digest, source.options)
        with self._lock:
            if key not in self._features:
                processed = self.encoder.process(source.image.pixels(), source.options).to(self.model.device)
                given = {name: processed[name] for name in TOWER_INPUTS if name in processed}
                output = self.model.base_model.get_image_features(**given, return_dict=True)
                kinds = [torch.cat(list(output.pooler_output))]
                for deeper in getattr(output, "deepstack_features", None) or []:
                    # Newer releases of transformers split these by image too.
                    kinds.append(deeper if isinstance(deeper, Tensor) else torch.cat(list(deeper)))
                self._features[key] = torch.stack(kinds).to(self.model.dtype)
                self._bytes += self._features[key].nbytes
            self._features.move_to_end(key)
            while self._bytes > MEMORY_SHARE * total_memory(self.model.device) and len(self._features) > 1:
                self._bytes -= self._features.popitem(last=False)[1].nbytes
            return self._features[key]


def positions_of(row: Sequence[int]) -> Ints:
    """[3, tokens]: time, row and column. They differ only within an image that has a grid."""
    parts, start = [], 0
    for grid, run in groupby(row, lambda token: token.source.grid if isinstance(token, ImageToken) else None):
        places = np.arange(len(list(run)))
        parts.append(start + np.stack([0 * places, *np.divmod(places, grid[1])] if grid else [places] * 3))
        start += max(grid) if grid else len(places)
    return np.concatenate(parts, axis=1)
