"""The model card."""

import re

from huggingface_hub import ModelCardData

from engine.config import RunConfig
from engine.evaluation.result import Evaluation

CONFIG_FILE = "grpo_lab_config.toml"
CURVES_FILE = "curves.png"


def write_card(
    config: RunConfig,
    repo_id: str,
    steps: tuple[int, int],
    evaluation: Evaluation | None,
    base_is_on_hub: bool,
    sees: bool,
) -> str:
    """`config` must already be free of local paths. `steps` are the warm start's and GRPO's."""
    warm_steps, step = steps
    metadata = ModelCardData(
        base_model=config.model if base_is_on_hub else None,
        library_name="transformers" if config.lora.all_weights else "peft",
        pipeline_tag="image-text-to-text" if sees else "text-generation",
        tags=["grpo", "trl", "grpo-lab", config.env.name],
    )
    origins = [
        *([f"from the adapter {as_text(config.adapter)}"] if config.adapter else []),
        *([f"after {warm_steps} supervised warm-start steps"] if warm_steps else []),
    ]
    what = "Retrained weights of" if config.lora.all_weights else "A PEFT adapter for"
    local = "" if base_is_on_hub else " (a local folder, not published here)"
    weights = ", ".join(f"{as_text(name)} × {weight:g}" for name, weight in config.weights.items())
    return f"""---
{metadata.to_yaml()}
---

# {as_text(repo_id)}

{what} {as_text(config.model)}{local}, trained with GRPO Lab for {step} GRPO steps on the
{config.env.name} environment{"".join(f", {origin}" for origin in origins)}. The reward is {weights}.

## Evaluation

{_evaluation(evaluation) if evaluation else "This checkpoint has not been evaluated."}

## Training

![Training curves]({CURVES_FILE})

`metrics.jsonl` has every step. To repeat the run: `grpo-lab train {CONFIG_FILE}`, beside any data and code
files that it names, which are not published.

## Use

```python
{_snippet(config, repo_id, sees)}
```
"""


def _snippet(config: RunConfig, repo_id: str, sees: bool) -> str:
    kind, reader = ("AutoModelForImageTextToText", "Processor") if sees else ("AutoModelForCausalLM", "Tokenizer")
    imports, loading = (
        [f"from transformers import {kind}, Auto{reader}"],
        [f"model = {kind}.from_pretrained({repo_id!r})"],
    )
    if not config.lora.all_weights:
        imports.insert(0, "from peft import PeftModel")
        loading = [
            f"base = {kind}.from_pretrained({config.model!r})",
            f"model = PeftModel.from_pretrained(base, {repo_id!r})",
        ]
    return "\n".join([*imports, "", *loading, f"{reader.lower()} = Auto{reader}.from_pretrained({repo_id!r})"])


def _evaluation(evaluation: Evaluation) -> str:
    header, *rows = ([as_text(cell) for cell in row] for row in evaluation.table())
    table = "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
    credits = "\n".join(f"- {as_text(name)}: {gain}" for name, gain in evaluation.credits().items())
    return f"{evaluation.verdict()}\n\n{table}\n\n{credits}\n\n{evaluation.method()}"


def as_text(text: str) -> str:
    """Markdown that shows `text` as written, on one line."""
    special = r"[\\`*<>|&$~!]|(?<!\w)_|_(?!\w)|\](?=[(\[:])|:(?=//)"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
