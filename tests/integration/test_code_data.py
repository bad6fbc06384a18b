"""The files that a reward or an environment opens: copied if they are beside it, and fingerprinted otherwise."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_lab.core.errors import InputError
from grpo_lab.process.sandbox import Sandbox
from grpo_lab.process.user_code import data_files
from grpo_lab.process.user_code.named_files import named_paths
from grpo_lab.rewards.functions import RewardFile
from grpo_lab.rewards.registry import split_key
from grpo_lab.runs.inputs import name_by_content
from grpo_lab.runs.provenance import check_unchanged
from grpo_lab.runs.reporter import Reporter
from grpo_lab.runs.store import RunStore
from grpo_lab.training.worker import work
from tests.support.paths import ROOT
from tests.support.tiny import stopping_at, tiny_config, train_here

pytestmark = pytest.mark.slow

OPENING = "import glob, json, os, sqlite3\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"


class Evaluating(RewardFile):
    def value(self):
        return self.module.value()


@pytest.fixture(autouse=True)
def sandboxes_can_import_this_module(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write_database(file, number):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("create table if not exists t (n)")
        database.execute("insert into t values (?)", [number])


def config_with(model, folder, expression, **changes):
    code = f"{OPENING}def value():\n    return {expression}\ndef mine(completions, **_):\n"
    write(folder, {"r.py": code + "    return [value() + len(each) for each in completions]\n"})
    return tiny_config(model, **{f"rewards.{folder / 'r.py'}:mine": 1.0} | changes)


def value_in(config):
    (file,) = (split_key(key)[0] for key in config.rewards if key.endswith(":mine"))
    with closing(Sandbox("r.py", Evaluating, file)) as sandbox:
        return sandbox.call("value", seconds=60)


def copied(run):
    home = run.folder / "inputs" / "1"
    return {file.relative_to(home).as_posix() for file in home.rglob("*") if file.is_file()} - {"r.py"}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    files = {"t.json": "7", "data/a.txt": "3", "data/b.txt": "4", "notes.md": "", "photos/me.jpg": "", ".env": "A=1"}
    write(folder, files)
    write_database(folder / "x.db", 7)
    return folder


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ("sqlite3.connect(HERE / 'x.db')", {"x.db"}),
        ("sqlite3.connect(f'file:{HERE}/x.db?mode=ro', uri=True)", {"x.db"}),
        ("create_engine('sqlite:///x.db')", {"x.db"}),
        ("open('t.json')", {"t.json"}),
        ("open('./t.json')", {"t.json"}),
        ("Path(__file__).with_name('t.json')", {"t.json"}),
        ("open(os.path.dirname(__file__) + '/t.json')", {"t.json"}),
        ("os.path.join(os.path.dirname(__file__), 'data', 'a.txt')", {"data/a.txt"}),
        ("HERE / 'data' / 'a.txt'", {"data/a.txt"}),
        ("HERE / 'data' / f'{name}.txt'", {"data/a.txt", "data/b.txt"}),
        ("os.listdir('data')", {"data/a.txt", "data/b.txt"}),
        ("HERE.glob('data/*')", {"data/a.txt", "data/b.txt"}),
        ("(HERE / f't{number}.json').exists(), HERE / f'{name}.md'", {"t.json"}),
        ("HERE.glob('*.json')", {"t.json"}),
        ("glob.glob('data/*.txt')", {"data/a.txt", "data/b.txt"}),
        ("[f for f in os.listdir(HERE) if f.endswith('.json')]", {"t.json"}),
        ("row['photos'], row.get('data'), ' '.join(words), 1 / 2", set()),
        ("Path('.'), HERE / '..', HERE.glob('*'), HERE.rglob('*.*'), open('/'), HERE / name", set()),
        ("open('.env'), HERE / '.env'", set()),
    ],
)
def test_the_files_that_code_names_are_copied_and_no_others(expression, names, project, model, store):
    assert copied(store.create(config_with(model, project, expression))) == names


@given(st.text())
def test_any_text_in_code_is_safe_to_look_up(tmp_path_factory, text):
    folder = tmp_path_factory.getbasetemp() / "any-text" / "code"
    write(folder, {"r.py": f"open({text!a}); HERE / {text!a}; HERE.rglob({text!a}); {text * 300!a}"})
    for name in named_paths(folder / "r.py"):
        assert set(data_files.matching_files(folder, name)) <= {folder / "r.py"}


def test_a_run_scores_from_its_own_copies_wherever_it_is_started(project, model, store):
    parts = [
        "sqlite3.connect('x.db').execute('select sum(n) from t').fetchone()[0]",
        "json.loads((HERE / 't.json').read_text())",
        "sum(int(file.read_text()) for file in (HERE / 'data').iterdir())",
    ]
    config = config_with(model, project, " + ".join(parts))
    assert value_in(config) == 21
    run = store.create(config)
    write(project, {"t.json": "100", "data/c.txt": "100"})
    write_database(project / "x.db", 100)
    assert value_in(run.config) == 21
    shutil.rmtree(project)
    assert value_in(store.create(run.config).config) == 21


def test_a_name_from_the_working_folder_is_found_too(project, model, store, monkeypatch):
    monkeypatch.chdir(project)
    config = config_with(model, project / "code", "int(open('data/a.txt').read())")
    run = store.create(config)
    assert value_in(config) == 3 and copied(run) == {"data/a.txt"}


@pytest.mark.parametrize(
    "above", ["HERE.parent", "Path(__file__).resolve().parents[1]", "Path(os.path.dirname(os.path.dirname(__file__)))"]
)
def test_a_folder_next_to_the_codes_folder_is_copied(above, project, model, store):
    run = store.create(config_with(model, project / "code", f"len(list(({above} / 'data').glob('*')))"))
    shutil.rmtree(project)
    assert value_in(run.config) == 2


def test_a_computed_name_is_copied_when_it_is_first_opened(project, model, store):
    write(project.parent, {"above.txt": "1"})
    parts = [
        "int(open('nosj.t'[::-1]).read())",
        "sqlite3.connect(HERE / 'bd.x'[::-1]).execute('select n from t').fetchone()[0]",
        "len(os.listdir(HERE / 'atad'[::-1]))",
        "int((HERE.parent / 'txt.evoba'[::-1]).read_text())",
    ]
    run = store.create(config_with(model, project, " + ".join(parts)))
    assert value_in(run.config) == 17 and copied(run) == {"t.json", "x.db", "data/a.txt", "data/b.txt"}
    shutil.rmtree(project)
    assert value_in(run.config) == 17


def test_secrets_and_runs_in_a_folder_of_data_stay_out(project, model):
    secrets = {".netrc": "", "credentials.json": "", "id_rsa": "", "note.txt": "hf_" + "a" * 30, ".git/config": ""}
    write(project / "data", secrets | {"env/pyvenv.cfg": "", "env/lib.txt": ""})
    store = RunStore(project / "data" / "home")
    config = config_with(model, project, "os.listdir(HERE / 'data') and open('.env').read()")
    store.create(config)
    run = store.create(config)
    assert copied(run) == {"data/a.txt", "data/b.txt"}
    with pytest.raises(InputError, match=r"\.env is hidden or may hold a secret"):
        value_in(run.config)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_FILES"])
def test_too_much_data_is_refused(limit, project, model, store, monkeypatch):
    monkeypatch.setattr(data_files, limit, 1)
    with pytest.raises(InputError, match="over the limit"):
        store.create(config_with(model, project, "HERE / 'data'"))
    assert not list(store.folder.iterdir())


def test_an_environment_gets_the_file_that_its_options_name(project, model, store):
    code = "from grpo_lab.envs.contract import Environment, Layer\nclass Mine(Environment):\n"
    code += "    layers = property(lambda self: {'a': Layer(float(open('t.json').read()), '')})\n    reset = None\n"
    write(project, {"r.py": code})
    env = {"env__name": "python", "env__path": str(project / "r.py"), "env__options": {"words": "data/a.txt"}}
    run = store.create(tiny_config(model, **env))
    assert run.config.weights == {"a": 7} and copied(run) == {"t.json", "data/a.txt"}


def test_a_changed_file_at_an_absolute_path_stops_what_rests_on_it(project, model, store, cli, tmp_path, spaces_env):
    table, log = str(project / "t.json"), str(project / "notes.md")
    expression = f"int(open({table!r}).read()) + 0 * len(open({log!r}).read()) * open({log!r}, 'a').write('.')"
    config = config_with(model, project, expression, env__name="spaces", train__max_steps=2)
    run = train_here(store, config, stopping_at("grpo", 1))
    write(project, {"t.json": "8"})
    for command in (["eval"], ["resume"], ["export", tmp_path / "out"]):
        assert f"{table} has changed" in cli(command[0], run.id, *command[1:], code=2)
    with pytest.raises(InputError, match="has changed"):
        value_in(run.config)
    write(project, {"t.json": "7"})
    run.resume()
    work(Reporter(run))
    assert run.status().state == "finished"


def test_a_database_at_an_absolute_path_is_fingerprinted_unless_the_code_writes_it(project, model, store):
    connection = f"sqlite3.connect({str(project / 'x.db')!r}, isolation_level=None)"
    reader = store.create(config_with(model, project, f"{connection}.execute('select n from t').fetchone()"))
    writer = store.create(config_with(model, project, f"{connection}.execute('insert into t values (1)').rowcount"))
    assert (value_in(reader.config), value_in(writer.config)) == ((7,), 1)
    check_unchanged(writer)
    with pytest.raises(InputError, match=r"x\.db has changed"):
        check_unchanged(reader)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_rewards_name_in_the_evaluation_cache_changes_with_its_data(absolute, project, model):
    config_with(model, project, f"open({str(project / 't.json') if absolute else 't.json'!r})")
    before = name_by_content(str(project / "r.py"))
    write(project, {"t.json": "8"})
    assert name_by_content(str(project / "r.py")) != before
