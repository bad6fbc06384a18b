"""Training for as long as it helps: plateaus, idle steps, the choice of prompts, and more steps for a finished run."""

import json

import pytest
import torch

from grpo_lab.config.sections import Train
from grpo_lab.core.errors import InputError
from grpo_lab.core.files import append_record, read_records
from grpo_lab.hub.export import check_exportable, export_run
from grpo_lab.runs.choices import choose, step_named
from grpo_lab.runs.extending import extend_run
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.run import Run
from grpo_lab.training.prompt_choice import MOST_REPEATS, PromptChooser
from grpo_lab.training.schedule import OpenEndedSchedule
from grpo_lab.training.worker import work
from tests.support.runs import assert_same_run, resume_here, weights
from tests.support.tiny import dataset_config, save_model, stopping_at, tiny_config, train_here, write_questions


def finished(run):
    assert run.status().state == "finished", run.status()
    return Run(run.folder)


def logged(log, name):
    return [record[name] for record, _ in read_records(log)]


@pytest.fixture
def questions(tmp_path):
    return write_questions(tmp_path / "sums.csv", 120)


def test_a_warm_start_that_only_learns_by_heart_winds_down_and_resumes_the_same(store, model, questions):
    settings = {"warm_start.steps": 500, "warm_start.eval_steps": 5, "warm_start.patience": 2, "train.max_steps": 0}
    config = dataset_config(model, questions, warm_start__learning_rate=2e-2, **settings)
    run = finished(train_here(store, config))
    steps, losses = (logged(run.warm_start_validation_log, name) for name in ("step", "loss"))
    plateau = next(steps[n] for n in range(2, len(steps)) if min(losses[: n - 1]) <= min(losses[n - 1 : n + 1]))
    assert plateau < run.steps_done("warm_start") == pytest.approx(plateau / 0.6, abs=1) and steps[-1] < 500
    rates = logged(run.metrics_log("warm_start"), "learning_rate")
    assert rates[plateau - 1] == 2e-2 and rates[-1] < 2e-2 / 4
    assert any(f"stopped falling by step {plateau}" in note for note in run.status().notes)

    other = train_here(store, config, stopping_at("warm_start", plateau + 2))
    assert other.status().state == "stopped"
    resume_here(other)
    torch.testing.assert_close(weights(other.final_adapter), weights(run.final_adapter), atol=0, rtol=0)


def test_the_open_ended_rate_is_the_same_until_the_end_is_near():
    train = Train(learning_rate=1.0)
    rates = [[OpenEndedSchedule(steps).rate_after(done, train) for done in range(60)] for steps in (100, 1000)]
    assert rates[0] == rates[1] and rates[0][0] < rates[0][-1] == 1
    assert [OpenEndedSchedule(100).rate_after(done, train) for done in (80, 100)] == [0.5, 0.0]


def test_supervised_tuning_alone_is_a_run_that_is_judged_and_exported(store, model, questions, tmp_path):
    config = dataset_config(model, questions, warm_start__steps=5, train__max_steps=0, eval__episodes=8)
    run = finished(train_here(store, config))
    assert not run.checkpoints() and list(run.folder.glob("evaluations/0.json"))
    assert choose(run).adapter == str(run.start_adapter) and "5 supervised steps" in choose(run).label
    manifest = export_run(run, tmp_path / "export", "someone/model")
    assert manifest.step == 0 and manifest.fidelity.training_effect > 0.01
    with pytest.raises(InputError, match="nothing would be trained"):
        store.create(dataset_config(model, questions, train__max_steps=0))


def test_a_run_with_no_gradient_stops_itself_and_recommends_nothing(store, model, questions):
    settings = {"train.max_steps": 100, "train.max_idle_steps": 3, "eval.episodes": 4}
    run = finished(train_here(store, dataset_config(model, questions, default_checkpoint="recommended", **settings)))
    assert run.steps_done() == run.saved_step() == 3 and logged(run.validation_log, "step") == [0, 3]
    assert any("no gradient" in note for note in run.status().notes)
    assert choose(run).adapter is None
    with pytest.raises(InputError, match="did better than the base model"):
        check_exportable(run, "")
    check_exportable(run, "trained")

    work(Reporter(extend_run(run, steps=50)))
    assert finished(run).steps_done() == 6


def test_a_later_stage_gets_its_chance_after_one_with_no_gradient(store, model, questions):
    stages = [{"steps": 4}, {"steps": 3, "rewards": {"token_f1": 0.0, "repetition": 1.0}}]
    layers = {"token_f1": 1.0, "repetition": 0.0}
    config = dataset_config(model, questions, layers, stages=stages, train__max_steps=7, train__max_idle_steps=3)
    assert finished(train_here(store, config)).steps_done() == 7


