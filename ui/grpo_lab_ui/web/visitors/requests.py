"""What may be sent to the visitors' page, and how often: its own few routes, with small bodies that hold no file."""

import re
import threading
import time
from collections import deque
from contextlib import suppress

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from grpo_lab_ui.web.charts import PLOTLY_JS
from grpo_lab_ui.web.visitors.identity import visitor_key

WINDOW_SECONDS = 60
VISITORS_PATH = "/visit"
MAX_BODY_BYTES = 2**17
CALLS_A_MINUTE = 600  # one click can be several
PAGE_FILES = re.compile(r"/|/theme\.css|/favicon\.ico|/(assets|static|svelte)/.+")
READ_ROUTES = re.compile(
    rf"{PAGE_FILES.pattern}|/config|/gradio_api/(info|app_id|queue/data|heartbeat/[\w-]+)"
    rf"|/gradio_api/file={re.escape(PLOTLY_JS.as_posix())}"
)
CALL_ROUTES = ("/gradio_api/queue/join", "/gradio_api/cancel", "/gradio_api/reset")


class RateLimit:
    """Calls a minute. `in_all` is for everyone together, so it holds against a caller who keeps changing address."""

    def __init__(self, each: int, in_all: int) -> None:
        self.each, self.in_all = each, in_all
        self._times: deque[float] = deque()
        self._callers: deque[str] = deque()
        self._lock = threading.RLock()

    def has_room(self, caller: str) -> bool:
        with self._lock:
            while self._times and self._times[0] <= time.monotonic() - WINDOW_SECONDS:
                self._times.popleft()
                self._callers.popleft()
            return len(self._callers) < self.in_all and self._callers.count(caller) < self.each

    def take(self, caller: str) -> bool:
        """Counts one, if there is room for it."""
        with self._lock:
            has_room = self.has_room(caller)
            if has_room:
                self._times.append(time.monotonic())
                self._callers.append(caller)
            return has_room


class Call(BaseModel):
    """Gradio would open or fetch any value shaped like a file, whichever component it was meant for."""

    data: list[str | float | bool | None] = []


class VisitorRequests:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.calls = RateLimit(CALLS_A_MINUTE, in_all=10 * CALLS_A_MINUTE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, route = Request(scope, receive), scope["path"].removeprefix(VISITORS_PATH) or "/"
        if request.method in ("GET", "HEAD") and READ_ROUTES.fullmatch(route):
            answer = self.app
        elif request.method != "POST" or route not in CALL_ROUTES:
            answer = _refusal("Visitors cannot do that.", 403)
        elif not self.calls.take(visitor_key(request)):
            answer = _refusal("Too many requests. Wait a minute.", 429)
        elif (body := await _small_body(request)) is None:
            answer = _refusal("That is too long for a visitor.", 413)
        elif not _holds_plain_values(body):
            answer = _refusal("Visitors can send text and numbers only.", 403)
        else:
            answer, receive = self.app, _replaying(body, receive)
        await answer(scope, receive, send)


def _refusal(reason: str, status: int) -> Response:
    return JSONResponse({"error": reason}, status)


async def _small_body(request: Request) -> bytes | None:
    body = b""
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                return None
    return body


def _holds_plain_values(body: bytes) -> bool:
    try:
        Call.model_validate_json(body)
    except ValidationError:
        return False
    return True


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
