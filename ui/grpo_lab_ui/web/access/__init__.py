"""Who may use the app. Starting a run means running code, so the whole of the main page is for its owners."""

import os
import secrets
from typing import Any

import gradio as gr
from starlette.middleware import Middleware

from grpo_lab.runs.store import RunStore
from grpo_lab_ui.web.access.guard import Guard
from grpo_lab_ui.web.access.policies import LOOPBACK, OWNER, AccessRule, OwnPagesOnly, Password, SpaceSignIn
from grpo_lab_ui.web.visitors.identity import on_a_space
from grpo_lab_ui.web.visitors.page import serving_visitors

__all__ = ["LOOPBACK", "protect"]


def protect(page: gr.Blocks, store: RunStore, host: str, share: bool) -> dict[str, Any]:
    """Arguments for the launch of a page from `build_page`."""
    # Out of the environment, so that no worker, and nobody's reward function, inherits them. Gradio has read its own.
    password = os.environ.pop("GRPO_LAB_PASSWORD", "")
    os.environ.pop("OAUTH_CLIENT_SECRET", None)
    if on_a_space():
        return _guarded(SpaceSignIn(password), lifespan=serving_visitors(page, store))
    if host in LOOPBACK and not share:
        return _guarded(OwnPagesOnly())
    if password:
        print(f"Sign in as {OWNER} with the password in GRPO_LAB_PASSWORD.", flush=True)
    else:
        password = secrets.token_urlsafe(12)
        print(f"Sign in as {OWNER} with the password {password}", flush=True)
    return _guarded(Password()) | {"auth": (OWNER, password), "auth_message": f"GRPO Lab. The username is {OWNER}."}


def _guarded(policy: AccessRule, **app_arguments: Any) -> dict[str, Any]:
    return {
        "app_kwargs": {"middleware": [Middleware(Guard, policy)], **app_arguments},
        "num_workers": 0,  # Gradio's file workers would listen on ports of their own, outside the guard
    }
