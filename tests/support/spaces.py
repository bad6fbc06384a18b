"""What the tests of exports and Spaces share."""

import io
import sys

import pytest

from grpo_lab.hub import export
from grpo_lab.hub.export import export_run
from tests.support.stand_in_hub import TOKEN, Repo

SPACE = "tester/lab"
BACKUP = "tester/lab-backup"
VALIDATED = {"train__eval_steps": 6, "eval__episodes": 2}


@pytest.fixture
def exports_here(monkeypatch):
    """The child's job, without the seconds that a new process takes."""
    monkeypatch.setattr(export, "_export_in_a_child", export_run)


@pytest.fixture
def signed_in(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield hub
    hub.failing = None


def answering(monkeypatch, answer):
    """As a person at a terminal."""
    typed = io.StringIO(f"{answer}\n")
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)


def space_environment(hub):
    """What a Space gives its app, with every address on loopback."""
    hub.repos.setdefault(SPACE, Repo(private=True))
    return {
        "SYSTEM": "spaces",
        "SPACE_ID": SPACE,
        "SPACE_AUTHOR_NAME": "tester",
        "SPACE_REPO_NAME": "lab",
        "SPACE_HOST": "127.0.0.1",
        "OAUTH_CLIENT_ID": "stand-in",
        "OAUTH_CLIENT_SECRET": "stand-in-client-secret",
        "OAUTH_SCOPES": "openid profile",
        "OPENID_PROVIDER_URL": hub.url,
        "GRADIO_SERVER_NAME": "127.0.0.1",
        "GRADIO_SSR_MODE": "true",
        "HF_TOKEN": TOKEN,
    }
