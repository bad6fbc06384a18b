"""Talking to OpenEnv: a connection or an instance for each episode."""

import asyncio
import importlib
import inspect
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, get_args, get_type_hints
from urllib.parse import urlsplit

import httpx
from huggingface_hub import get_token
from openenv.core.env_server import Action, Environment
from openenv.core.env_server.serialization import deserialize_action, serialize_observation
from openenv.core.generic_client import GenericEnvClient
from pydantic import ValidationError

from engine.envs.hosted.openenv_options import TOKEN_VARIABLE, OpenEnvOptions
from engine.errors import InputError

FREED_WITHIN_SECONDS = 30  # a closed connection's place is freed a moment later, and Play may be holding one


class Seen(NamedTuple):
    observation: dict[str, Any]
    reward: float | None
    done: bool


class Rejected(Exception):
    """The environment would not take the action."""


class Session(Protocol):
    first: Seen

    def step(self, action: dict[str, Any]) -> Seen: ...

    def close(self) -> None: ...


class Full(InputError):
    pass


class Server:
    def __init__(self, options: OpenEnvOptions) -> None:
        self.url, self.timeout = str(options.url).rstrip("/"), options.timeout
        self.headers, self.level = headers_for(self.url), options.difficulty_argument
        try:
            response = httpx.get(f"{self.url}/schema", headers=self.headers, timeout=self.timeout)
            self.action_schema: dict[str, Any] = response.raise_for_status().json()["action"]
        except (httpx.HTTPError, ValueError, KeyError) as error:
            raise InputError(
                f"{self.url} did not answer as an OpenEnv server ({str(error).splitlines()[0]}). Check that it is "
                f"up, that a Space's URL ends in .hf.space, and for a private one, HF_TOKEN or {TOKEN_VARIABLE}."
            ) from None
        self.capacity: int | None = self._count_places(options.connections)

    def open(self, seed: int) -> Session:
        deadline = time.monotonic() + FREED_WITHIN_SECONDS
        while time.monotonic() < deadline:
            with suppress(Full):
                return _Connection(self, seed)
            time.sleep(0.02)
        return _Connection(self, seed)

    def _count_places(self, most: int) -> int:
        sessions = [self.open(0)]
        with suppress(Full):
            while len(sessions) < most:
                sessions.append(_Connection(self, 0))
        for session in sessions:
            session.close()
        return len(sessions)


def headers_for(url: str) -> dict[str, str]:
    """The Hub token goes only to a Space, and only over TLS."""
    address = urlsplit(url)
    is_space = address.scheme == "https" and str(address.hostname).endswith(".hf.space")
    token = os.environ.get(TOKEN_VARIABLE) or (get_token() if is_space else None)
    return {"Authorization": f"Bearer {token}"} if token else {}


class _Connection:
    def __init__(self, server: Server, seed: int) -> None:
        self.client = GenericEnvClient(
            base_url=server.url, headers=server.headers, message_timeout_s=server.timeout
        ).sync()
        try:
            self.first = _seen(self.client.connect().reset(seed=seed, **server.level))
        except Exception as error:
            self.close()
            if "CAPACITY_REACHED" in str(error):
                raise Full("the server has no free connection: a run or another client may be using it") from None
            raise

    def step(self, action: dict[str, Any]) -> Seen:
        try:
            return _seen(self.client.step(action))
        except RuntimeError as error:
            # The client gives the server's code only in its message.
            if re.search(r"code: (VALIDATION|EXECUTION)_ERROR", str(error)):
                raise Rejected(str(error)) from None
            raise

    def close(self) -> None:
        self.client.close()


def _seen(result: Any) -> Seen:
    return Seen(result.observation, result.reward, result.done)


class Folder:
    capacity: int | None = None

    def __init__(self, options: OpenEnvOptions) -> None:
        self.kind = _find_class(Path(str(options.path)), options.entry)
        declared = [argument for base in getattr(self.kind, "__orig_bases__", ()) for argument in get_args(base)]
        candidates: list[Any] = [get_type_hints(self.kind.step).get("action"), *declared]
        self.action: Any = next((each for each in candidates if Action in getattr(each, "__mro__", ())), Action)
        self.action_schema: dict[str, Any] = self.action.model_json_schema()
        self.loop, self.level = asyncio.new_event_loop(), options.difficulty_argument

    def open(self, seed: int) -> Session:
        return _Instance(self, seed)


class _Instance:
    def __init__(self, folder: Folder, seed: int) -> None:
        self.folder, self.env = folder, folder.kind()
        reset = self._method("reset")
        parameters = inspect.signature(reset).parameters.values()
        takes_seed = any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters)
        self.first = self._seen(reset(**folder.level, **{"seed": seed} if takes_seed else {}))

    def step(self, action: dict[str, Any]) -> Seen:
        try:
            return self._seen(self._method("step")(deserialize_action(action, self.folder.action)))
        except Exception as error:  # as its server would answer
            raise Rejected("Invalid message" if isinstance(error, ValidationError) else str(error)) from None

    def close(self) -> None:
        self.env.close()

    def _method(self, name: str) -> Callable[..., Any]:
        """As in OpenEnv's server, the async twin is used if the class has its own."""
        has_own = getattr(type(self.env), f"{name}_async") is not getattr(Environment, f"{name}_async")
        return getattr(self.env, f"{name}_async" if has_own else name)

    def _seen(self, observation: Any) -> Seen:
        if inspect.isawaitable(observation):
            observation = self.folder.loop.run_until_complete(observation)
        payload = serialize_observation(observation)
        return Seen(payload["observation"], payload["reward"], payload["done"])


def _find_class(folder: Path, entry: str | None) -> Any:
    if entry is None:
        entries = [
            f"{file.relative_to(folder).as_posix()}:{name}"
            for file in sorted([*folder.glob("*.py"), *folder.glob("[!.]*/*.py")])
            for name in re.findall(r"(?m)^class (\w+)\(\s*[\w.]*Environment\b", file.read_text(encoding="utf-8"))
        ]
        if len(entries) != 1:
            raise InputError(f"set env.entry to the environment's file:Class. Found: {', '.join(entries) or 'none'}")
        entry = entries[0]
    file, _, name = entry.rpartition(":")
    # OpenEnv's template imports its models either relatively or from the folder's top.
    sys.path[:0] = [str(folder)]
    sys.path.append(str(folder.parent))
    module = ".".join(Path(file).with_suffix("").parts)
    try:
        return getattr(importlib.import_module(module), name)
    except ImportError:
        return getattr(importlib.import_module(f"{folder.name}.{module}"), name)
