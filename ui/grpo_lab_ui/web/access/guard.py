"""The one check that every request passes, before Gradio picks a route or a handler."""

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from grpo_lab_ui.web.access.policies import AccessRule
from grpo_lab_ui.web.visitors.requests import VISITORS_PATH, VisitorRequests


class Guard:
    def __init__(self, app: ASGIApp, policy: AccessRule) -> None:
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
