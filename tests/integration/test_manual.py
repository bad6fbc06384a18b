"""The manual's commands, snippets and links. Those of api.md run in test_api.py, and the card's in test_export.py."""

import json
import re
import runpy
import shlex
import shutil
import tomllib

import pytest

from grpo_lab.config.loading import config_from_keys, flatten, load_config
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training.worker import work
from grpo_lab_ui.cli import commands
from grpo_lab_ui.cli.main import parser
from tests.support.paths import ROOT
from tests.support.stand_in_hub import Repo
from tests.support.tiny import dataset_config, save_model, train_here, write_questions

PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SMALL = ["precision=fp32", "sampling.max_completion_length=4", "sampling.num_generations=2", "eval.episodes=2"]


def blocks(language, name=None):
    texts = [text for page, text in PAGES.items() if name in (None, page.name)]
    return [block for text in texts for block in re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)]


def command_lines(name=None):
    lines = [line.lstrip("!") for block in blocks(r"(?:sh|bash)", name) for line in block.splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("grpo-lab ")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=8192)


@pytest.fixture
def follow(cli, model, monkeypatch):
    """Runs a page's commands. Training is in this process, on a tiny model, and stops early."""

    class OneStep(Reporter):
        def report(self, phase, done=0, total=0):
            super().report(phase, done, total)
            if phase == "grpo" and done:
                self.run.stop()

    monkeypatch.setattr(commands, "_see_through", lambda runs: work(OneStep(runs[0])))
    shrink = [word for setting in [f"model={model}", *SMALL] for word in ("--set", setting)]

    def run_page(name, **names):
        outputs = []
        for words in command_lines(name):
            words = [re.sub(r"\b[A-Z_]+\b", lambda found: names[found[0]], word) for word in words]
            outputs.append(cli(*words, *(shrink if words[0] == "train" else ())))
        return outputs

    return run_page


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, link) for page, text in PAGES.items() for link in re.findall(r"\]\((?!http)([^)]+)\)", text)]
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), (page.name, link)
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.M)
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, (page.name, link)
    assert {(page.parent / link).resolve() for page, link in links if page.name == "README.md"} >= set(
        ROOT.glob("docs/*.md")
    )


@pytest.mark.parametrize("words", command_lines(), ids=" ".join)
def test_every_command_line_is_understood(words):
    options = parser().parse_args(words)
    if words[0] == "train" and not options.source.endswith((".toml", ".xlsx")):
        assert load_config(options.source, options.overrides) != load_config(options.source)


def test_every_command_has_its_line_in_the_table():
    names = re.findall(r"^    (\w+)", parser().format_help(), re.M)
    table = PAGES[ROOT / "docs" / "commands.md"]
    assert len(names) > 10 and [name for name in names if not re.search(rf"`(grpo-lab )?{name}\b", table)] == []


@pytest.mark.parametrize("snippet", blocks("toml"), ids=lambda snippet: snippet.split()[0])
def test_every_toml_snippet_is_a_valid_part_of_a_config(snippet):
    values = flatten(tomllib.loads(snippet))
    schedules = values.get("train.reward_schedules", {}) or [key for key in values if "reward_schedules." in key]
    task = "fs-grpo" if schedules else "rookworld" if "by_task" in snippet else "lifestack"
    own = {"rewards.own.py:brevity": 1} if schedules else {}
    config = config_from_keys({"model": "a/b", "env.name": task} | own | values)
    assert config != config_from_keys({"model": "a/b", "env.name": task})


def test_the_reward_function_scores(cli, tmp_path):
    (tmp_path / "my_rewards.py").write_text(*blocks("python", "reward-layers.md"))
    write_questions(tmp_path / "sums.csv")
    task = 'model = "a/b"\n[env]\nname = "dataset"\npath = "sums.csv"\n'
    (tmp_path / "run.toml").write_text(task + blocks("toml", "reward-layers.md")[0])
    (tmp_path / "in.jsonl").write_text(json.dumps({"question": "1 and 1?", "answer": "2", "completion": "#### 2"}))
    scores = json.loads(cli("score", tmp_path / "run.toml", tmp_path / "in.jsonl"))
    assert scores["layers"] == {"math_answer": 1, "regex": 1, "brevity": 1}


def test_the_line_to_score_scores(cli, tmp_path):
    (tmp_path / "in.jsonl").write_text(*blocks("json", "commands.md"))
    assert json.loads(cli("score", "quickstart", tmp_path / "in.jsonl"))["layers"]["env_reward"] is not None


def test_the_example_with_your_own_data_trains(follow, store, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "docs" / "examples", tmp_path / "examples"))
    runpy.run_path("make_trips.py", run_name="__main__")
    follow("your-own-data.md")
    assert "rewards/names_it/mean" in store.runs()[0].metrics()[0]


def test_a_comparison_and_a_later_stage_start_from_earlier_runs(follow, store, model, hub, tmp_path):
    config = dataset_config(model, write_questions(tmp_path / "sums.csv"), train__max_steps=2, train__eval_steps=1)
    config = config.model_copy(update={"eval": config.eval.model_copy(update={"episodes": 4})})
    run, other = train_here(store, config), train_here(store, config)
    rows = "".join(json.dumps({"question": f"{n} and 1?", "answer": f"#### {n + 1}"}) + "\n" for n in range(6)).encode()
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n  - {split: train, path: a.jsonl}\n"
    card += "  - {split: test, path: b.jsonl}\n---"
    files = {"README.md": card.encode(), "a.jsonl": rows, "b.jsonl": rows.replace(b"and", b"plus")}
    hub.repos["openai/gsm8k"] = Repo(False, files)
    (table,) = follow("results.md", RUN=run.id, OTHER_RUN=other.id)
    assert other.id in table and "gsm8k-cpu" in table and "topic" in table

    follow("episodes-and-curricula.md", RUN=run.id)
    (later,) = set(store.runs()) - {run, other}
    assert later.metrics()[0]["stage"] == 3
