"""Stages, rising difficulty, and resuming through both."""

import pytest

from grpo_lab.config.loading import load_config, override
from grpo_lab.core.errors import ConfigError
from grpo_lab.core.files import read_records
from grpo_lab.runs.curves import charts_of
from grpo_lab.runs.rollout_log import step_rollouts
from grpo_lab.training import gradients
from grpo_lab.training.grpo import Grpo
from tests.support.runs import assert_same_run, resume_here
from tests.support.tiny import dataset_config, stopping_at, tiny_config, train_here

pytestmark = pytest.mark.slow

LEVELLED = """
from grpo_lab.envs.contract import Environment, Episode, Layer, Outcome

class Twice(Episode):
    def __init__(self, seed, level):
        self.seed, self.level, self.turns = seed, level, 0
    @property
    def done(self):
        return self.turns == 2
    def observe(self):
        return f"Level {self.level}, world {self.seed}, turn {self.turns}"
    def step(self, reply):
        self.turns += 1
        return Outcome({"ease": 4.0 - self.level, "letters": len(reply.text) / 50}, reply.text)

class Levelled(Environment):
    layers = {"ease": Layer(1.0, ""), "letters": Layer(0.1, "")}
    def reset(self, seed):
        return Twice(seed, self.options.get("difficulty", 0))
"""
STAGES = [
    {"name": "first", "steps": 4, "rewards": {"letters": 0.2}, "mode": "decisions"},
    {"steps": 4, "learning_rate": 1e-3, "temperature": 0.5, "discount": 0.5, "threshold": 99},
]


@pytest.fixture
def staged(model, tmp_path):
    """A person's own environment. Its reward is 3, 2 and 1 a turn at levels 1, 2 and 3, so it passes at 1 alone."""
    (tmp_path / "levelled.py").write_text(LEVELLED)
    return tiny_config(
        model,
        env__name="python",
        env__path=str(tmp_path / "levelled.py"),
        stages=STAGES,
        curriculum__threshold=2.5,
        curriculum__levels="1, 2, 3",
        train__max_steps=None,
        train__eval_steps=2,
        eval__episodes=3,
    )


def levels_of(run):
    return [step_rollouts(run, step)["groups"][0]["prompt"][6] for step in range(1, run.steps_done() + 1)]


def test_each_stage_has_its_own_settings_and_difficulty_rises_on_validation(staged, store, monkeypatch):
    real, temperatures = gradients.completion_logprobs, set()
    monkeypatch.setattr(gradients, "completion_logprobs", lambda *given: temperatures.update(given[3]) or real(*given))
    run = train_here(store, staged)
    lines = run.metrics()
    assert levels_of(run) == list("11222222") and [line["stage"] for line in lines] == [1] * 4 + [2] * 4
    rates = [rate * share for rate in (1e-2, 1e-3) for share in (1, 0.75, 0.5, 0.25)]
    assert [line["learning_rate"] for line in lines] == pytest.approx(rates) and temperatures == {1.0, 0.5}
    assert [line["rewards/ease/mean"] for line in lines] == [3, 3, 2, 2, 3, 3, 3, 3]  # one turn, then two discounted
    assert lines[0]["reward"] == pytest.approx(3 + 0.2 * lines[0]["rewards/letters/mean"])
    assert charts_of(run)[0].marks == [(0.5, "first, level 1"), (2.5, "level 2"), (4.5, "stage 2, level 2")]
    # The held-out measure is the run's own throughout: two turns with no difficulty given.
    assert [check["rewards/ease/mean"] for check, _ in read_records(run.validation_log)] == [8] * 5


@pytest.mark.parametrize("step", [3, 4])
def test_a_resume_within_a_stage_or_at_its_end_changes_nothing(step, staged, store):
    straight, stopped = train_here(store, staged), train_here(store, staged, stopping_at("grpo", step))
    resume_here(stopped)
    assert_same_run(straight, stopped)
    assert straight.curriculum_log.read_text() == stopped.curriculum_log.read_text()


def test_a_crash_after_a_boundary_goes_back_to_the_checkpoint_before_it(staged, store, monkeypatch):
    config = override(staged, ["train.eval_steps=3", "warm_start.steps=0"])
    straight, real = train_here(store, config), Grpo.advantages

    def crashing_in_step_six(grpo, step, samples):
        result = real(grpo, step, samples)  # which has logged the step's rollouts
        return result if step < 5 else 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr(Grpo, "advantages", crashing_in_step_six)
        crashed = train_here(store, config)
    assert (crashed.status().state, crashed.steps_done(), crashed.saved_step()) == ("failed", 5, 4)
    resume_here(crashed)
    assert_same_run(straight, crashed)
    assert straight.curriculum_log.read_text() == crashed.curriculum_log.read_text()


def test_a_later_stage_starts_from_an_earlier_runs_adapter_and_difficulty(staged, store):
    earlier = train_here(store, staged, stopping_at("grpo", 4))
    later = train_here(
        store, override(staged, [f"adapter={earlier.id}", "curriculum.start_stage=2", "warm_start.steps=5"])
    )
    assert levels_of(later) == list("2222") and {line["stage"] for line in later.metrics()} == {2}
    weights = [
        (folder / "adapter_model.safetensors").read_bytes()
        for folder in (later.start_adapter, earlier.checkpoints()[4])
    ]
    assert weights[0] == weights[1]


def test_a_length_stretches_the_stages(model, store):
    assert load_config("lifestack").train.max_steps == 250
    overrides = [f"model={model}", "train.max_steps=10", "sampling.max_completion_length=2", "eval.episodes=2"]
    run = train_here(
        store, load_config("lifestack-cpu", [*overrides, "warm_start.steps=1", "train.prompts_per_step=1"])
    )
    assert [line["stage"] for line in run.metrics()] == [1] * 5 + [2] * 4 + [3]


def test_a_datasets_column_can_be_its_difficulty(model, store, tmp_path):
    rows = "".join(f"Level {number % 2} {number},1,{('Easy', 'hard')[number % 2]}\n" for number in range(40))
    (tmp_path / "rows.csv").write_text("question,answer,tier\n" + rows)
    stages = [{"steps": 2, "difficulty": level} for level in ("easy", "hard")]
    run = train_here(store, dataset_config(model, tmp_path / "rows.csv", stages=stages, env__difficulty_column="Tier"))
    assert levels_of(run) == list("0011")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stages": [{"steps": 1}, {"step": 1}]}, "stages.2.step: unknown setting. Did you mean steps"),
        ({"stages": [{"steps": 1, "rewards": {"formt": 1}}]}, "stages.1.rewards: .* Did you mean format"),
        ({"stages": [{"steps": 1, "difficulty": "esy"}]}, "stages.1.difficulty: .* Did you mean easy"),
        ({"stages": [{"steps": 1}], "curriculum__start_stage": 2}, "the last stage is 1"),
        ({"curriculum__threshold": 1}, "needs validation"),
        ({"env__name": "rhythm", "curriculum__difficulty": "2"}, "has no difficulty levels"),
    ],
)
def test_a_bad_curriculum_is_refused_by_name(changes, message, model, store):
    with pytest.raises(ConfigError, match=message):
        store.create(tiny_config(model, **{"env__name": "cern"} | changes))
