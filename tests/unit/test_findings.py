"""Each finding fires on a real run that was built to have its fault, and none on a healthy one."""

import json

import pytest

from grpo_lab.config.loading import override
from grpo_lab.core.files import append_record
from grpo_lab.diagnosis.findings import as_overrides, findings_of
from grpo_lab.envs.contract import Outcome
from tests.support.tiny import (
    Spaces,
    SpacesEpisode,
    dataset_config,
    save_model,
    tiny_config,
    train_here,
    write_questions,
)


@pytest.fixture(scope="module")
def terse_model(tmp_path_factory):
    """An eighth of its tokens end a reply."""
    return save_model(tmp_path_factory.mktemp("models") / "terse", stop_often=True)


@pytest.fixture
def found(terse_model, store, spaces_env, monkeypatch):
    """The findings of a run with this reward and these settings."""

    def train(reward, **changes):
        monkeypatch.setattr(Spaces, "demonstration", lambda *_: "work")
        monkeypatch.setattr(SpacesEpisode, "observe", lambda self: f"Plan week {self.seed}")
        monkeypatch.setattr(
            SpacesEpisode, "step", lambda self, reply: Outcome({"spaces": reward(self.seed, reply)}, reply.text)
        )
        settings = {"env__name": "spaces", "train__max_steps": 20, "train__learning_rate": 1e-3, "train__beta": 0.0}
        run = train_here(
            store, tiny_config(terse_model, **settings | {"sampling__max_completion_length": 40} | changes)
        )
        assert run.status().state == "finished", run.status()
        for finding in findings_of(run):
            assert finding.remedy
            assert not finding.changes or override(run.config, as_overrides(finding.changes)) != run.config
        return {finding.key: finding for finding in findings_of(run)}

    return train


def share_of_spaces(seed, reply):
    return reply.text.count(" ") / max(4, len(reply.text))


def test_a_healthy_run_has_none(found):
    assert not found(share_of_spaces, train__beta=0.04, train__loss_type="grpo", eval__episodes=30, train__max_steps=40)


def test_no_signal_though_rewards_differ_between_groups(found):
    findings = found(lambda seed, reply: seed % 2)
    assert list(findings) == ["no_signal"] and "100% of 20 groups" in findings["no_signal"].evidence


def test_collapse(found):
    findings = found(share_of_spaces, warm_start__steps=60, warm_start__learning_rate=1e-2, sampling__temperature=0.1)
    assert "“work”" in findings["collapse"].evidence


def test_truncation(found):
    findings = found(share_of_spaces, sampling__max_completion_length=2)
    assert findings["truncation"].changes["sampling.max_completion_length"] > 2


def test_kl_blow_up(found):
    assert "kl" in found(share_of_spaces, train__beta=1e-4, train__learning_rate=0.3)


@pytest.mark.slow
def test_length_drift(found):
    findings = found(
        lambda seed, reply: reply.token_count, train__max_steps=80, train__learning_rate=1e-2, train__prompts_per_step=4
    )
    assert "longer" in findings["length_drift"].title


def test_training_reward_that_rises_alone(found):
    findings = found(
        lambda seed, reply: share_of_spaces(seed, reply) * (1 if seed < 1000 else -1),  # held-out seeds start there
        train__max_steps=60,
        train__learning_rate=5e-3,
        train__prompts_per_step=4,
        sampling__max_completion_length=12,
        eval__episodes=40,
    )
    assert "By step 60" in findings["overfitting"].evidence


def test_a_fault_that_has_passed_is_no_longer_shown_and_skipped_steps_are(model, store, cli):
    run = store.create(tiny_config(model))
    for step in range(1, 61):
        healthy = step > 30
        append_record(run.metrics_log(), {"step": step, "frac_reward_zero_std": 0 if healthy else 1, "reward": 0})
        assert [each.key for each in findings_of(run)] == ["no_signal"] * (5 <= step <= 33)
    append_record(run.metrics_log(), {"step": 61, "grad_norm": None})
    assert [each["key"] for each in json.loads(cli("findings", run.id, "--json"))] == ["skipped_steps"]


@pytest.mark.parametrize(
    ("wasted", "score", "cut_off", "warm_steps", "offered"),
    [
        (1.0, 0.0, 1.0, 0, {"warm_start.steps": 200}),  # labels that the model has never seen
        (1.0, 0.0, 0.5, 50, {}),  # replies that end earn nothing either
        (1.0, 0.0, 1.0, 50, {"sampling.max_completion_length": 32}),  # none has ended yet
        (0.9, 0.05, 0.0, 50, {"train.max_resamples": 8}),
        (0.9, 0.97, 0.0, 50, {}),  # solved
    ],
)
def test_no_costly_change_is_offered_against_the_logs(
    model, store, tmp_path, wasted, score, cut_off, warm_steps, offered
):
    run = store.create(dataset_config(model, write_questions(tmp_path / "sums.csv"), warm_start__steps=warm_steps))
    metrics = {"groups/wasted_ratio": wasted, "completions/clipped_ratio": cut_off}
    for step in range(1, 41):
        append_record(run.metrics_log(), {"step": step, "reward": score, "rewards/exact_match/mean": score} | metrics)
    findings = findings_of(run)
    assert findings[0].key == "no_signal" and all(each.remedy for each in findings)
    assert {key: value for each in findings for key, value in each.changes.items()} == offered


def test_a_supervised_run_has_findings_of_its_own(model, store, tmp_path):
    def keys(losses, checks):
        config = dataset_config(model, write_questions(tmp_path / "sums.csv"), warm_start__steps=40, train__max_steps=0)
        run = store.create(config)
        for step, loss in enumerate(losses, start=1):
            append_record(run.metrics_log("warm_start"), {"step": step, "loss": loss + step % 2 / 10, "grad_norm": 1})
        for number, loss in enumerate(checks, start=1):
            append_record(run.warm_start_validation_log, {"step": 10 * number, "loss": loss})
        return {each.key: each.changes for each in findings_of(run)}

    falling = [4 / step for step in range(1, 41)]
    assert keys(falling, [1.0, 0.5, 0.4, 0.45]) == {}
    assert keys(falling, [1.0, 0.5, 0.7, 0.9]) == {"warm_start_overfitting": {"warm_start.steps": 20}}
    assert keys([4] * 10 + [9] * 30, []) == {"warm_start_diverges": {"warm_start.learning_rate": 1e-4}}
