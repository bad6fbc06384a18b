"""The files that a published run consists of. None holds a path from this machine."""

import json
import shutil
from pathlib import Path

from engine.config_files import to_toml, without_local_paths
from engine.evaluation.stored import stored_evaluation
from engine.hub.card import CONFIG_FILE, CURVES_FILE, write_card
from engine.hub.curves_image import save_curves
from engine.runs.choices import step_named
from engine.runs.curves import charts_of
from engine.runs.run import Run

WEIGHTS = ("adapter_*", "model*.safetensors*", "config.json", "generation_config.json")
# Where a library notes the folder that it loaded from.
PATH_KEYS = ("name_or_path", "tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file")


def export_run(run: Run, folder: Path, repo_id: str, name: str = "trained") -> None:
    """A checkpoint's weights, with the tokenizer, config, curves, metrics and card."""
    step = step_named(run, name)
    checkpoint, config = run.checkpoints()[step], without_local_paths(run.config)

    shutil.copytree(
        run.start_adapter, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*WEIGHTS)
    )  # its tokenizer
    for file in (file for pattern in WEIGHTS for file in checkpoint.glob(pattern)):
        shutil.copy(file, folder)
    if not config.lora.all_weights:
        _edit_json(folder / "adapter_config.json", {"base_model_name_or_path": config.model})
    _edit_json(folder / "tokenizer_config.json", {})

    shutil.copy(run.metrics_log(), folder)
    save_curves(charts_of(run), folder / CURVES_FILE)
    (folder / CONFIG_FILE).write_text(to_toml(config), encoding="utf-8")
    card = write_card(
        config,
        repo_id,
        (run.steps_done("warm_start"), step),
        stored_evaluation(run, name),
        base_is_on_hub=not Path(run.config.model).is_absolute(),
        sees=any(folder.glob("*processor_config.json")),
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def _edit_json(path: Path, changes: dict[str, str]) -> None:
    kept = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in PATH_KEYS}
    path.write_text(json.dumps(kept | changes, indent=2), encoding="utf-8")
