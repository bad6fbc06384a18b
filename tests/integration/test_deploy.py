"""Deploying through the real huggingface_hub client, to a stand-in Hub."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest
from huggingface_hub import SpaceCard

from grpo_lab.hub.folders import files_in
from tests.support.paths import ROOT
from tests.support.spaces import SPACE, answering, signed_in  # noqa: F401
from tests.support.stand_in_hub import READ_TOKEN, SPACE_TOKEN, TOKEN, Repo

pytestmark = pytest.mark.usefixtures("signed_in")


def test_a_new_space_is_private_free_and_has_the_token_only_as_a_secret(cli, hub):
    printed = cli("deploy", "lab")
    space = hub.repos[SPACE]
    assert space.private and space.hardware == "cpu-basic" and space.secrets == {"HF_TOKEN": TOKEN}
    assert "sends your token" in printed and "free" in printed and TOKEN not in printed
    assert not [name for name, data in space.files.items() if TOKEN.encode() in data or name.endswith(".pyc")]
    assert {name.partition("/")[0] for name in space.files} == {
        *(".gitattributes", "README.md", "app.py", "engine", "packages.txt", "requirements.txt", "ui")
    }
    card = SpaceCard(space.files["README.md"].decode()).data
    assert (card.sdk_version, card.python_version, card.hf_oauth) == (version("gradio"), "3.11", True)
    assert space.files["packages.txt"] == b"stockfish\n"


def test_paid_hardware_is_stated_and_agreed_to_before_anything_is_billed(cli, hub, monkeypatch):
    assert "billing tester at $0.40 an hour" in cli("deploy", SPACE, "--hardware", "t4-small", code=2)
    assert not hub.repos

    hub.refuse_commits = True
    assert "Deploy again" in cli("deploy", SPACE, "--hardware", "t4-small", "--yes", code=1)
    assert hub.repos[SPACE].hardware == "cpu-basic"

    hub.refuse_commits = False
    answering(monkeypatch, "yes")
    assert "idle for 60 minutes" in cli("deploy", SPACE, "--hardware", "t4-small")
    assert (hub.repos[SPACE].hardware, hub.repos[SPACE].sleep_seconds) == ("t4-small", 3600)
    assert "$0.40 an hour" in cli("deploy", SPACE, "--sleep-minutes", "15")
    assert (hub.repos[SPACE].hardware, hub.repos[SPACE].sleep_seconds) == ("t4-small", 900)


def test_an_update_drops_old_code_and_keeps_what_was_added(cli, hub, tmp_path):
    (tmp_path / "task").mkdir()
    for name, text in {
        "task/chess.py": "",
        "task/.env": "A=1",
        "requirements.txt": "rich",
        "packages.txt": "jq",
    }.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "task" / "link").symlink_to(tmp_path / "packages.txt")
    given = ["openenv", *(tmp_path / name for name in ("task", "requirements.txt", "packages.txt"))]
    cli("deploy", SPACE, *(word for each in given for word in ("--with", each)))
    space = hub.repos[SPACE]
    first = dict(space.files)
    assert [name for name in first if name.startswith("files/")] == ["files/task/chess.py"]
    assert b"\nopenenv>=" in first["requirements.txt"] and first["requirements.txt"].endswith(b"\nrich\n")
    assert first["packages.txt"] == b"stockfish\njq\n"

    space.files["engine/gone.py"], space.secrets["HF_TOKEN"] = b"", SPACE_TOKEN
    assert "keeps the Space's HF_TOKEN" in cli("deploy", SPACE)
    assert space.files == first and space.secrets["HF_TOKEN"] == SPACE_TOKEN


def test_nobody_else_gets_the_token_without_consent(cli, hub, monkeypatch):
    assert "whoever can write to acme" in cli("deploy", "acme/lab", code=2)
    monkeypatch.setenv("GRPO_LAB_SPACE_TOKEN", SPACE_TOKEN)
    assert "can be read by ada, bo" in cli("deploy", SPACE, "--users", "ada, bo", code=2) and not hub.repos
    cli("deploy", SPACE, "--users", "ada, bo", "--yes")
    space = hub.repos[SPACE]
    assert space.variables == {"GRPO_LAB_USERS": "ada,bo"} and space.secrets == {"HF_TOKEN": SPACE_TOKEN}

    monkeypatch.delenv("GRPO_LAB_SPACE_TOKEN")
    assert "can be read by cy," in cli("deploy", SPACE, "--users", "ada,cy", code=2)
    cli("deploy", SPACE, "--users", "")
    assert not space.variables


def test_another_app_is_not_replaced_and_files_are_not_made_public_without_consent(cli, hub, tmp_path):
    space = hub.repos[SPACE] = Repo(False, {"app.py": b"print(1)"})
    (tmp_path / "rows.csv").write_text("a,b")
    refusal = cli("deploy", SPACE, "--with", tmp_path / "rows.csv", code=2)
    assert "holds something else (app.py)" in refusal and "anyone can read your files" in refusal
    assert not space.commits and not space.secrets


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a b"], "not a repository id"),
        ([SPACE, "--hardware", "zero-a10g"], "ZeroGPU cannot train"),
        ([SPACE, "--hardware", "t4-smal"], "Did you mean t4-small?"),
        ([SPACE, "--sleep-minutes", "1"], "at least 5"),
        ([SPACE, "--users", "a/b"], "not a Hugging Face name"),
        ([SPACE, "--with", "nothing"], "nor an extra (openenv"),
        ([SPACE, "--with", ".env"], "never sent"),
        ([SPACE, "--with", "leaky.py"], "files/leaky.py holds a token"),
        ([SPACE, "--dry-run", "."], "not empty"),
    ],
)
def test_bad_input_sends_nothing(arguments, message, cli, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (".env", "leaky.py"):
        Path(name).write_text(f"token = {TOKEN!r}")
    assert message in cli("deploy", *arguments, code=2) and not hub.repos


def test_a_token_that_cannot_back_up_is_refused(cli, hub, monkeypatch):
    monkeypatch.setenv("GRPO_LAB_SPACE_TOKEN", READ_TOKEN)
    assert "can only read" in cli("deploy", SPACE, code=2) and not hub.repos


def test_zero_gpu_is_explained_at_an_update_and_at_start_up(cli, hub, monkeypatch):
    hub.repos[SPACE] = Repo(True, hardware="zero-a10g")
    assert "is on ZeroGPU" in cli("deploy", SPACE, code=2)
    monkeypatch.setenv("SPACES_ZERO_GPU", "true")
    assert "one short call at a time" in cli("serve", code=2)


def test_an_installed_wheel_writes_the_same_tree_as_a_checkout(cli, hub, tmp_path):
    assert "Nothing was sent" in cli("deploy", SPACE, "--dry-run", tmp_path / "checkout", "--with", "openenv")
    assert not hub.repos and not list((ROOT / "spaces").glob("**/*.py"))
    source, prefix = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "tests", "*.egg-info", "__pycache__"))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile", "--quiet"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--prefix", prefix, source], check=True)
    shutil.rmtree(source)
    site = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    assert not (site / "spaces").exists()
    command = [sys.executable, "-m", "grpo_lab_ui.cli.main", "deploy", SPACE, "--dry-run", "wheel", "--with", "openenv"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    ours, theirs = ({n: f.read_bytes() for n, f in files_in(tmp_path / each).items()} for each in ("checkout", "wheel"))
    assert ours == theirs
