"""The names at the top of the package, as docs/python.md gives them."""

import _thread
import re
import subprocess
import sys
import threading

import pytest

import grpo_lab
from grpo_lab.runs.migrations import with_new_imports
from tests.support.paths import ROOT
from tests.support.runs import wait_until
from tests.support.tiny import tiny_config, write_questions


def test_importing_the_package_or_the_contract_loads_nothing_heavy():
    program = (
        "import sys, grpo_lab; assert 'pydantic' not in sys.modules\n"
        "from grpo_lab import Environment; assert 'grpo_lab.api' not in sys.modules\n"
        "from grpo_lab import *; assert not {'torch', 'gradio'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_config_comes_from_a_preset_a_file_a_dict_or_another_config(tmp_path):
    data = write_questions(tmp_path / "sums.csv")
    (tmp_path / "run.toml").write_text("model = 'a/b'\n[env]\nname = 'dataset'\npath = 'sums.csv'\n")
    from_file = grpo_lab.load_config(tmp_path / "run.toml", ["train.max_steps=7"])
    tables = {"model": "a/b", "env": {"name": "dataset", "path": data}}
    assert from_file == grpo_lab.load_config(tables, {"train": {"max_steps": 7}})
    assert grpo_lab.load_config(from_file, {"train.epochs": 2}).train.max_steps is None
    with pytest.raises(grpo_lab.LabError, match=r"Did you mean train\.max_steps"):
        grpo_lab.load_config("quickstart", {"train.max_stepz": 1})


@pytest.mark.slow
def test_the_manuals_example_runs(model, store, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)
    small = {"model": model, "warm_start.steps": 0, "train.max_steps": 2, "eval.episodes": 4}
    names = {}
    exec(example.replace('{"train.max_steps": 20}', repr(small)), names)
    run, (out, err) = names["run"], capsys.readouterr()
    assert "on 4 held-out problems" in out and "Loading" in err and run.final_adapter.is_dir()
    assert grpo_lab.open_run(run.id) == grpo_lab.open_run(run.folder) == run
    greedy = grpo_lab.evaluate(run.id, {"eval.greedy": True}, against="base")
    assert (greedy.reference, greedy.settings.greedy) == ("base", True)


@pytest.mark.slow
def test_an_interrupt_stops_the_run_and_training_it_again_goes_on(model, store):
    def interrupt():
        wait_until(lambda: any(run.steps_done() for run in store.runs()))
        _thread.interrupt_main()

    threading.Thread(target=interrupt).start()
    run = grpo_lab.train(tiny_config(model, train__max_steps=10**6), name="Long")
    assert (run.status().state, run.status().name) == ("stopped", "Long")
    steps, settings = run.saved_step() + 1, run.folder / "config.toml"
    settings.write_text(settings.read_text().replace("max_steps = 1000000", f"max_steps = {steps}"))
    assert grpo_lab.train(run).steps_done() == steps


@pytest.mark.slow
def test_a_run_that_fails_raises_its_cause(model, store, tmp_path):
    (tmp_path / "r.py").write_text("def broken(completions, **_):\n    raise ValueError('no luck')\n")
    with pytest.raises(grpo_lab.LabError, match="ValueError: no luck"):
        grpo_lab.train(tiny_config(model), {f"rewards.{tmp_path}/r.py:broken": 1})


def test_the_old_import_fails_with_the_upgrade_step(model, store, tmp_path):
    (tmp_path / "old.py").write_text("from engine.envs.contract import Environment\n")
    with pytest.raises(grpo_lab.LabError, match="from grpo_lab import Environment"):
        grpo_lab.train(tiny_config(model, env__name="python", env__path=str(tmp_path / "old.py")))


def test_a_persons_code_may_have_an_engine_of_its_own(model, cli, tmp_path):
    (tmp_path / "engine.py").write_text("POWER = 0.25\n")
    (tmp_path / "r.py").write_text("import engine\ndef power(completions):\n    return [engine.POWER]\n")
    (tmp_path / "in.jsonl").write_text('{"seed": 1, "completion": "a"}')
    reward = f"rewards.{tmp_path}/r.py:power=1"
    assert '"power": 0.25' in cli("score", "quickstart", tmp_path / "in.jsonl", "--set", reward)


@pytest.mark.parametrize(
    "source",
    [
        "from engine.envs.contract import (\n    Layer,\n    Scores,\n)\nfound = Layer",
        "import engine.envs.contract\nfound = engine.envs.contract.Layer",
        "import engine.envs.contract as api\nfound = api.Layer",
        "from engine.envs import contract\nfound = contract.Layer",
        "from engine.images import Image\nfrom engine.seeds import seeded\nfrom engine.envs.contract import Layer as found",
    ],
)
def test_a_stored_runs_old_imports_are_rewritten_in_any_spelling(source):
    names = {}
    exec(with_new_imports(source.encode()), names)
    assert names["found"] is grpo_lab.Layer


def test_other_code_that_speaks_of_an_engine_is_left_alone():
    source = b"engine = open_engine()\nprint(engine.images, engine.settings)\n"
    assert with_new_imports(source) == source
