"""The OpenEnv games of openenv_games/, served from a process of their own."""

import socket
import subprocess
import sys
from contextlib import contextmanager

from tests.support.browser import free_port
from tests.support.paths import SUPPORT
from tests.support.runs import wait_until


@contextmanager
def games_server():
    port = free_port()

    def is_up():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, "-B", SUPPORT / "openenv_games/serve.py", str(port)]) as server:
        try:
            wait_until(is_up)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
