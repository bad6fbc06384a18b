"""Who may use the app. Starting a run means running code, so it is for the machine's owner."""

import secrets
from typing import Any

import gradio as gr
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from engine.runs.store import RunStore

LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


def protect(page: gr.Blocks, store: RunStore, host: str, share: bool) -> dict[str, Any]:
    """Arguments for the page's launch."""
    if host in LOOPBACK and not share:
        return {"app_kwargs": {"middleware": [Middleware(OwnPagesOnly)]}}
    return {"auth": new_login()}


class OwnPagesOnly:
    """On loopback there is no login, and any site open in the owner's browser could otherwise send requests."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_own(Headers(scope=scope)):
            await self.app(scope, receive, send)
        else:
            refusal = "Open GRPO Lab at its own address. Behind a proxy, serve it with --host 0.0.0.0."
            await PlainTextResponse(refusal, status_code=403)(scope, receive, send)


def _is_own(headers: Headers) -> bool:
    host = headers.get("host", "")
    is_loopback = host in LOOPBACK or host.rpartition(":")[0] in LOOPBACK
    return is_loopback and headers.get("origin", f"http://{host}") == f"http://{host}"


def new_login() -> tuple[str, str]:
    password = secrets.token_urlsafe(12)
    print(f"Sign in as owner with the password {password}", flush=True)
    return "owner", password
