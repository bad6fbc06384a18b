"""`grpo-lab check`, with its real worker."""

import json
import tempfile
from functools import partial

import psutil
import pytest

from grpo_lab.config.loading import to_toml
from grpo_lab.core.errors import InputError
from grpo_lab.diagnosis.check import DoesNotFit, check
from grpo_lab.diagnosis.dry_run import dry_run
from grpo_lab.diagnosis.preflight import Preflight, dry_run_config, judge
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.rollout_log import step_rollouts
from grpo_lab.training.worker import work
from tests.support.tiny import dataset_config, tiny_config, write_questions

pytestmark = pytest.mark.slow


def check_here(store, config, peak_bytes=0, tries_remedies=False):
    run = store.create(dry_run_config(config))
    work(Reporter(run), partial(dry_run, tries_remedies=tries_remedies))
    assert run.status().state == "finished", run.status().failure
    return judge(config, run, peak_bytes)


def test_a_sound_config_is_measured_and_nothing_is_kept(rhythm_model, cli, store, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    config = tiny_config(rhythm_model, train__max_steps=500, eval__episodes=10, sampling__max_completion_length=16)
    (tmp_path / "run.toml").write_text(to_toml(config))
    report = Preflight.model_validate(json.loads(cli("check", tmp_path / "run.toml", "--json")))
    assert not report.findings and (report.groups, report.steps) == (8, 500)
    assert report.grad_norm > 0 < report.layers["env_reward"].group_std and report.parsed_share > 0.5
    assert sum(layer.advantage_share for layer in report.layers.values()) == pytest.approx(1)
    assert report.peak_memory_bytes > 2**27 and report.projected_seconds > 500 * report.step_seconds
    assert report.prompt_tokens_max >= report.prompt_tokens_mean > 50
    assert not store.runs() and not list(scratch.iterdir())


def test_answers_that_need_40_tokens_under_a_cap_of_8(model, store, tmp_path):
    rows = "".join(f"Question {number},{'q' * 39}\n" for number in range(20))
    (tmp_path / "long.csv").write_text("question,answer\n" + rows)
    finding = check_here(store, dataset_config(model, tmp_path / "long.csv")).findings[0]
    assert "up to 40 tokens" in finding.evidence and "sampling.max_completion_length" in finding.remedy
    assert finding.changes == {"sampling.max_completion_length": 64}


def test_a_layer_that_is_equal_within_each_group_shows_no_signal(model, store, tmp_path):
    (tmp_path / "odd.py").write_text("def odd(completions, answer, **_): return [int(each) % 2 for each in answer]")
    layers = {f"{tmp_path / 'odd.py'}:odd": 1.0}
    config = dataset_config(model, write_questions(tmp_path / "sums.csv"), layers, train__beta=0.0)  # KL has rounding
    report = check_here(store, config)
    assert 0 < report.layers["odd"].mean < 1 and report.layers["odd"].group_std == 0 == report.grad_norm
    assert report.no_signal_share == 1 and "no_signal" in [each.key for each in report.findings]


def test_a_layer_that_no_reply_earns_and_a_full_memory_are_named(model, store, tmp_path):
    (tmp_path / "size.py").write_text("def size(completions, **_): return [len(str(each)) for each in completions]")
    layers = {"exact_match": 1.0, f"{tmp_path / 'size.py'}:size": 0.1}
    config = dataset_config(model, write_questions(tmp_path / "sums.csv"), layers, device="cpu")
    findings = {each.key: each for each in check_here(store, config, psutil.virtual_memory().total).findings}
    assert findings.keys() == {"truncation", "never_earned/exact_match", "memory"}


def test_replies_that_do_not_parse_are_no_fault_before_a_warm_start(model, store):
    assert "unparsed" in [each.key for each in check_here(store, tiny_config(model)).findings]
    report = check_here(store, tiny_config(model, warm_start__steps=200, sampling__max_completion_length=16))
    assert report.before_warm_start and not report.findings and "only after the warm start" in report.verdict()

    # The step that is timed has replies as short and as alike as a warm start will make them.
    (measured,) = [run for run in store.runs() if run.config.warm_start.steps]
    untrained, timed = measured.metrics()
    assert report.step_seconds == timed["step_time"]
    assert timed["completions/mean_length"] < untrained["completions/mean_length"] - 2
    for group in step_rollouts(measured)["groups"]:
        assert 1 < len({each["replies"][0]["text"] for each in group["rollouts"]}) < len(group["rollouts"])


def test_a_worker_that_is_killed_means_memory_and_checks_take_turns(model, store):
    before = set(psutil.Process().children())
    checking = check(store, tiny_config(model))
    while next(checking).phase != "loading":
        pass
    with pytest.raises(InputError, match="Another check"):
        next(check(store, tiny_config(model)))
    (worker,) = set(psutil.Process().children()) - before
    worker.kill()
    with pytest.raises(DoesNotFit, match=r"The step then took .* GB.\s+--set gradient_checkpointing=on"):
        list(checking)
