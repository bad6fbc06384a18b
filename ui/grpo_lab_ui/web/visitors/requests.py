"""What may be sent to the visitors' page: its own few routes, with small bodies that hold no file."""

import re
from contextlib import suppress

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from grpo_lab_ui.web.charts import PLOTLY_JS
from grpo_lab_ui.web.visitors.identity import visitor_key
from grpo_lab_ui.web.visitors.rate_limit import RateLimit

VISITORS_PATH = "/visit"
MAX_BODY_BYTES = 2**17
CALLS_A_MINUTE = 600  # one click can be several
PAGE_FILES = re.compile(r"/|/theme\.css|/favicon\.ico|/(assets|static|svelte)/.+")
READ_ROUTES = re.compile(
    rf"{PAGE_FILES.pattern}|/config|/gradio_api/(info|app_id|queue/data|heartbeat/[\w-]+)"
    rf"|/gradio_api/file={re.escape(PLOTLY_JS.as_posix())}"
)
CALL_ROUTES = ("/gradio_api/queue/join", "/gradio_api/cancel", "/gradio_api/reset")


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
            if len(body := body + chunk) > MAX_BODY_BYTES:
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