def test_grpo_ends_at_a_plateau_and_a_resume_asks_the_same_prompts(store, model, spaces_env):
    settings = {"train.eval_steps": 2, "train.patience": 2, "train.prompt_selection": "learnable"}
    settings |= {"eval.episodes": 4, "eval.greedy_validation": True, "train.learning_rate": 1e-9}
    config = tiny_config(model, env__name="spaces", train__max_steps=50, **settings)
    run = finished(train_here(store, config))
    assert run.steps_done() == 4 and run.recommended_step() == 0 and run.best_step() == 4
    first, second, *_ = logged(run.prompts_log, "prompts")
    assert second[0] == first[0]
    other = train_here(store, config, stopping_at("grpo", 3))
    resume_here(other)
    assert_same_run(run, other)


@pytest.mark.parametrize(("rewards", "step"), [([0, 2, 1], 2), ([0, 1, 1], 4), ([1, 1, 0], 0), ([], 4)])
def test_the_recommended_checkpoint_must_beat_the_start(run, rewards, step):
    run.validation_log.unlink(missing_ok=True)
    for checked, reward in zip((0, 2, 4), rewards, strict=False):
        append_record(run.validation_log, {"step": checked, "reward": reward})
    assert step_named(run, "recommended") == step


def test_prompts_that_teach_are_asked_more_and_none_is_given_up(tmp_path):
    chooser, asked = PromptChooser(tmp_path / "log", 0, 0), []
    for step in range(1, 201):
        asked.append(chooser.choose(None, 100, 8))
        chooser.record(step, asked[-1], [index < 10 for index in asked[-1]])
    late = [index for prompts in asked[100:] for index in prompts]
    assert sum(index < 10 for index in late) > 0.6 * len(late) and len(set(late)) > 60
    assert PromptChooser(tmp_path / "log", 0, 150).choose(None, 100, 8) == asked[150]

    chooser = PromptChooser(tmp_path / "large", 0, 0)
    asked = []
    for step in range(1, 21):
        asked += chooser.choose(None, 10_000, 2)
        chooser.record(step, asked[-2:], [True, True])
    assert max(map(asked.count, asked)) == 1 + MOST_REPEATS


def test_the_warm_start_imitates_samples_that_beat_the_mean(store, tmp_path, spaces_env):
    model = save_model(tmp_path / "model", stop_often=True)
    settings = {"warm_start.source": "best_samples", "warm_start.steps": 100, "warm_start.tries": 20}
    run = finished(train_here(store, tiny_config(model, env__name="spaces", train__max_steps=0, **settings)))
    scripts = json.loads((run.folder / "best_samples.json").read_text())
    assert 0 < len(scripts) < 20 and all(" " in reply or len(reply) > 8 for (reply,) in scripts.values())
    assert run.steps_done("warm_start") == -(-3 * len(scripts) // 8)


def test_with_no_sample_above_the_mean_there_is_no_warm_start(store, model, questions):
    settings = {"warm_start.source": "best_samples", "warm_start.steps": 9, "warm_start.tries": 2}
    run = finished(train_here(store, dataset_config(model, questions, train__max_steps=1, **settings)))
    assert not run.start_is_trained and any("no warm start" in note for note in run.status().notes)


def test_more_steps_go_on_with_the_optimiser_and_the_reference(store, model, spaces_env):
    def config(steps):
        return tiny_config(model, env__name="spaces", train__max_steps=steps, train__lr_scheduler_type="constant")

    whole, short = (finished(train_here(store, config(steps))) for steps in (4, 2))
    with pytest.raises(InputError, match="above 0"):
        extend_run(short, steps=0)
    longer = extend_run(short, steps=2)
    with pytest.raises(InputError, match="Only a finished run"):
        extend_run(longer, minutes=1)
    work(Reporter(longer))
    torch.testing.assert_close(weights(finished(longer).final_adapter), weights(whole.final_adapter), atol=0, rtol=0)


def test_more_steps_get_a_rate_although_the_first_ones_had_decayed_to_nothing(store, model, spaces_env):
    run = finished(train_here(store, tiny_config(model, env__name="spaces", train__max_steps=2)))
    work(Reporter(extend_run(run, steps=2)))
    assert logged(run.metrics_log(), "learning_rate") == pytest.approx([1e-2, 5e-3, 1e-2, 5e-3])
