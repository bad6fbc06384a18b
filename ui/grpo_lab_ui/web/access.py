"""Who may use the app: on loopback, on any other address, and on a Space.

Starting a run means running code, so the whole of the main page is for its owners.
"""

import os
import secrets
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from grpo_lab.runs.store import RunStore
from grpo_lab_ui.web.visitors.identity import is_owner, on_a_space, signed_in_user, visitor_key
from grpo_lab_ui.web.visitors.page import serving_visitors
from grpo_lab_ui.web.visitors.requests import VISITORS_PATH, RateLimit, VisitorRequests

LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
OWNER = "owner"
PASSWORD_HEADER = "X-GRPO-Lab-Password"
GUESSES_PER_MINUTE = 10
LAUNCH_ROUTE = "/gradio_api/startup-events"  # Gradio calls it once, without signing in
SIGN_IN_ROUTES = ("/login/huggingface", "/login/callback", "/logout")
SIGN_IN_PAGE = Path(__file__).parent / "static" / "sign_in.html"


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
    return _guarded(Password()) | {"auth": (OWNER, password)}


def add_sign_out(page: gr.Blocks) -> None:
    """For the password's sign-in, and for this browser alone."""
    with page:
        gr.HTML('<a href="logout?all_session=false">Sign out</a>', elem_id="sign-out")


def _guarded(policy: "AccessRule", **app_arguments: Any) -> dict[str, Any]:
    return {
        "app_kwargs": {"middleware": [Middleware(Guard, policy)], **app_arguments},
        "num_workers": 0,  # Gradio's file workers would listen on ports of their own, outside the guard
    }


class Guard:
    """The one check that every request passes, before Gradio picks a route or a handler."""

    def __init__(self, app: ASGIApp, policy: "AccessRule") -> None:
        self.app, self.policy = app, policy
        self.visitors = VisitorRequests(app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            answer = self.app
        elif scope["type"] != "http":
            answer = WebSocketClose()  # neither page uses one
        elif self.policy.has_visitors and scope["path"].startswith(VISITORS_PATH):
            answer = self.visitors
        else:
            answer = await self.policy.refusal(Request(scope)) or self.app
        await answer(scope, receive, send)


class AccessRule(ABC):
    has_visitors = False

    @abstractmethod
    async def refusal(self, request: Request) -> Response | None:
        """None lets the request through to the owners' page."""


class OwnPagesOnly(AccessRule):
    """On loopback there is no login, and any site open in the owner's browser could otherwise send requests."""

    async def refusal(self, request: Request) -> Response | None:
        headers, host = request.headers, request.headers.get("host", "")
        is_loopback = host in LOOPBACK or host.rpartition(":")[0] in LOOPBACK
        is_own_origin = headers.get("origin", f"http://{host}") == f"http://{host}"
        # Frames, scripts and images send no Origin. A link to the app is harmless.
        is_embedded = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and (
            headers.get("sec-fetch-dest") != "document"
        )
        if is_loopback and is_own_origin and not is_embedded:
            return None
        return PlainTextResponse("Open GRPO Lab at its own address. Behind a proxy, serve it with --host 0.0.0.0.", 403)


class Password(AccessRule):
    """Gradio's login, which by itself leaves some routes open and allows any number of guesses.

    Its form would tell an owner who is locked out that the password is wrong, so the form is our own.
    """

    def __init__(self) -> None:
        self.guesses = RateLimit(GUESSES_PER_MINUTE, in_all=10 * GUESSES_PER_MINUTE)

    async def refusal(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if await request.app.get_current_user(request):
            return None
        if path == "/login":
            address = request.client.host if request.client else ""
            return None if self.guesses.take(address) else _too_many_guesses()
        if path == "/" and request.method in ("GET", "HEAD"):
            return HTMLResponse(SIGN_IN_PAGE.read_text(encoding="utf-8"), headers={"Cache-Control": "no-store"})
        return None if (request.method, path) == ("GET", LAUNCH_ROUTE) else _sign_in_first()


class SpaceSignIn(AccessRule):
    """Hugging Face's sign-in. A program cannot use that, so it sends the password, if one is set."""

    has_visitors = True

    def __init__(self, password: str) -> None:
        self.password = password.encode()
        self.guesses = RateLimit(GUESSES_PER_MINUTE, in_all=10 * GUESSES_PER_MINUTE)

    async def refusal(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if is_owner(signed_in_user(request)) or path in (LAUNCH_ROUTE, *SIGN_IN_ROUTES):
            return None
        given = request.headers.get(PASSWORD_HEADER)
        if self.password and given:
            if not self.guesses.has_room(visitor_key(request)):
                return _too_many_guesses()
            if secrets.compare_digest(given.encode("latin-1"), self.password):
                return None
            self.guesses.take(visitor_key(request))
        if path == "/":
            return RedirectResponse(f"{VISITORS_PATH}/?{request.url.query}".removesuffix("?"))
        return _sign_in_first()


def _sign_in_first() -> Response:
    return JSONResponse({"error": "Sign in first: this is for the owner. Reload the page to do so."}, 401)


def _too_many_guesses() -> Response:
    return JSONResponse({"error": "Too many attempts. Wait a minute."}, 429)
