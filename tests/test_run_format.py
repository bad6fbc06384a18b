"""`run-format-1.zip` is a real run, frozen. Never make it again: a new format adds a file, and this one must open."""

import json
import shutil
from pathlib import Path

import pytest

from engine.evaluation.comparison import Comparison
from engine.evaluation.stored import read_rows, reusable_evaluation
from engine.runs.choices import checkpoint_names
from engine.runs.curves import charts_of
from engine.runs.run import FORMAT_VERSION
from tests.stand_in_hub import Repo
from tests.test_training import resume_here


@pytest.fixture
def frozen(store, hub, model):
    hub.repos["org/tiny"] = Repo(False, {file.name: file.read_bytes() for file in Path(model).iterdir()})
    shutil.unpack_archive(Path(__file__).with_name("run-format-1.zip"), store.folder)
    (run,) = store.runs()
    return run


def test_the_format_that_is_written_has_a_frozen_run():
    assert Path(__file__).with_name(f"run-format-{FORMAT_VERSION}.zip").is_file()


def test_a_frozen_run_opens_whole(frozen, cli, tmp_path):
    (listed,) = json.loads(cli("runs", "--json"))
    assert [listed[key] for key in ("name", "state", "model", "env")] == ["Frozen", "finished", "org/tiny", "dataset"]
    assert frozen.config.weights == {"exact_match": 1.0, "brevity": 0.5}
    assert checkpoint_names(frozen) == ["base", "start", "trained", "best", "step 4", "step 2"]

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
