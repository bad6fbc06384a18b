"""What Start starts is what the Train tab shows."""

import threading

import pytest

from grpo_lab.config.loading import load_config, preset_names
from grpo_lab.core.errors import ConfigError
from grpo_lab.core.hardware import Gpu
from grpo_lab.diagnosis.check import DoesNotFit
from grpo_lab.diagnosis.findings import Finding
from grpo_lab.runs.sweeps import differing_settings
from grpo_lab_ui.web.form import demos, work
from grpo_lab_ui.web.form.handler import TrainForm
from grpo_lab_ui.web.form.labels import in_page_words
from tests.support.form_client import FormClient, open_form
from tests.support.tiny import dataset_config, tiny_config, write_questions

TOKEN = "hf_" + "a" * 30
BREVITY = "def brevity(completions, **kwargs):\n    return [-len(each) for each in completions]\n"


@pytest.fixture
def page(store):
    with open_form(store) as client:
        yield client


def test_every_preset_comes_through_the_form_unchanged(page):
    for name in preset_names():
        page.act("preset", value=name)
        assert page.form.work.resolve(page.form.folder.load().draft).config == load_config(name)


def test_a_preset_replaces_a_clone_with_its_sweep_and_code_and_they_can_be_brought_back(page, store, model):
    cern = store.create(load_config("cern-cpu", {"model": model}))
    page.act("clone", cern.id).fill_in({"code": BREVITY, "sweep_values": "1e-4, 1e-5", "seeds": "1, 2", "seed": 7})
    assert "CERN" in page.text("line-task") and "brevity × 1" in page.text("line-reward")
    assert page.text("line-runs").startswith("Runs 4 runs")

    page.act("preset", value="quickstart")
    assert "Rhythm" in page.text("line-task") and "One run" in page.text("line-runs") and not page.value("code")
    (run,) = page.start()
    assert run.config == load_config("quickstart") and run.status().name == "Rhythm on SmolLM2-135M"
    assert page.start()[0].status().name == "Rhythm on SmolLM2-135M (2)"

    runs = page.act("undo").start()
    assert [(each.config.env.name, each.config.weights["brevity"]) for each in runs] == [("cern", 1)] * 4
    assert "One run" in page.text("line-runs")


@pytest.mark.slow
def test_another_file_takes_nothing_that_was_said_about_the_first(page, model, tmp_path):
    first, test, second = (write_questions(tmp_path / f"{name}.csv") for name in ("first", "test", "second"))
    page.act("preset", value="own-data").act("tick", "rewards.exact_match", True)
    page.act("set", "env.path", str(first), is_upload=True).act("set", "env.test_path", str(test), is_upload=True)
    page.fill_in({"model": model, "env.prompt_template": "Q: {question}", "env.sheet": "One", "bench_text": "1\n2"})
    assert "test.csv" in page.text("line-held-out") and "Q: {question}" in page.text("line-data")
    assert page.act("bench", "typed").wait().text("bench")

    page.act("set", "env.path", str(second), is_upload=True)
    second.unlink()  # as Gradio does at a restart
    assert "20% of the rows" in page.text("line-held-out") and not page.text("bench")
    (run,) = page.start()
    options = run.config.env
    assert options.path.endswith("second.csv") and run.config.model == model
    assert (options.test_path, options.sheet, options.prompt_template) == (None, None, None)


def test_a_check_belongs_to_the_draft_that_it_was_asked_about(page, monkeypatch):
    may_end = threading.Event()

    def slow_check(store, config):
        may_end.wait()
        changes = {"sampling.max_completion_length": 4}
        raise DoesNotFit(Finding(key="memory", title="Too large", evidence="", remedy="", changes=changes))

    monkeypatch.setattr(work, "check", slow_check)
    page.act("preset", value="quickstart").act("check")
    assert "Checking" in page.text("preflight")
    page.act("preset", value="lifestack-cpu")
    may_end.set()
    page.wait().act("apply")
    assert not page.text("preflight") and page.value("sampling.max_completion_length") == "72"

    assert "Too large" in page.act("check").wait().text("preflight")
    assert page.act("apply").value("sampling.max_completion_length") == "4" and not page.text("preflight")


def test_the_length_follows_the_stages_steps_alone_and_never_over_the_persons_own(page, store, model):
    page.act("preset", value="lifestack-cpu").fill_in({"stages.1.steps": 26})
    assert page.value("train.max_steps") == "40"
    page.fill_in({"curriculum.start_stage": 2})
    assert page.value("train.max_steps") == "14"
    page.fill_in({"curriculum.start_stage": 1, "train.max_steps": 30, "stages.2.steps": 1})
    assert page.value("train.max_steps") == "30"  # though the preset has 30 too
    page.fill_in({"train.max_steps": 300, "stages.1.name": "first", "model": model})
    (run,) = page.start()
    assert (run.config.train.max_steps, run.config.stages[0].name) == (300, "first")

    page.act("clone", run.id).fill_in({"stages.1.name": "opening"})
    assert page.value("train.max_steps") == "300"
    page.act("add_stage").act("remove_stage", "1").fill_in({"stages.3.rewards": "format"})
    assert "Stage 3, Layer weights: write them as layer=weight" in page.text("refusal")


