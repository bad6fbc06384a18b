"""Each `run-format-*.zip` holds real runs. Never make one again: a new format adds a file, and all must open."""

import json
import re
import shutil
from pathlib import Path

import pytest

from grpo_lab.core.files import read_records
from grpo_lab.evaluation.comparison import Comparison
from grpo_lab.evaluation.stored import read_rows, reusable_evaluation, stored_evaluation
from grpo_lab.runs.choices import checkpoint_names
from grpo_lab.runs.curves import charts_of
from grpo_lab.runs.run import FORMAT_VERSION
from tests.support.paths import SUPPORT
from tests.support.runs import resume_here
from tests.support.stand_in_hub import Repo
from tests.support.tiny import task_of


@pytest.fixture
def thaw(store, hub, model):
    hub.repos["org/tiny"] = Repo(False, {file.name: file.read_bytes() for file in Path(model).iterdir()})

    def unpack(name, env="dataset"):
        shutil.unpack_archive(SUPPORT / "frozen_runs" / f"{name}.zip", store.folder)
        (settings,) = store.folder.glob(f"*-{env}-*/config.toml")
        # The stand-in's commit is a hash of the model's files, which hold the libraries' versions.
        pin = f'model_revision = "{hub.repos["org/tiny"].sha}"'
        settings.write_text(re.sub("model_revision = .*", pin, settings.read_text()))
        return store.get(settings.parent.name)

    return unpack


@pytest.fixture
def frozen(thaw):
    return thaw("run-format-1")


def groups_of(run):
    return [group for step, _ in read_records(run.rollouts_log) for group in step["groups"]]


def test_the_format_that_is_written_has_a_frozen_run():
    assert (SUPPORT / "frozen_runs" / f"run-format-{FORMAT_VERSION}.zip").is_file()


def test_a_frozen_run_opens_whole(frozen, cli, tmp_path):
    (listed,) = json.loads(cli("runs", "--json"))
    assert [listed[key] for key in ("name", "state", "model", "env")] == ["Frozen", "finished", "org/tiny", "dataset"]
    assert frozen.config.weights == {"exact_match": 1.0, "brevity": 0.5}
    assert checkpoint_names(frozen) == ["base", "start", "trained", "recommended", "best", "step 4", "step 2"]

    reward, *_, warm_start = charts_of(frozen)
    assert [curve.raw for curve in reward.curves] == [
        pytest.approx([-1.0, -0.55, -0.7875, -0.825]),
        pytest.approx([-0.55, -0.65, -0.6]),
    ]
    assert (reward.marks, warm_start.curves[0].steps) == ([(0.5, "first"), (2.5, "second")], [1, 2])
    totals = [json.loads(line)["total"] for line in cli("rollouts", frozen.id, "--step", 3).splitlines()]
    assert sum(totals) / 4 == pytest.approx(-0.7875)

    evaluation = reusable_evaluation(Comparison(frozen, frozen.config))
    assert evaluation.policies["trained"].mean == -0.5625 and len(read_rows(frozen, evaluation).trials) == 6
    cli("findings", frozen.id)
    assert "Frozen" in Path(cli("report", frozen.id, tmp_path / "report").strip()).read_text(encoding="utf-8")


def test_a_frozen_run_trains_on_from_its_checkpoint(frozen, store):
    settings, before = frozen.folder / "config.toml", frozen.metrics()
    longer = settings.read_text().replace('"second", steps = 2', '"second", steps = 3')
    settings.write_text(longer.replace("max_steps = 4", "max_steps = 5"))
    shutil.rmtree(frozen.final_adapter)
    with frozen.editing_status() as status:
        status.state = "stopped"
    resume_here(store.get(frozen.id))
    assert frozen.metrics()[:-1] == before and frozen.saved_step() == 5
    assert frozen.metrics()[-1]["kl"] > 0  # it went on from the trained weights, and not from the start


@pytest.mark.parametrize(
    ("name", "prompt", "trained_on", "tested_on"),
    [
        # Format 1 left an Alpaca row's input out, and a run that began so goes on so.
        ("run-format-1-stopped", r"Read note (\d+)\.", [8, 19, 1, 11, 6, 9, 13, 14], [3, 10, 15, 18]),
        ("run-format-2", r"Which is (\d+)\?\n\nA\. \d+\nB\. \d+", [22, 33, 12, 26, 20, 25, 19, 21], [32, 28, 17, 23]),
    ],
)
def test_a_stopped_run_resumes_on_the_rows_that_its_own_release_gave_it(name, prompt, trained_on, tested_on, thaw):
    run = thaw(name)
    resume_here(run)
    assert [int(re.fullmatch(prompt, group["prompt"])[1]) for group in groups_of(run)] == trained_on
    cases = read_rows(run, stored_evaluation(run)).cases
    assert [int(re.fullmatch(prompt, case.prompt)[1]) for case in cases] == tested_on


def test_a_stopped_run_of_a_python_environment_resumes(thaw):
    run = thaw("run-format-1-stopped", "python")
    resume_here(run)
    assert [group["seed"] for group in groups_of(run)] == [7704, 7716, 1881, 9427, 5599, 8873, 6143, 9376]
    assert run.status().state == "finished" and stored_evaluation(run).step == 4


def test_a_copy_of_an_old_runs_settings_reads_its_rows_anew(thaw, store):
    copy = store.create(thaw("run-format-1-stopped").config)
    assert task_of(copy.config).env.examples[1].question == "Read note 1.\n\nIt says 1."


@pytest.mark.parametrize(("content", "message"), [('{"format_version": 99}', "newer GRPO Lab"), ("", "damaged")])
def test_a_run_of_an_unknown_format_says_so_and_is_left_alone(content, message, frozen, store, cli):
    (frozen.folder / "run.json").write_text(content)
    assert message in cli("delete", frozen.id, code=2) and "No runs yet" in cli("runs")
    assert (frozen.folder / "adapter").exists()


@pytest.mark.parametrize("slip", ["max_steps = ", "max_stepz = 1"])
def test_a_slip_in_a_runs_config_names_the_file_and_the_run_can_be_deleted(slip, frozen, cli):
    with (frozen.folder / "config.toml").open("a") as settings:
        settings.write(slip)
    assert str(frozen.folder / "config.toml") in cli("eval", frozen.id, code=2)
    assert "config.toml is damaged" in cli("runs") and frozen.id in cli("runs", "--json")
    cli("delete", frozen.id)
    assert not frozen.folder.exists()
