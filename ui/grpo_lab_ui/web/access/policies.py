"""Who counts as an owner: on loopback, on any other address, and on a Space."""

import secrets
from abc import ABC, abstractmethod

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response

from grpo_lab_ui.web.visitors.identity import is_owner, signed_in_user, visitor_key
from grpo_lab_ui.web.visitors.rate_limit import RateLimit
from grpo_lab_ui.web.visitors.requests import PAGE_FILES, VISITORS_PATH

LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
OWNER = "owner"
PASSWORD_HEADER = "X-GRPO-Lab-Password"
GUESSES_A_MINUTE = 10
LAUNCH_ROUTE = "/gradio_api/startup-events"  # Gradio calls it once, without signing in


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
    """Gradio's login, which by itself leaves some routes open and allows any number of guesses."""

    def __init__(self) -> None:
        self.guesses = RateLimit(GUESSES_A_MINUTE, in_all=10 * GUESSES_A_MINUTE)

    async def refusal(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if await request.app.get_current_user(request):
            return None
        if path == "/login":
            return None if self.guesses.take(request.client.host if request.client else "") else _too_many_guesses()
        is_login_page = request.method in ("GET", "HEAD") and (path == LAUNCH_ROUTE or PAGE_FILES.fullmatch(path))
        return None if is_login_page else _sign_in_first()


class SpaceSignIn(AccessRule):
    """Hugging Face's sign-in. A program cannot use that, so it sends the password, if one is set."""

    has_visitors = True

    def __init__(self, password: str) -> None:
        self.password = password.encode()
        self.guesses = RateLimit(GUESSES_A_MINUTE, in_all=10 * GUESSES_A_MINUTE)

    async def refusal(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if is_owner(signed_in_user(request)) or path in (
            LAUNCH_ROUTE,
            "/login/huggingface",
            "/login/callback",
            "/logout",
        ):
            return None
        if self.password and (given := request.headers.get(PASSWORD_HEADER)):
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