def test_a_rate_sweep_varies_every_stage(page):
    page.act("preset", value="lifestack-cpu").fill_in({"sweep_values": "6e-4, 6e-5", "train.max_steps": 90})
    runs = page.start()
    rates = [[stage.learning_rate or run.config.train.learning_rate for stage in run.config.stages] for run in runs]
    assert rates == [pytest.approx([6e-4, 4e-4, 2e-4]), pytest.approx([6e-5, 4e-5, 2e-5])]
    assert [run.config.train.max_steps for run in runs] == [90, 90]


def test_a_draft_outlasts_a_restart_and_another_browser_cannot_change_what_one_starts(page, store):
    page.act("preset", value="cern-cpu").fill_in({"seed": 5})
    page.act("typing", "code", "def half_typed(")
    restarted = FormClient(TrainForm(store, page.form.work.inference))
    assert (restarted.value("seed"), restarted.value("code")) == ("5", "def half_typed(")

    FormClient(page.form).act("preset", value="quickstart")
    (run,) = page.start()
    assert (run.config.env.name, run.config.seed) == ("cern", 5)

    page.fill_in({"code": f"KEY = '{TOKEN}'"})
    assert "holds a token" in page.text("refusal")
    assert not [file for file in page.form.folder.folder.rglob("*.*") if TOKEN in file.read_text()]
    saved = page.form.folder.state_file
    saved.write_text(saved.read_text().replace('"cern"', '"gone"'))
    stuck = FormClient(page.form)
    assert "gone" in stuck.text("notice") and "Rhythm" in stuck.act("preset", value="quickstart").text("plan")
    saved.write_text("{")
    assert "could not be read" in FormClient(page.form).text("notice")


def test_a_clone_keeps_its_code_and_drops_a_revision_with_its_model(page, store):
    page.act("preset", value="quickstart").fill_in({"code": BREVITY, "code_weights.brevity": 0.5})
    (run,) = page.fill_in({"model": "org/one", "model_revision": "abc"}).start()
    (clone,) = page.act("clone", run.id).start()
    assert page.value("code") == BREVITY and not differing_settings([run.config, clone.config])
    assert page.fill_in({"model": "org/two"}).start()[0].config.model_revision is None
    assert page.fill_in({"model_revision": "abc"}).start()[0].config.model_revision == "abc"


@pytest.mark.slow
def test_a_mistake_in_the_editor_is_named_with_its_line(page, store, model, tmp_path):
    run = store.create(dataset_config(model, write_questions(tmp_path / "sums.csv")))
    page.act("clone", run.id).fill_in({"code": BREVITY + "def other(completion): return [1]", "bench_text": "1"})
    assert "other (editor.py, line 3) is not a layer" in page.text("refusal") and not page.start()
    page.fill_in({"code": "def one(text): return 1\ndef all_of(completions): return list(map(one, completions))"})
    assert not page.text("refusal")

    columns = "A function can take: question, answer, topic,"
    for code, expected in {
        "def wrong(completions):\n    score = 1\n    return score": "a list with one each (editor.py, line 3)",
        "def wrong(completions, topik): return [1]": f"no column 'topik'. {columns}",
        "def wrong(completions, **row): return row['Topic']": f"line 1). There is no column 'Topic'. {columns}",
    }.items():
        assert expected in page.fill_in({"code": code}).act("bench", "typed").wait().text("bench")


def test_errors_name_fields_by_their_labels(page, store, model):
    page.act("clone", store.create(tiny_config(model)).id).fill_in({"train.prompts_per_update": 3})
    assert "Prompts an update: must divide “Prompts a step”" in page.text("refusal")
    assert in_page_words("eval.episodes: is 0. Add --set eval.episodes=200.") == (
        "Held-out problems: is 0. Set “Held-out problems” to 200."
    )
    assert in_page_words(ConfigError({"env.path": "is empty"}), "python") == "Python file: is empty"
    someones_text = "rewards.py: /data/env.path, train.csv and 'eval.seed' stay as they are"
    assert in_page_words(someones_text) == someones_text


def test_a_demos_time_is_estimated_for_this_machine_until_it_has_run_here(page, store, monkeypatch):
    monkeypatch.setattr(demos, "find_gpu", lambda: None)
    monkeypatch.setattr(demos, "count_cores", lambda: 1)
    monkeypatch.setattr(demos, "has_fast_bf16", lambda: True)
    assert "About 9–15 min" in FormClient(page.form).text("demo-rhythm")
    for steps, seconds in ((200, 754), (20, 60)):  # the second is not the preset's run
        with store.create(load_config("quickstart", {"train.max_steps": steps})).editing_status() as status:
            status.state, status.seconds_spent = "finished", seconds
    assert "Took 12 min 34 s" in FormClient(page.form).text("demo-rhythm")

    monkeypatch.setattr(demos, "find_gpu", lambda: Gpu("T4", 15 * 2**30))
    page = FormClient(page.form)
    assert [page.page.attributes[f"demo-{name}"]["value"] for name in ("cern", "fs-grpo")] == ["cern", "fs-grpo-cpu"]
    assert "Not timed" in page.text("demo-cern")
