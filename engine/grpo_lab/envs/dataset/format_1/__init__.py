"""How runs of format 1 read and split their rows.

Such a run must resume on the prompts that it began with, and be tested on the rows that it held out. So this package
keeps the first release's reading, misreads included. Never change what it gives.
"""

from grpo_lab.envs.dataset.format_1.files import read_rows
from grpo_lab.envs.dataset.format_1.rows import read_examples, split_examples

__all__ = ["read_examples", "read_rows", "split_examples"]
