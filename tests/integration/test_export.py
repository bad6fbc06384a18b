"""Exports, against the plain libraries and the trained policy."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

from grpo_lab.config.loading import load_config, without_local_paths
from grpo_lab.core.errors import WorkError
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.hub import model_files
from grpo_lab.hub.curves import PublicCurves
from grpo_lab.hub.example_prompt import example_prompt
from grpo_lab.hub.export import export_run, export_to_folder
from grpo_lab.hub.snippet import prompt_code
from grpo_lab.models.adapters import with_adapter
from grpo_lab.models.encoding import Encoder
from grpo_lab.models.loading import load_base, load_for_run
from grpo_lab.runs.run import Run
from tests.support.cards import IDS, code_in
from tests.support.spaces import exports_here  # noqa: F401
from tests.support.tiny import (
    END_OF_TURN,
    EOS,
    TEMPLATE,
    dataset_config,
    make_tokenizer,
    tiny_config,
    train_here,
    write_questions,
)
from tests.support.tiny_vision import save_vision_model, write_verl

pytestmark = pytest.mark.slow

PRINT_LOGITS = """
import sys, torch
assert not {"engine", "peft"} & sys.modules.keys()
torch.save(model.float()(torch.arange(3, 43)[None]).logits, "logits.pt")
"""


def run_snippet(folder, model):
    """The card names a local model without its path."""
    code = code_in(folder).replace(repr(Path(model).name), repr(model)).replace("'me/mine'", repr(str(folder)))
    exec(code, loaded := {})
    return loaded


def distance(first, second):
    return (first - second).abs().max().item()


def test_a_merged_export_in_a_fresh_process_matches_the_adapter_and_not_the_base(cli, run, rhythm_model, tmp_path):
    printed = cli("export", run.id, tmp_path / "merged", "--merged", "--checkpoint", "2")
    manifest = json.loads((tmp_path / "merged" / "grpo_lab_export.json").read_bytes())
    assert manifest["step"] == 2 and f"is {manifest['fidelity']['logit_error']:.2g} over" in printed
    assert {each.itemsize for each in load_file(tmp_path / "merged" / "model.safetensors").values()} == {2}
    assert not [file for file in (tmp_path / "merged").iterdir() if rhythm_model.encode() in file.read_bytes()]

    subprocess.run([sys.executable, "-c", code_in(tmp_path / "merged") + PRINT_LOGITS], cwd=tmp_path, check=True)
    base, logits = load_base(rhythm_model, "cpu", "fp32"), torch.load(tmp_path / "logits.pt")
    to_trained, to_later = (
        distance(logits, with_adapter(base, run.checkpoints()[n]).model(IDS).logits) for n in (2, 4)
    )
    assert to_trained < to_later / 4 and to_trained < distance(logits, base.model(IDS).logits) / 20


def test_an_export_reports_its_stages_and_an_unexpected_error_with_its_traceback(run, tmp_path):
    damaged = Run(shutil.copytree(run.folder, tmp_path / "runs" / run.id))
    (damaged.checkpoints()[2] / "adapter_model.safetensors").unlink()
    (damaged.checkpoints()[2] / "adapter_model.safetensors").symlink_to(tmp_path / "nowhere")
    stages = []
    with pytest.raises(WorkError, match=r"(?s)adapter_model.*in write_weights"):
        export_to_folder(damaged, tmp_path / "out", "2", report=stages.append)
    assert stages == ["Writing and checking the weights of step 2"] and not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("merged", [False, True])
def test_a_small_update_over_4_bits_survives_and_its_error_is_reported(merged, model, store, spaces_env, tmp_path):
    config = tiny_config(model, env__name="spaces", quantization="4bit", train__learning_rate=2e-5, train__max_steps=2)
    run = train_here(store, config)
    manifest = export_run(run, tmp_path / "out", "me/mine", merged=merged)
    base = load_for_run(run)
    trained = with_adapter(base, run.final_adapter).model(IDS).logits
    loaded = run_snippet(tmp_path / "out", model)["model"]
    assert distance(loaded(IDS).logits, trained) < distance(base.model(IDS).logits, trained) / 8
    assert manifest.summary() in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    if merged:
        assert not hasattr(loaded.config, "quantization_config") and loaded.dtype.itemsize >= 2
        assert manifest.too_coarse["bfloat16"] > 10 * manifest.fidelity.logit_error
        assert "would lose too much" in manifest.summary()


def test_all_weights_export_as_trained_or_in_16_bits(model, store, spaces_env, tmp_path):
    run = train_here(store, tiny_config(model, env__name="spaces", lora__all_weights=True, train__max_steps=2))
    trained = AutoModelForCausalLM.from_pretrained(run.final_adapter)
    for merged, size in ((False, 4), (True, 2)):
        export_run(run, tmp_path / str(size), "me/mine", merged=merged)
        loaded = run_snippet(tmp_path / str(size), model)["model"]
        assert loaded.dtype.itemsize == size
        torch.testing.assert_close(
            loaded.state_dict(), {k: v.to(loaded.dtype) for k, v in trained.state_dict().items()}
        )


def test_a_vision_run_merges(store, tmp_path):
    model, data = save_vision_model(tmp_path / "seeing", "qwen3_vl"), str(write_verl(tmp_path / "t.parquet"))
    run = train_here(store, tiny_config(model, env__name="fs-grpo", env__path=data, warm_start__steps=2))
    export_run(run, tmp_path / "out", "me/mine", merged=True)
    loaded, base = run_snippet(tmp_path / "out", model), load_base(model, "cpu", "fp32")
    logits, inputs = loaded["model"].float()(**loaded["inputs"]).logits, loaded["inputs"]
    trained = with_adapter(base, run.final_adapter).model(**inputs).logits
    assert "pixel_values" in inputs and distance(logits, trained) < distance(base.model(**inputs).logits, trained) / 8


def test_an_export_that_is_not_the_trained_model_is_refused(run, exports_here, tmp_path, monkeypatch):  # noqa: F811
    real = model_files._edit_json

    def lose_the_update(path, changes):
        if (weights := path.with_name("adapter_model.safetensors")).exists():
            save_file(load_file(run.start_adapter / weights.name), weights)
        real(path, changes)

    monkeypatch.setattr(model_files, "_edit_json", lose_the_update)
    with pytest.raises(WorkError, match="not the trained model"):
        export_to_folder(run, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_the_card_has_the_prompt_settings_and_a_config_that_repeats_the_run(model, store, tmp_path):
    system = "Be brief.\n```\n<script>''' \\"
    settings = {"env__system_prompt": system, "env__prompt_template": "Q: {question}", "sampling__top_k": 7}
    data = write_questions(tmp_path / "sums.csv")
    run = train_here(store, dataset_config(model, data, **settings, train__max_steps=1))
    export_run(run, out := tmp_path / "out", "me/mine")
    assert [each["content"] for each in run_snippet(out, model)["messages"]] == [system, "Q: {question}"]
    assert "top_k=7" in code_in(out) and code_in(out, "sh") == "grpo-lab train grpo_lab_config.toml\n"
    assert tomllib.loads(code_in(out, "toml")) == tomllib.loads((out / "grpo_lab_config.toml").read_text())
    assert without_local_paths(load_config(str(out / "grpo_lab_config.toml"))) == without_local_paths(run.config)


@pytest.mark.parametrize(
    ("template", "settings"),
    [
        (TEMPLATE, {}),
        (None, {}),
        (TEMPLATE.removeprefix("{{ bos_token }}"), {}),
        (TEMPLATE, {"env__raw_prompt": True}),
        (TEMPLATE, {"env__tools": [{"name": "add"}]}),
        (TEMPLATE + "{{ enable_thinking }}", {"env__thinking": "off", "env__chat_template_kwargs": {"a) or (b": 1}}),
    ],
)
def test_the_cards_prompt_has_the_tokens_of_training(template, settings, model, tmp_path):
    config, tokenizer = dataset_config(model, tmp_path / "a.csv", **settings), make_tokenizer(template)
    encoder = Encoder(tokenizer, frozenset([END_OF_TURN])).with_template(config.env.template_arguments)
    prompt = example_prompt(config, with_image=False)
    exec(prompt_code(encoder, prompt), names := {"tokenizer": tokenizer})
    assert names["inputs"]["input_ids"].tolist() == [encoder.encode_prompt(prompt)]


def test_an_export_that_cannot_start_says_why_and_touches_nothing(cli, run, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "README.md").write_text("Mine")
    assert "not empty" in cli("export", run.id, tmp_path / "mine", code=2)
    assert "cannot be used as a folder" in cli("export", run.id, tmp_path / "mine" / "README.md", code=2)
    assert "Choose from: trained" in cli("export", run.id, tmp_path / "new", "--checkpoint", "3", code=2)
    assert (tmp_path / "mine" / "README.md").read_text() == "Mine" and not (tmp_path / "new").exists()


def test_no_cell_of_the_data_is_in_an_export(model, store, tmp_path, monkeypatch):
    columns = ["question", "answer", "demonstration", "kind", "customer", "notes"]
    rows = [
        [f"qzx question {n}", "qzx@answer.example", f"qzx shown {n}", f"qzx kind {n % 2}", f"qzx firm {n}", "qzx note"]
        for n in range(30)
    ]
    data = tmp_path / "rows.csv"
    data.write_text("\n".join(",".join(row) for row in [columns, *rows]))
    settings = {"env__task_column": "kind", "env__group_column": "customer", "warm_start__steps": 1}
    run = train_here(store, dataset_config(model, data, **settings, train__max_steps=2, eval__episodes=4))
    assert stored_evaluation(run).policies["constant"].reply and "qzx kind" in run.metrics_log().read_text()

    drawn, save = [], Figure.savefig

    def save_and_read(figure, *arguments, **options):
        drawn.extend(text.get_text() for text in figure.findobj(Text))
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", save_and_read)
    for merged in (False, True):
        export_run(run, out := tmp_path / str(merged), "me/mine", merged=merged)
        assert not [file.name for file in out.iterdir() if b"qzx " in file.read_bytes() or b"qzx@" in file.read_bytes()]
        assert "\n| constant | " in (out / "README.md").read_text(encoding="utf-8")
    assert "task 1" in drawn and not [text for text in drawn if "qzx" in text]
    assert "commonest_hash" not in (out / "metrics.jsonl").read_text()


def test_an_environments_curves_keep_only_the_names_in_its_code(run, tmp_path):
    (tmp_path / "mine.py").write_text("NAMES = ['Solved/share', 'By customer']")
    vars(run)["config"] = tiny_config(run.config.model, env__name="python", env__path=str(tmp_path / "mine.py"))
    record = {"step": 1, "curves/Solved/share": 1, "curves/By customer/qzx": 2, "curves/qzx/share": 3}
    run.metrics_log().write_text(json.dumps(record) + "\n")
    PublicCurves(run).write_metrics(tmp_path / "metrics.jsonl")
    names = list(json.loads((tmp_path / "metrics.jsonl").read_bytes()))
    assert names == ["step", "curves/Solved/share", "curves/By customer/curve 1", "curves/Chart 1/share"]


@pytest.mark.parametrize(("all_weights", "merged"), [(False, False), (False, True), (True, False), (True, True)])
def test_an_export_stops_where_training_did(all_weights, merged, model, store, spaces_env, tmp_path):
    """The checkpoint knows only </s>, and the tokenizer only the token that ends a turn."""
    base = Path(shutil.copytree(model, tmp_path / "base"))
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS, "min_new_tokens": 5, "top_p": 0.5}))
    tokenizer = make_tokenizer()
    tokenizer.eos_token = "<|end|>"
    tokenizer.save_pretrained(base)
    run = train_here(
        store, tiny_config(str(base), env__name="spaces", lora__all_weights=all_weights, train__max_steps=1)
    )
    export_run(run, out := tmp_path / "out", "me/mine", merged=merged)
    assert GenerationConfig.from_pretrained(out).eos_token_id == [EOS, END_OF_TURN]
    assert AutoTokenizer.from_pretrained(out).eos_token_id == END_OF_TURN
    if merged or all_weights:
        loaded = AutoModelForCausalLM.from_pretrained(out)
        for token in (EOS, END_OF_TURN):
            reply = loaded.generate(IDS, max_new_tokens=8, sequence_bias={(token,): 1000.0})[0, IDS.shape[1] :]
            assert reply.tolist() == [token]
        assert loaded.config.eos_token_id == END_OF_TURN


def stored_in(model, folder, **settings):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    options = {"quantization_config": BitsAndBytesConfig(**settings), "device_map": "cpu", "dtype": "bfloat16"}
    AutoModelForCausalLM.from_pretrained(model, **options).save_pretrained(folder)
    return str(folder)


def stored_in_fp8(model, folder):
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 0.01)
        weights[name] = (weights[name] * 100).to(torch.float8_e4m3fn)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    model_files._edit_json(folder / "config.json", {"quantization_config": settings})
    return str(folder)


@pytest.mark.parametrize("kind", ["4 bits", "fp8"])
def test_a_quantised_checkpoint_exports_and_merges(kind, model, store, spaces_env, tmp_path):
    four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
    folder = tmp_path / "stored"
    stored = stored_in_fp8(model, folder) if kind == "fp8" else stored_in(model, folder, load_in_4bit=True, **four_bits)
    run = train_here(store, tiny_config(stored, env__name="spaces", train__learning_rate=1e-4, train__max_steps=2))
    base = load_for_run(run)
    trained = with_adapter(base, run.final_adapter).model(IDS).logits
    assert export_run(run, tmp_path / "adapter", "me/mine").fidelity.logit_error < 1e-3
    export_run(run, tmp_path / "merged", "me/mine", merged=True)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype="float32")
    assert not hasattr(merged.config, "quantization_config")
    assert distance(merged(IDS).logits, trained) < distance(base.model(IDS).logits, trained) / 8


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, {}, "stored quantised (gptq)"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, {}, "8 bits"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, {"lora__all_weights": True}, "Use LoRA"),
    ],
)
def test_a_checkpoint_that_could_not_merge_is_refused_before_training(
    settings, changes, message, model, store, tmp_path
):
    base = Path(shutil.copytree(model, tmp_path / "base"))
    model_files._edit_json(base / "config.json", {"quantization_config": settings})
    run = train_here(store, tiny_config(str(base), **changes))
    assert message in run.status().failure.cause and not run.has_begun
