"""Real OpenEnv servers, each under its own path: `python serve.py PORT`."""

import sys

import uvicorn
from doors import Doors
from fastapi import FastAPI
from fastmcp import FastMCP
from models import Move, View
from openenv.core.env_server import Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from signs import Catalogued, Listed
from starlette.responses import Response


class Seedless(Doors):
    def reset(self):
        return super().reset()


class Calculator(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools = FastMCP("calculator")

        @tools.tool
        def double(number: int) -> int:
            """Twice a number."""
            return 2 * number

        super().__init__(tools)

    def reset(self, seed=None, **_):
        return Observation()

    def _step_impl(self, action, **_):
        return Observation()

    @property
    def state(self):
        return State()


def private(app):
    async def guarded(scope, receive, send):
        if (b"authorization", b"Bearer open-sesame") in scope["headers"]:
            return await app(scope, receive, send)
        return await Response(status_code=401)(scope, receive, send)

    return guarded


if __name__ == "__main__":
    app = FastAPI()
    app.mount("/many", create_app(Doors, Move, View, max_concurrent_envs=3))
    app.mount("/seedless", create_app(Seedless, Move, View))
    app.mount("/private", private(create_app(Doors, Move, View)))
    app.mount("/listed", create_app(Listed, Move, View))
    app.mount("/catalogued", create_app(Catalogued, Move, View))
    app.mount("/mcp", create_app(Calculator, CallToolAction, CallToolObservation, max_concurrent_envs=2))
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
