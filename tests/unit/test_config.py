import subprocess
import sys
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_lab.config.loading import flatten, load_config, preset_names, to_toml
from grpo_lab.config.run_config import parse_config
from grpo_lab.config.validation import check_sources, validate_config
from grpo_lab.core import hardware
from grpo_lab.core.errors import ConfigError, InputError
from tests.support.paths import ROOT

KEYS = list(flatten(load_config("quickstart").model_dump()))


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_parses_and_survives_being_stored(name):
    config = load_config(name)
    assert parse_config(tomllib.loads(to_toml(config))) == config


@pytest.mark.parametrize(
    ("override", "key", "message"),
    [
        ("train.learning_rat=1", "train.learning_rat", "Did you mean train.learning_rate?"),
        ("train.temperature=1", "train.temperature", "Did you mean sampling.temperature?"),
        ("env.hint_fractoin=1", "env.hint_fractoin", "Did you mean env.hint_fraction?"),
        ("env.name=rythm", "env.name", "Did you mean rhythm?"),
        ("env.hint_fraction=2", "env.hint_fraction", "less than or equal to 1"),
        ("rewards.env_rewards=1", "rewards.env_rewards", "Did you mean env_reward?"),
        ("rewards.env_reward=nan", "rewards.env_reward", "finite"),
        ("sampling.num_generations=1", "sampling.num_generations", "greater than or equal to 2"),
        ("train.max_steps=2.5", "train.max_steps", "integer"),
        ("train.beta=true", "train.beta", "true or false"),
        ("train.loss_type=ppo", "train.loss_type", "'dapo'"),
        ("eval.episodes=1", "eval.episodes", "at least 2"),
        ("model=", "model", "needs a value"),
        ("model=./nowhere", "model", "no folder"),
        ("model=not a model", "model", "neither a folder nor a Hub id"),
        ("adapter=.", "adapter", "no adapter_config.json"),
    ],
)
def test_a_bad_setting_is_named(override, key, message):
    with pytest.raises(ConfigError) as caught:
        check_sources(load_config("quickstart", [override]))
    assert list(caught.value.problems) == [key] and message in caught.value.problems[key]


@given(
    st.sampled_from([*KEYS, "train", "env", "rewards", "model.x"]),
    st.text(max_size=8) | st.sampled_from(["[1]", "{a=1}", "-1", "1e400", "1979-05-27"]),
)
def test_any_override_is_refused_cleanly_or_can_be_stored(key, value):
    try:
        config = load_config("quickstart", [f"{key}={value}"])
        check_sources(config)
    except InputError:
        return
    assert parse_config(tomllib.loads(to_toml(config))) == config


def test_one_weight_changes_and_the_others_keep_their_defaults():
    weights = load_config("quickstart", ["rewards.env_reward=2"]).rewards
    assert weights == {"format_valid": 0.05, "action_legal": 0.05, "env_reward": 2.0, "belief_accuracy": 3.0}
    with pytest.raises(ConfigError, match="nothing to learn"):
        validate_config(load_config("quickstart", [f"rewards.{name}=0" for name in weights]))


def test_epochs_replace_a_presets_steps():
    assert load_config("quickstart", ["train.epochs=0.5", "train.prompts_per_step=7"]).train.steps(100) == 8
    with pytest.raises(ConfigError, match="not both"):
        load_config("quickstart", ["train.epochs=1", "train.max_steps=5"])


def test_a_file_from_notepad_has_paths_relative_to_itself(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "run.toml").write_bytes(b'\xef\xbb\xbfmodel = "weights"\r\n\r\n[env]\r\nname = "rhythm"\r\n')
    assert load_config(str(tmp_path / "run.toml")).model == str(tmp_path / "weights")


@pytest.mark.parametrize(("gigabytes", "preset"), [(None, "quickstart"), (8, "quickstart"), (24, "rhythm")])
def test_the_suggested_preset_follows_the_hardware(gigabytes, preset, monkeypatch):
    monkeypatch.setattr(hardware, "find_gpu", lambda: gigabytes and hardware.Gpu("card", gigabytes * 2**30))
    assert hardware.suggested_preset() == preset


@pytest.mark.slow
def test_the_web_server_and_commands_import_no_torch_and_the_engine_no_gradio():
    for modules, unwanted in (
        ("grpo_lab_ui.web.server, grpo_lab_ui.cli.commands, grpo_lab.hub.push", "torch"),
        ("grpo_lab.training.pipeline, grpo_lab.inference.server", "gradio"),
    ):
        subprocess.run(
            [sys.executable, "-c", f"import sys, {modules}; assert {unwanted!r} not in sys.modules"],
            check=True,
        )


def test_garbage_is_still_collected_after_later_imports():
    program = """
import gc, weakref
from grpo_lab.core.importing import importing
with importing("wave"):
    import wave
class Model: ...
model = Model()
model.cycle, alive = model, weakref.ref(model)
with importing("wave"):
    import wave
del model
gc.collect()
assert gc.isenabled() and gc.get_freeze_count() and alive() is None
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_documented_settings_are_the_defaults_and_all_of_them():
    page = (ROOT / "docs" / "configuration.md").read_text()
    documented = tomllib.loads(page.split("```toml")[1].split("```")[0])
    defaults = parse_config({"model": documented["model"], "env": {"name": "rhythm"}})
    assert parse_config(documented) == defaults
    for section in ("sampling", "warm_start", "train", "lora", "eval"):
        assert documented[section].keys() == getattr(defaults, section).model_dump(exclude_none=True).keys()
