"""A run keeps to the base model that it trained on: a Hub model's commit, or a folder's files."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from grpo_lab.config.loading import override, to_toml
from grpo_lab.core import fingerprints
from grpo_lab.core.errors import InputError
from grpo_lab.evaluation.comparison import Comparison, weights_key
from grpo_lab.hub.export import export_run
from grpo_lab.hub.push import push_run
from grpo_lab.inference.resident import policy_for
from grpo_lab.runs.choices import choose
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training.sources import fix_sources
from grpo_lab.training.worker import work
from tests.support.cards import IDS, code_in
from tests.support.stand_in_hub import TOKEN, Repo
from tests.support.tiny import stopping_at, tiny_config, train_here

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spaces_env")]


def config_for(model, **changes):
    return tiny_config(str(model), **{"env__name": "spaces", "train__max_steps": 2} | changes)


def resumed(run):
    run.resume()
    work(Reporter(run))
    return run.status()


def replace_weights(folder):
    """With a file of the same size and modification time."""
    file = folder / "model.safetensors"
    before = file.stat()
    weights = {name: -weight for name, weight in load_file(file).items()}
    save_file(weights, file, metadata={"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


def files_of(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def logits_of(run, name):
    return policy_for(choose(run, name), training=False).model(IDS).logits


@pytest.fixture
def base(model, tmp_path):
    return Path(shutil.copytree(model, tmp_path / "base"))


@pytest.fixture
def repo(hub, base, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    hub.repos["org/moving"] = Repo(False, files_of(base))
    return hub.repos["org/moving"]


def move_on(repo, base):
    replace_weights(base)
    repo.replace_files(files_of(base))


def test_nothing_goes_on_over_replaced_weights_until_they_are_put_back(base, model, store, cli, hub, tmp_path):
    run = train_here(store, config_for(base, eval__episodes=4), stopping_at("grpo", 1))
    result, before = cli("eval", run.id, "--json"), logits_of(run, "trained")
    replace_weights(base)

    out = tmp_path / "out"
    for command in (["eval"], ["resume"], ["report", out], ["export", out], ["export", out, "--merged"]):
        assert "has changed since" in cli(command[0], run.id, *command[1:], code=2)
    for attempt in (lambda: push_run(run, "tester/mine", token=TOKEN), lambda: logits_of(run, "trained")):
        with pytest.raises(InputError, match=r"model\.safetensors"):
            attempt()
    assert "has changed since" in resumed(run).failure.cause and not hub.repos
    assert "has changed since" in train_here(store, config_for(base, adapter=run.id)).status().failure.cause
    newer = train_here(store, config_for(base, train__max_steps=1))
    assert not torch.allclose(logits_of(newer, "base"), before, atol=1)  # and not the one that was in memory
    assert "has changed since" in cli("eval", newer.id, "--against", run.id, code=2)
    bases = [Comparison(each, each.config).models["base"] for each in (run, newer)]
    assert weights_key(bases[0]) != weights_key(bases[1])

    shutil.rmtree(base)
    shutil.copytree(model, base, copy_function=shutil.copyfile)
    (base / "README.md").write_text("Notes")
    assert cli("eval", run.id, "--json") == result and torch.equal(logits_of(run, "trained"), before)
    assert resumed(run).state == "finished"


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "chat_template.jinja", "added_tokens.json"])
def test_the_config_and_the_tokenizer_are_part_of_the_base(name, base, store, cli):
    run = train_here(store, config_for(base, train__max_steps=1))
    with (base / name).open("a") as file:
        file.write(" ")
    assert name in cli("eval", run.id, code=2)


def test_a_large_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "user_cache_path", lambda *_, **__: tmp_path / "cache")
    monkeypatch.setattr(fingerprints, "STABLE_SECONDS", 0)
    real, reads = fingerprints._whole_sha256, []
    monkeypatch.setattr(fingerprints, "_whole_sha256", lambda file: reads.append(file) or real(file))
    file = tmp_path / "weights"
    file.write_bytes(b"a" * fingerprints.LARGE_BYTES)
    first, before = fingerprints.file_digest(file), file.stat()
    fingerprints._remembered_digest.cache_clear()  # as in a new process
    assert fingerprints.file_digest(file) == first and len(reads) == 1
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        time.sleep(0.01)
        file.write_bytes(b"b" * fingerprints.LARGE_BYTES)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprints.file_digest(file) != first


@pytest.mark.parametrize("all_weights", [False, True])
def test_a_run_keeps_to_its_commit_when_the_hub_moves_on(all_weights, repo, base, store, tmp_path):
    config, commit = config_for("org/moving", lora__all_weights=all_weights), repo.sha
    whole = train_here(store, config)
    run = train_here(store, config, stopping_at("grpo", 1))
    move_on(repo, base)
    shutil.rmtree(tmp_path / "cache")
    newer = train_here(store, config)
    assert (store.get(run.id).config.model_revision, newer.config.model_revision) == (commit, repo.sha)

    assert resumed(run).state == "finished"
    assert torch.equal(logits_of(run, "trained"), logits_of(whole, "trained"))
    assert not torch.equal(logits_of(run, "base"), logits_of(newer, "base"))
    export_run(run, tmp_path / "merged", str(tmp_path / "merged"), merged=True)
    export_run(run, tmp_path / "out", str(tmp_path / "out"))
    for folder in ("merged", "out"):
        exec(code_in(tmp_path / folder), loaded := {})
        assert torch.allclose(loaded["model"].float()(IDS).logits, logits_of(run, "trained"), atol=0.5)
    card = (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert commit in card and f"torch {torch.__version__.partition('+')[0]}" in card


def test_a_run_from_an_adapter_takes_the_commit_that_the_adapter_met(repo, base, store, hub, tmp_path):
    parent, commit = train_here(store, config_for("org/moving")), repo.sha
    export_run(parent, tmp_path / "out", "org/lora")
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_bytes())["revision"] == commit
    hub.repos["org/lora"] = Repo(False, files_of(tmp_path / "out"))
    move_on(repo, base)
    for adapter in (parent.id, str(tmp_path / "out"), "org/lora"):
        child = train_here(store, config_for("org/moving", adapter=adapter, train__max_steps=1))
        assert (child.status().state, child.config.model_revision) == ("finished", commit)
    assert child.config.adapter_revision == hub.repos["org/lora"].sha


def test_a_tag_becomes_its_commit_and_a_wrong_one_is_named(repo, base, store):
    commit = repo.sha
    move_on(repo, base)
    repo.earlier["v1"] = repo.earlier[commit]
    assert train_here(store, config_for("org/moving", model_revision="v1")).config.model_revision == commit
    failure = train_here(store, config_for("org/moving", model_revision="v9")).status().failure
    assert failure.cause == "model_revision: org/moving has no revision v9 on the Hub."


def test_unsloth_is_refused_a_commit_that_it_would_not_load(repo, base, store):
    run = store.create(config_for("org/moving"))
    settings = run.folder / "config.toml"
    settings.write_text(to_toml(config_for("org/moving", backend__trainer="unsloth")))
    fix_sources(Reporter(run))
    move_on(repo, base)
    with pytest.raises(InputError, match="Unsloth loads the newest"):
        fix_sources(Reporter(run))


def test_a_commit_is_fixed_and_loaded_offline(repo, store, hub, monkeypatch, tmp_path):
    run, commit = train_here(store, config_for("org/moving"), stopping_at("grpo", 1)), repo.sha
    hub.repos.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resumed(run).state == "finished"
    assert export_run(run, tmp_path / "out", "me/mine", merged=True).fidelity.is_faithful
    assert train_here(store, config_for("org/moving")).config.model_revision == commit


def test_a_revision_does_not_outlive_its_model(model, store):
    config = tiny_config("org/one", model_revision="abc", adapter="org/lora", adapter_revision="def")
    changed = override(config, ["model=org/two"])
    assert (changed.model_revision, changed.adapter_revision) == (None, "def")
    assert override(config, ["adapter=org/other"]).adapter_revision is None
    assert override(config, ["model=org/one", "seed=1"]).model_revision == "abc"
    assert override(config, ["model=org/two", "model_revision=abc"]).model_revision == "abc"
    assert store.create(tiny_config(model, model_revision="abc")).config.model_revision is None


def test_a_resume_after_an_upgrade_keeps_both_versions(model, store, monkeypatch):
    run = train_here(store, config_for(model), stopping_at("grpo", 1))
    monkeypatch.setattr("platform.python_version", lambda: "3.99.0")
    resumed(run)
    versions = json.loads((run.folder / "provenance.json").read_bytes())["versions"]
    assert versions["python"][1:] == ["3.99.0"] and len(versions["transformers"]) == 1


def test_a_starting_adapter_is_loaded_at_its_revision(model, store, hub):
    first, second = (train_here(store, config_for(model, seed=seed, train__max_steps=1)) for seed in (0, 1))
    repo = hub.repos["org/newer-lora"] = Repo(False, files_of(first.final_adapter))
    commit = repo.sha
    repo.replace_files(files_of(second.final_adapter))
    run = train_here(store, config_for(model, adapter="org/newer-lora", adapter_revision=commit, train__max_steps=1))
    assert torch.equal(logits_of(run, "start"), logits_of(first, "trained"))
