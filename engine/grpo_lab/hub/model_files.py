"""Writing the files of an exported model. None holds a path from this machine. This imports torch."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from grpo_lab.config.loading import to_toml, without_local_paths
from grpo_lab.core.errors import WorkError
from grpo_lab.evaluation.result import Evaluation
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.hub.card import CONFIG_FILE, CURVES_FILE, write_card
from grpo_lab.hub.curves import PublicCurves, save_curves
from grpo_lab.hub.example_prompt import example_prompt
from grpo_lab.hub.manifest import MANIFEST_FILE, Fidelity, Manifest
from grpo_lab.hub.reloading import Probe, load_plainly
from grpo_lab.hub.snippet import Base, loading_code, prompt_code, sampling_code
from grpo_lab.models.encoding import Encoder
from grpo_lab.models.loading import generation_settings
from grpo_lab.models.quantization import dequantised
from grpo_lab.runs.choices import trained_steps
from grpo_lab.runs.run import Run

MODEL_WEIGHTS = "model*.safetensors*"
WEIGHTS = ("adapter_*", MODEL_WEIGHTS, "config.json", "generation_config.json")
# Where a library notes the folder that it loaded from.
PATH_KEYS = ("name_or_path", "tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file")
# bf16 keeps 8 bits of a weight, which rounds a small update away, and fp16 keeps 11 but can overflow.
MERGED_TYPES = ("bfloat16", "float16", "float32")
Saved = tuple[str, Fidelity, dict[str, float | None]]  # the type, its fidelity, and the types that were too coarse


def write_weights(run: Run, step: int, folder: Path, merged: bool) -> tuple[Manifest, Probe]:
    """With the tokenizer. They are loaded again, and must give the trained model's logits."""
    with tempfile.TemporaryDirectory() as scratch:
        weights = Path(scratch) / "weights"  # a copy, as a run in progress may prune the checkpoint
        shutil.copytree(run.weights_at(step), weights, ignore=shutil.ignore_patterns("*.pt", "*.pth"))
        probe = Probe(run, step, weights)
        folder.mkdir(parents=True, exist_ok=True)
        probe.encoder.save(folder)
        _edit_json(folder / "tokenizer_config.json", {})
        save = _save_merged if merged else _save_as_trained
        dtype, fidelity, too_coarse = save(probe, weights, run, folder)
        _stop_as_in_training(probe.encoder, folder)
    if not fidelity.is_faithful:
        raise WorkError(f"The export is not the trained model, so nothing was kept: {fidelity}.")
    manifest = Manifest(run=run.id, step=step, merged=merged, dtype=dtype, fidelity=fidelity, too_coarse=too_coarse)
    return manifest, probe


def write_description(run: Run, folder: Path, repo_id: str, manifest: Manifest, probe: Probe) -> None:
    """The card, the config, the manifest, the metrics and the curves."""
    config, encoder = without_local_paths(run.config), probe.encoder
    base = None if manifest.merged or config.lora.all_weights else probe.base._replace(name=config.model)
    code = [
        loading_code(encoder, repo_id, base),
        prompt_code(encoder, example_prompt(run.config, probe.has_image)),
        sampling_code(encoder, config),
    ]
    evaluation = _evaluation_of(run, manifest.step)
    card = write_card(run, repo_id, manifest, evaluation, "\n\n".join(code), sees=encoder.images is not None)
    texts = {"README.md": card, CONFIG_FILE: to_toml(config), MANIFEST_FILE: manifest.model_dump_json(indent=2)}
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    public = PublicCurves(run)
    public.write_metrics(folder / run.metrics_log().name)
    save_curves(public.charts(), folder / CURVES_FILE)


def _stop_as_in_training(encoder: Encoder, folder: Path) -> None:
    """Training stops at the tokenizer's end token and at the checkpoint's. Most loaders read only one file of them."""
    settings = generation_settings(encoder)
    settings.pad_token_id = encoder.tokenizer.pad_token_id
    settings.save_pretrained(folder)
    if not (folder / "config.json").exists():
        return
    config = json.loads((folder / "config.json").read_bytes())
    text_config, end_of_turn = config.get("text_config", config), encoder.encode_reply("")[-1]
    declared = text_config.get("eos_token_id")
    if end_of_turn not in (declared if isinstance(declared, list) else [declared]):
        text_config["eos_token_id"] = end_of_turn
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def _save_as_trained(probe: Probe, weights: Path, run: Run, folder: Path) -> Saved:
    for pattern in WEIGHTS:
        for file in weights.glob(pattern):
            shutil.copyfile(file, folder / file.name)
    base = None if run.config.lora.all_weights else probe.base
    if base:
        origin = {"base_model_name_or_path": without_local_paths(run.config).model, "revision": base.revision}
        _edit_json(folder / "adapter_config.json", origin)
    return "float32", probe.fidelity_of(str(folder), base), {}


def _save_merged(probe: Probe, weights: Path, run: Run, folder: Path) -> Saved:
    """In the smallest type that keeps the training."""
    too_coarse: dict[str, float | None] = {}
    for dtype in MERGED_TYPES:
        for earlier in folder.glob(MODEL_WEIGHTS):
            earlier.unlink()
        _merged(probe, weights, run).to(getattr(torch, dtype)).save_pretrained(folder)
        fidelity = probe.fidelity_of(str(folder), None)
        if not fidelity.is_faithful:
            too_coarse[dtype] = fidelity.logit_error
        elif dtype == "float16" and probe.overflows(str(folder)):
            too_coarse[dtype] = None
        else:
            break
    for file in folder.glob(MODEL_WEIGHTS):
        shutil.copymode(folder / "config.json", file)  # safetensors writes for its owner alone, and a server may not be
    return dtype, fidelity, too_coarse


def _merged(probe: Probe, weights: Path, run: Run) -> PreTrainedModel:
    """In fp32, so that each weight is rounded once. A 4-bit base gives the values that the adapter was trained on."""
    if run.config.lora.all_weights:
        return load_plainly(probe.encoder, Base(str(weights)), "float32")
    base = load_plainly(probe.encoder, probe.base, "float32")
    if probe.base.stored_quantization or probe.base.quantization == "4bit":
        base = dequantised(base)
    base.generation_config = generation_settings(probe.encoder)  # transformers refuses to save some checkpoints' own
    return PeftModel.from_pretrained(base, str(weights)).merge_and_unload()


def _evaluation_of(run: Run, step: int) -> Evaluation | None:
    """Under any of the checkpoint's names."""
    for name, named_step in trained_steps(run).items():
        evaluation = stored_evaluation(run, name) if named_step == step else None
        if evaluation:
            return evaluation
    return None


def _edit_json(path: Path, changes: dict[str, str | None]) -> None:
    kept = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in PATH_KEYS}
    path.write_text(json.dumps(kept | changes, indent=2), encoding="utf-8")
