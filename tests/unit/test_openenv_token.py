"""Where the Hub token goes. The Hub and every server here are stand-ins on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from websockets.asyncio import client

from grpo_lab.envs.hosted.openenv_options import TOKEN_VARIABLE, OpenEnvOptions
from grpo_lab.envs.hosted.openenv_sessions import Server
from grpo_lab.envs.hosted.openenv_token import headers_for

MINE = "Bearer hf_mine"
SPACES = {
    "my-org/my-game": {"private": True, "host": "https://my-org-my-game.hf.space"},
    "by-subdomain/me-odd-name": {"private": True, "host": "https://me-odd-name.hf.space"},
    "stranger/game": {"private": False, "host": "https://stranger-game.hf.space"},
    # Two Spaces whose names give one subdomain. The stranger's has it.
    "a/b-c": {"private": True, "host": "https://a-b-c-1f2e.hf.space"},
    "a-b/c": {"private": False, "host": "https://a-b-c.hf.space"},
}


@contextmanager
def serving(answer):
    """`answer` takes a path and its Authorization, and gives a status, a body and headers."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            status, body, headers = answer(self.path, self.headers.get("Authorization"))
            data = json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(data), "Connection": "close", **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def hub(path, token):
    space = SPACES.get(path.removeprefix("/api/spaces/"))
    return (200, space, {}) if space and (token == MINE or not space["private"]) else (404, {}, {})


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        ("https://my-org-my-game.hf.space", True),
        ("https://Me-Odd-Name.hf.space/play", True),
        ("https://stranger-game.hf.space", False),
        ("https://stranger-private.hf.space", False),
        ("https://a-b-c.hf.space", False),
        ("http://my-org-my-game.hf.space", False),
        ("https://my-org-my-game.hf.space:8443", False),
        ("https://my-org-my-game.hf.space.example.com", False),
        ("https://example.com/my-org-my-game.hf.space", False),
    ],
)
def test_the_hub_token_is_for_a_private_space_that_it_can_open(url, is_sent, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_mine")
    with serving(hub) as endpoint:  # only the stand-in Hub is asked; nothing connects to `url`
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        assert headers_for(url) == ({"Authorization": MINE} if is_sent else {})
    assert headers_for(url) == {}  # with the Hub down


def test_a_token_does_not_follow_a_websockets_redirect(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "open-sesame")
    monkeypatch.setattr(client, "MAX_REDIRECTS", client.MAX_REDIRECTS)
    visits = []

    def elsewhere(path, token):
        visits.append(token)
        return 404, {}, {}

    def redirecting(path, token):
        return (200, {"action": {}}, {}) if path == "/schema" else (302, {}, {"Location": other.replace("http", "ws")})

    with serving(elsewhere) as other, serving(redirecting) as url, pytest.raises(ConnectionError, match="redirects"):
        Server(OpenEnvOptions(name="openenv", url=url)).open({})
    assert not visits
