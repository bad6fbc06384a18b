"""Exports, against the plain libraries and the trained policy."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from engine.config_files import load_config, without_local_paths
from engine.errors import WorkError
from engine.hub import export
from engine.hub.example_prompt import example_prompt
from engine.hub.export import export_run
from engine.hub.exporter import export_to_folder
from engine.hub.snippet import prompt_code
from engine.models.adapters import with_adapter
from engine.models.encoding import Encoder
from engine.models.loading import load_base, load_for_run
from tests.spaces import exports_here  # noqa: F401
from tests.tiny import END_OF_TURN, TEMPLATE, dataset_config, make_tokenizer, tiny_config, train_here, write_questions
from tests.tiny_vision import save_vision_model, write_verl

IDS = torch.arange(3, 43)[None]
PRINT_LOGITS = """
import sys, torch
assert not {"engine", "peft"} & sys.modules.keys()
torch.save(model.float()(torch.arange(3, 43)[None]).logits, "logits.pt")
"""


def code_in(folder, language="python"):
    blocks = MarkdownIt().parse((folder / "README.md").read_text(encoding="utf-8"))
    (code,) = (block.content for block in blocks if block.info == language)
    return code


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
    real = export._edit_json

    def lose_the_update(path, changes):
        if (weights := path.with_name("adapter_model.safetensors")).exists():
            save_file(load_file(run.start_adapter / weights.name), weights)
        real(path, changes)

    monkeypatch.setattr(export, "_edit_json", lose_the_update)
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
