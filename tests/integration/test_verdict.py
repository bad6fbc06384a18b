"""Policies that fooled the verdict: one that says one thing, one that abstains, and one whose parent saw the test."""

import csv
import re
import shutil
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_lab.core.files import read_records
from grpo_lab.core.messages import prompt_text
from grpo_lab.evaluation import evaluate
from grpo_lab.evaluation.comparison import Comparison
from grpo_lab.evaluation.held_out import HeldOut
from grpo_lab.evaluation.stored import read_rows, stored_evaluation
from grpo_lab.evaluation.trials import ScoresSeen
from grpo_lab.rollouts.collector import scripted_actor
from grpo_lab.rollouts.task import Span
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training.worker import work
from tests.support.paths import ROOT
from tests.support.runs import resume_here
from tests.support.tiny import dataset_config, stopping_at, task_of, tiny_config, train_here, write_questions

pytestmark = pytest.mark.slow

GUESS = ROOT / "docs" / "examples" / "guess.py"
REWARDS = """
import re

def _texts(completions):
    return [each if isinstance(each, str) else each[0]["content"] for each in completions]

def braces(completions, **_):
    return [float(bool(re.fullmatch(r"Label: \\{\\w+\\}", text))) for text in _texts(completions)]

def label(completions, answer, **_):
    return [float(text == "Label: {%s}" % right) for text, right in zip(_texts(completions), answer)]

def error(completions, wanted, **_):
    pairs = zip(_texts(completions), wanted)
    return [abs(int(text) - int(right)) if text.isdecimal() and text.isascii() else None for text, right in pairs]

def closeness(completions, wanted, **_):
    return [None if each is None else -each for each in error(completions, wanted)]

def odd_rows_only(completions, wanted, **_):
    return [-1.0 if int(right) % 2 else None for right in wanted]
"""


def saying(reply):
    """`reply` takes the number in the prompt, and some luck."""
    return scripted_actor(lambda episode, rng: reply(int(re.search(r"\d+", prompt_text(episode.observe()))[0]), rng))


@pytest.fixture
def judge(store, monkeypatch):
    """Evaluates a real run, with scripts in the place of its models."""

    def evaluation(config, start, trained):
        run = train_here(store, config)
        actors = {False: start, True: trained}
        monkeypatch.setattr(
            evaluate._Evaluator, "_actor", lambda _, task, model, greedy: actors[bool(model.choice.adapter)]
        )
        wanted = run.config.model_copy(update={"eval": run.config.eval.model_copy(update={"episodes": 60})})
        return run, evaluate.evaluate(Comparison(run, wanted), None, lambda *_: None)

    return evaluation


@pytest.fixture
def task(model, tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)

    def config(header, line, **layers):
        (tmp_path / "rows.csv").write_text("\n".join([header, *map(line, range(300))]))
        keys = {
            name if name == "exact_match" else f"{tmp_path / 'mine.py'}:{name}": each for name, each in layers.items()
        }
        return dataset_config(model, tmp_path / "rows.csv", keys, train__max_steps=1)

    return config


def kind(number):
    return "spam" if number % 4 else "ham"


def test_one_reply_to_everything_is_no_better_than_a_constant_on_a_task_without_answers(judge, task):
    config = task("question", lambda n: f"Sort mail {n}.", braces=1)
    _, result = judge(config, saying(lambda *_: "hm"), saying(lambda *_: "Label: {ham}"))
    assert result.gain.low > 0 and result.trained_vs["constant"].mean == 0 and not result.improved
    assert result.policies["constant"].reply == "Label: {ham}"


def test_the_models_form_is_tried_around_the_commonest_answer(judge, task):
    config = task("question,answer", lambda n: f"Sort mail {n}.,{kind(n)}", braces=1, label=1)
    _, result = judge(config, saying(lambda *_: "hm"), saying(lambda *_: "Label: {ham}"))
    assert result.policies["constant"].reply == "Label: {spam}" and not result.improved
    assert result.success_layer is None  # the oracle's bare answers earn neither layer


