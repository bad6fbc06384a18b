"""Pushing through the real huggingface_hub client, to a stand-in Hub."""

import pytest
import torch
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from grpo_lab.core.errors import InputError, WorkError
from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.hub import client
from grpo_lab.hub.card import as_text
from grpo_lab.hub.push import push_run
from grpo_lab.models.adapters import with_adapter
from grpo_lab.models.loading import load_base
from tests.support.spaces import answering, exports_here  # noqa: F401
from tests.support.stand_in_hub import READ_TOKEN, TOKEN, Repo
from tests.support.tiny import stopping_at, tiny_config, train_here

pytestmark = pytest.mark.usefixtures("exports_here")


def test_a_push_is_private_and_complete_and_leaks_no_path_or_token(finished_run, hub, tmp_path_factory):
    assert push_run(finished_run, "my-adapter", token=TOKEN)[0] == f"{hub.url}/tester/my-adapter"
    repo = hub.repos["tester/my-adapter"]
    assert repo.private
    assert repo.files.keys() == {
        *("adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "tokenizer_config.json"),
        *(
            "chat_template.jinja",
            "grpo_lab_config.toml",
            "metrics.jsonl",
            "curves.png",
            "generation_config.json",
            "README.md",
        ),
        *(".gitattributes", "grpo_lab_export.json"),
    }
    assert (
        repo.files["adapter_model.safetensors"]
        == (finished_run.final_adapter / "adapter_model.safetensors").read_bytes()
    )
    assert repo.files["curves.png"].startswith(b"\x89PNG")
    for secret in (str(tmp_path_factory.getbasetemp()), TOKEN):
        assert not [name for name, data in repo.files.items() if secret.encode() in data]
    card = ModelCard(repo.files["README.md"].decode())
    assert card.data.base_model is None and stored_evaluation(finished_run).verdict() in card.text


def test_the_cards_snippet_loads_a_stopped_runs_latest_checkpoint(model, hub, store, spaces_env):
    hub.repos["org/tiny"] = Repo(False, {file.name: file.read_bytes() for file in (store.home / model).iterdir()})
    run = train_here(store, tiny_config("org/tiny", env__name="spaces"), stopping_at("grpo", 2))
    push_run(run, "tester/stopped", private=False, token=TOKEN)
    card = ModelCard(hub.repos["tester/stopped"].files["README.md"].decode())
    assert card.data.base_model == "org/tiny" and "not been evaluated" in card.text
    loaded = {}
    exec(card.text.split("```python")[1].split("```")[0], loaded)
    ids = loaded["tokenizer"]("Plan one week.", return_tensors="pt")["input_ids"]
    trained = with_adapter(load_base(model, "cpu", "fp32"), run.checkpoints()[2])
    torch.testing.assert_close(loaded["model"](ids).logits, trained.model(ids).logits, atol=1e-4, rtol=0)


def test_a_private_push_never_lands_in_a_public_repository(finished_run, hub):
    hub.repos["tester/open"] = Repo(private=False)
    with pytest.raises(InputError, match="is public"):
        push_run(finished_run, "tester/open", token=TOKEN)
    assert not hub.repos["tester/open"].files


def test_a_private_repository_goes_public_only_with_consent_and_a_push_that_went_through(finished_run, hub):
    repo = hub.repos["tester/closed"] = Repo(private=True)
    with pytest.raises(client.NeedsConsent, match="makes it public"):
        push_run(finished_run, "closed", private=False, token=TOKEN)
    hub.refuse_commits = True
    with pytest.raises(WorkError):
        push_run(finished_run, "closed", private=False, token=TOKEN, replace=True)
    assert repo.private
    hub.refuse_commits = False
    push_run(finished_run, "closed", private=False, token=TOKEN, replace=True)
    assert repo.commits and not repo.private


def test_a_failed_push_of_a_run_on_a_local_model_can_be_repeated(finished_run, hub):
    hub.refuse_commits = True
    with pytest.raises(WorkError, match="500: Storage is down"):
        push_run(finished_run, "tester/again", token=TOKEN)
    hub.refuse_commits = False
    push_run(finished_run, "tester/again", token=TOKEN)
    assert "README.md" in hub.repos["tester/again"].files


def test_pushing_over_something_else_asks_first(cli, run, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    theirs = {"README.md": b"Mine", "config.json": b"{}", "model.safetensors": b"weights", "notes/config.json": b"{}"}
    repo = hub.repos["tester/taken"] = Repo(True, dict(theirs))
    assert "holds something else" in cli("push", run.id, "taken", code=2)
    answering(monkeypatch, "n")
    assert "Nothing was changed" in cli("push", run.id, "taken", code=2) and repo.files == theirs

    answering(monkeypatch, "y")
    assert cli("push", run.id, "taken", "--checkpoint", "2").strip() == f"{hub.url}/tester/taken"
    assert theirs.keys() & repo.files.keys() == {"README.md", "notes/config.json"}

    answering(monkeypatch, "n")
    cli("push", run.id, "taken")  # a later step of the same run needs no consent
    assert b"and then 4 GRPO steps" in repo.files["README.md"]
    assert "Nothing was changed" in cli("push", run.id, "taken", "--checkpoint", "2", code=2)
    answering(monkeypatch, "n")
    assert f"step 4 of run {run.id}, not merged" in cli("push", run.id, "taken", "--merged", code=2)
    cli("push", run.id, "taken", "--merged", "--yes")
    assert "model.safetensors" in repo.files and "adapter_config.json" not in repo.files


def test_a_hub_that_never_answers_is_given_up_on(hub, monkeypatch):
    hub.repos["a/b"] = Repo(False)
    monkeypatch.setattr(client, "SILENCE_SECONDS", 0.2)
    with hub.lock, pytest.raises(WorkError, match="cannot be reached"), client.hub_errors("a/b", "Try again."):
        client.connect("Asking", TOKEN).model_info("a/b")


@pytest.mark.parametrize(
    ("repo_id", "token", "message"),
    [
        ("a b", TOKEN, "not a repository id"),
        ("ok", None, "needs a Hugging Face token"),
        ("ok", "hf_wrong", "refused the token"),
        ("ok", READ_TOKEN, "read access only"),
    ],
)
def test_a_push_that_cannot_work_says_why(repo_id, token, message, finished_run, hub):
    with pytest.raises((InputError, WorkError), match=message):
        push_run(finished_run, repo_id, token=token)


@given(st.text("ab_*`<>[]()!|&#;:/\\~ \n", min_size=1))
def test_text_in_a_card_stays_text(text):
    (inline,) = MarkdownIt("commonmark").enable("strikethrough").parseInline(as_text(text))
    assert {token.type for token in inline.children} <= {"text"}
    assert "".join(token.content for token in inline.children) == " ".join(text.split())
