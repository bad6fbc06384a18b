"""The model card."""

import re
from pathlib import Path

from huggingface_hub import ModelCardData

from grpo_lab.config.loading import to_toml, without_local_paths
from grpo_lab.evaluation.bars import text_chart
from grpo_lab.evaluation.result import Evaluation
from grpo_lab.hub.manifest import Manifest
from grpo_lab.runs.provenance import provenance_of
from grpo_lab.runs.run import Run

CONFIG_FILE = "grpo_lab_config.toml"
CURVES_FILE = "curves.png"


def write_card(run: Run, repo_id: str, manifest: Manifest, evaluation: Evaluation | None, code: str, sees: bool) -> str:
    config, base_is_on_hub = without_local_paths(run.config), not Path(run.config.model).is_absolute()
    is_adapter = not (manifest.merged or config.lora.all_weights)
    metadata = ModelCardData(
        base_model=config.model if base_is_on_hub else None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="image-text-to-text" if sees else "text-generation",
        tags=["grpo" if manifest.step else "sft", "trl", "grpo-lab", config.env.name],
    )
    phases = []
    if run.steps_done("warm_start"):
        phases.append(f"{run.steps_done('warm_start')} supervised warm-start steps")
    if manifest.step or not phases:
        phases.append(f"{manifest.step} GRPO steps")
    origin = f", from the adapter {as_text(config.adapter)}" if config.adapter else ""
    whole = "Retrained weights of" if config.lora.all_weights else "An adapter merged into"
    what = "A PEFT adapter for" if is_adapter else whole
    local = "" if base_is_on_hub else " (a local folder, not published here: in the code below, give its path)"
    weights = ", ".join(f"{as_text(name)} × {weight:g}" for name, weight in config.weights.items())
    return f"""---
{metadata.to_yaml()}
---

# {as_text(repo_id)}

{what} {as_text(config.model)}{local}, trained with GRPO Lab for {" and then ".join(phases)} on the
{config.env.name} environment{origin}. The reward is {weights}.

## Evaluation

{_evaluation(evaluation) if evaluation else "This checkpoint has not been evaluated."}

## Use

This has the run's prompt, chat template arguments and sampling settings.

{_fenced(code, "python")}

{manifest.summary()}

## Training

![Training curves]({CURVES_FILE})

`metrics.jsonl` has every step. To repeat the run, put any data and code files that the config names beside it (they
are not published), and run:

```sh
grpo-lab train {CONFIG_FILE}
```

<details><summary>{CONFIG_FILE}</summary>

{_fenced(to_toml(config), "toml")}

</details>

{_provenance(run)}
"""


def _provenance(run: Run) -> str:
    config, provenance = run.config, provenance_of(run)
    lines = []
    if config.model_revision:
        lines.append(f"The base model's revision is {as_text(config.model_revision)}.")
    if config.adapter_revision:
        lines.append(f"The starting adapter's revision is {as_text(config.adapter_revision)}.")
    if provenance.model_files:
        listing = "\n".join(f"{digest}  {name}" for name, digest in provenance.model_files.items())
        lines.append(f"The base model's files, for `sha256sum --check`:\n\n{_fenced(listing, 'text')}")
    if provenance.versions:
        libraries = [f"{name} {' then '.join(versions)}" for name, versions in provenance.versions.items()]
        lines.append(f"Library versions: {as_text(', '.join(libraries))}.")
    return "\n\n".join(lines)


def _fenced(code: str, language: str) -> str:
    """With a fence that no backticks in a prompt can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.strip()}\n{fence}"


def _evaluation(evaluation: Evaluation) -> str:
    # A constant reply is a cell of the person's data, or a model's reply to one.
    policies = {name: score.model_copy(update={"reply": None}) for name, score in evaluation.policies.items()}
    evaluation = evaluation.model_copy(update={"policies": policies})
    chart = _fenced("\n".join(text_chart(evaluation.bars(), evaluation.main_measure)), "text")
    credits = evaluation.credits_table()
    scores = evaluation.labels or evaluation.fields  # their names are cells too, so only the summary is shown
    parts = [
        evaluation.verdict(),
        chart,
        _table(credits) if len(credits) > 1 else "",
        _table(evaluation.table()),
        scores.summary() if scores else "",
        as_text(evaluation.method()),
    ]
    return "\n\n".join(filter(None, parts))


def _table(cells: list[list[str]]) -> str:
    header, *rows = ([as_text(cell) for cell in row] for row in cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def as_text(text: str) -> str:
    """Markdown that shows `text` as written, on one line."""
    special = r"[\\`*<>|&$~!]|(?<!\w)_|_(?!\w)|\](?=[(\[:])|:(?=//)"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