def test_a_model_that_reads_still_beats_the_constant_and_success_is_no_format(judge, task):
    config = task(
        "question,answer,demonstration", lambda n: f"Mail {n}.,{kind(n)},Label: {{{kind(n)}}}", braces=3, label=1
    )
    config = config.model_copy(update={"env": config.env.model_copy(update={"demonstration_column": "demonstration"})})
    _, result = judge(config, saying(lambda *_: "hm"), saying(lambda n, _: f"Label: {{{kind(n)}}}"))
    assert result.improved and result.success_layer == "label" and result.policies["oracle"].pass_at[1] == 1


def test_the_constant_follows_who_is_judged(judge, task):
    run, _ = judge(
        task("question", lambda n: f"Mail {n}.", braces=1), saying(lambda *_: "hm"), saying(lambda *_: "Label: {a}")
    )
    wanted = run.config.model_copy(update={"eval": run.config.eval.model_copy(update={"episodes": 60})})
    assert evaluate.evaluate(Comparison(run, wanted, "start"), None, lambda *_: None).policies["constant"].reply == "hm"


def test_a_fixed_sequence_of_replies_is_a_constant_too(judge, model):
    config = tiny_config(model, env__name="python", env__path=str(GUESS), train__max_steps=1)
    blind = scripted_actor(lambda game, _: "246"[len(game.observe()) // 2])
    _, result = judge(config, scripted_actor(lambda *_: "hm"), blind)
    assert result.policies["constant"].reply == "2 → 4 → 6" and result.trained_vs["constant"].mean == 0


def off_by(number):
    return str(number + number % 10)


@pytest.mark.parametrize("layers", [{"closeness": 1}, {"error": -1}], ids=["negative scores", "negative weight"])
@pytest.mark.parametrize("passes_from", [0, 5], ids=["always", "on the hard ones"])
def test_abstaining_gains_nothing(layers, passes_from, judge, task, cli, tmp_path):
    config = task("question,wanted", lambda n: f"Echo {n}.,{n}", **layers)
    shy = saying(lambda n, _: "pass" if n % 10 >= passes_from else off_by(n))
    run, result = judge(config, saying(lambda n, _: off_by(n)), shy)
    ((layer, weight),) = layers.items()
    assert result.tallies["start"].wins == 0 and weight * result.trained_vs_start_by_layer[layer].mean <= 0
    rows = read_rows(run, result)
    passed = sum(samples[0].replies == ["pass"] for samples in rows.trials["trained"].attempts)
    assert result.policies["trained"].missing == {layer: passed} and f"{passed} of trained on" in result.method()
    cli("report", run.id, tmp_path / "out", "--set", "eval.episodes=60")
    with (tmp_path / "out" / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        lines = [line for line in csv.DictReader(file) if line["policy"] == "trained"]
    assert sum(bool(line[f"missing/{layer}"]) for line in lines) == passed
    assert sum(float(line["total"]) for line in lines) / len(lines) == pytest.approx(result.policies["trained"].mean)


def test_validation_pays_nothing_for_abstaining_and_leaves_alone_a_layer_that_skips_rows(task, tmp_path):
    config = task("question,wanted", lambda n: f"Echo {n}.,{n}", closeness=1, odd_rows_only=1)
    with closing(task_of(config)) as prepared:
        settings = config.eval.model_copy(update={"episodes": 15, "split": "validation"})
        held_out, silent = HeldOut(prepared, settings), saying(lambda *_: "pass")
        first, answering = held_out.trial(silent), held_out.trial(saying(lambda n, _: off_by(n)))
        numbers = [int(case.columns["wanted"]) for case in held_out.cases()]
        assert answering.totals == [-(n % 10) - n % 2 for n in numbers] and not answering.missing
        assert max(first.totals) <= min(answering.totals) and first.missing == {"closeness": len(numbers)}
        assert HeldOut(prepared, settings).lesson_reward(silent, prepared.weights, Span()) == first.score.mean


scores = st.lists(st.lists(st.none() | st.integers(-9, 9), min_size=2, max_size=2), min_size=1, max_size=6)


@given(scores, st.sampled_from([-2.0, 1.0]))
def test_a_missing_score_never_beats_one_that_was_given(pairs, weight):
    totals = ScoresSeen().totals([[{"a": score} for score in pair] for pair in pairs], {"a": weight})
    given_totals = [weight * score for pair in pairs for score in pair if score is not None]
    for pair, counted in zip(pairs, totals, strict=True):
        for score, total in zip(pair, counted, strict=True):
            if pair == [None, None]:
                assert total == 0
            else:
                assert total == (min([0, *given_totals]) if score is None else weight * score)


def questions(config, split):
    with closing(task_of(config)) as task:
        env = task.env
        size = env.train_size if split == "train" else env.held_out_size(split)
        return numbers_in(prompt_text(env.replay(env.problem(split, index)).observe()) for index in range(size))


def numbers_in(prompts):
    return {re.search(r"What is (\d+)", prompt)[1] for prompt in prompts}


@pytest.mark.parametrize("how", ["id", "folder", "all weights"])
def test_no_row_that_an_ancestor_trained_on_is_held_out(how, model, store, tmp_path):
    path, quick = tmp_path / "sums.csv", {"train__max_steps": 1, "train__eval_steps": 0}
    whole = {"lora__all_weights": True} if how == "all weights" else {}
    first = train_here(store, dataset_config(model, write_questions(path, 100), **quick, **whole, env__split_seed=1))
    (first.folder / "run.json").write_text('{"format_version": 1}')
    first = store.get(first.id)
    seen = questions(first.config, "train")
    source = str(first.final_adapter) if how == "folder" else f"{first.id}:1"
    second = train_here(store, dataset_config(model, write_questions(path, 20), **quick, **whole, adapter=source))
    seen |= questions(second.config, "train")
    if not whole:
        store.delete(first)

    path.write_text(write_questions(path, 200).read_text().replace("question,", "sum,"))
    settings = {"env__prompt_template": "Think. {sum}", "eval__episodes": 200, "train__max_steps": 1}
    third = store.create(dataset_config(model, path, **settings, **whole, adapter=second.id))
    work(Reporter(third))
    shutil.rmtree(second.folder)
    result, held_out = stored_evaluation(third), questions(third.config, "test")
    assert numbers_in(case.prompt for case in read_rows(third, result).cases) == held_out - seen
    assert result.left_out == len(held_out & seen) > 0
    with closing(task_of(third.config)) as task:
        cases = HeldOut(task, third.config.eval.model_copy(update={"split": "validation"})).cases()
    assert numbers_in(case.prompt for case in cases) == questions(third.config, "validation") - seen
    assert b"What is" not in b"".join(file.read_bytes() for file in third.folder.glob("*.bin"))


def test_validation_remembers_the_worst_score_across_a_resume(model, store, tmp_path):
    (tmp_path / "tired.py").write_text(
        "def tired(completions, trainer_state, **_):\n"
        "    return [-3.0 if trainer_state.global_step < 1 else None for _ in completions]"
    )
    layers, path = {f"{tmp_path / 'tired.py'}:tired": 1}, write_questions(tmp_path / "sums.csv", 200)
    config = dataset_config(model, path, layers, train__eval_steps=1, eval__episodes=4)
    run = train_here(store, config, stopping_at("grpo", 2))
    assert run.status().state == "stopped"
    resume_here(run)
    assert [record["reward"] for record, _ in read_records(run.validation_log)] == [-3.0] * 5


def test_a_run_whose_parent_trained_on_all_its_held_out_rows_still_finishes(model, store, tmp_path):
    path = write_questions(tmp_path / "sums.csv", 200)
    parent = train_here(store, dataset_config(model, path, train__max_steps=1, env__test_fraction=0))
    run = train_here(store, dataset_config(model, path, train__max_steps=1, eval__episodes=9, adapter=parent.id))
    assert run.status().state == "finished" and stored_evaluation(run) is None and run.best_step() is None
