"""A vision-language model's frozen tower, and the inputs that its language model needs for a prefix tree."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo_lab.models.devices import total_memory
from grpo_lab.models.fast.prefix_tree import Ints, PrefixTree
from grpo_lab.models.image_tokens import ImageEncoder, ImageToken, Shown

MEMORY_SHARE = 0.05  # for the features of recent images
TOWER_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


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
            originals = {int(token): token for row in tree.rows for token in row if isinstance(token, ImageToken)}
            runs = groupby((originals[token] for token in tokens[tokens < 0].tolist()), lambda token: token.shown)
            features = torch.cat([self._features_of(shown)[:, [t.index for t in run]] for shown, run in runs], dim=1)
            mask = torch.from_numpy(tokens < 0).to(device)
            inputs["inputs_embeds"] = embeds.masked_scatter(mask[:, None], features[0])[None]
            if len(features) > 1:  # Qwen3-VL adds the others to its first layers' outputs
                inputs |= {"visual_pos_masks": mask[None], "deepstack_visual_embeds": list(features[1:])}
        return inputs

    @torch.no_grad()
    def _features_of(self, shown: Shown) -> Tensor:
        """[kinds, tokens, hidden]."""
        key = (shown.image.digest, shown.options)
        with self._lock:
            if key not in self._features:
                processed = self.encoder.process(shown.image.pixels(), shown.options).to(self.model.device)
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
    for grid, run in groupby(row, lambda token: token.shown.grid if isinstance(token, ImageToken) else None):
        places = np.arange(len(list(run)))
        parts.append(start + np.stack([0 * places, *np.divmod(places, grid[1])] if grid else [places] * 3))
        start += max(grid) if grid else len(places)
    return np.concatenate(parts, axis=1)
