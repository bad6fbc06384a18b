"""Reading an export's card."""

import torch
from markdown_it import MarkdownIt

from tests.support.spaces import exports_here  # noqa: F401

IDS = torch.arange(3, 43)[None]


def code_in(folder, language="python"):
    blocks = MarkdownIt().parse((folder / "README.md").read_text(encoding="utf-8"))
    (code,) = (block.content for block in blocks if block.info == language)
    return code
