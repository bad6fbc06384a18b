"""Talking to OpenEnv: a connection or an instance for each episode."""

import asyncio
import importlib
import inspect
import re
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, get_args, get_type_hints

import httpx
from openenv.core.env_server import Action, Environment
from openenv.core.env_server.serialization import deserialize_action, serialize_observation
from openenv.core.generic_client import GenericEnvClient
from pydantic import ValidationError
from websockets.asyncio import client as websocket_client

from grpo_lab.core.errors import InputError
from grpo_lab.envs.hosted.openenv_options import TOKEN_VARIABLE, OpenEnvOptions
from grpo_lab.envs.hosted.openenv_tasks import task_arguments
from grpo_lab.envs.hosted.openenv_token import headers_for
from grpo_lab.envs.hosted.variety import attributes_in_use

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

    def hidden_state(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class Full(InputError):
    pass


class Server:
    def __init__(self, options: OpenEnvOptions) -> None:
        self.url, self.timeout = str(options.url).rstrip("/"), options.timeout
        self.headers, self.most_places = headers_for(self.url), options.connections
        if self.headers:  # some releases of websockets take the token along to wherever a redirect leads
            websocket_client.MAX_REDIRECTS = 1  # it counts the first try
        try:
            response = httpx.get(f"{self.url}/schema", headers=self.headers, timeout=self.timeout)
            self.action_schema: dict[str, Any] = response.raise_for_status().json()["action"]
        except (httpx.HTTPError, ValueError, KeyError) as error:
            raise InputError(
                f"{self.url} did not answer as an OpenEnv server ({str(error).splitlines()[0]}). Check that it is "
                f"up, that a Space's URL ends in .hf.space, and for a private one, HF_TOKEN or {TOKEN_VARIABLE}."
            ) from None

    def splits(self) -> list[Any]:
        with suppress(httpx.HTTPError, ValueError, LookupError):  # most servers list no tasks
            return list(self._request("GET", f"{self._name}/splits"))
        return []

    def count_tasks(self, split: str) -> int:
        with suppress(httpx.HTTPStatusError):
            return int(self._request("POST", f"{self._name}/num_tasks", {"split": split})["num_tasks"])
        return 0

    @cached_property
    def _name(self) -> str:
        return self._request("GET", "list_environments")[0]

    def _request(self, method: str, path: str, body: Any = None) -> Any:
        response = httpx.request(method, f"{self.url}/{path}", json=body, headers=self.headers, timeout=self.timeout)
        return response.raise_for_status().json()

    def open(self, arguments: dict[str, Any]) -> Session:
        deadline = time.monotonic() + FREED_WITHIN_SECONDS
        while time.monotonic() < deadline:
            with suppress(Full):
                return _Connection(self, arguments)
            time.sleep(0.02)
        return _Connection(self, arguments)

    def count_places(self, arguments: dict[str, Any]) -> int | None:
        sessions = [self.open(arguments)]
        with suppress(Full):
            while len(sessions) < self.most_places:
                sessions.append(_Connection(self, arguments))
        for session in sessions:
            session.close()
        return len(sessions)


class _Connection:
    def __init__(self, server: Server, arguments: dict[str, Any]) -> None:
        self.client = GenericEnvClient(
            base_url=server.url, headers=server.headers, message_timeout_s=server.timeout
        ).sync()
        try:
            self.first = _seen(self.client.connect().reset(**arguments))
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

    def hidden_state(self) -> dict[str, Any]:
        with suppress(RuntimeError):
            return {name: value for name, value in self.client.state().items() if name not in ("seed", "episode_id")}
        return {}

    def close(self) -> None:
        self.client.close()


def _seen(result: Any) -> Seen:
    return Seen(result.observation, result.reward, result.done)


class Folder:
    def __init__(self, options: OpenEnvOptions) -> None:
        self.kind = _find_class(Path(str(options.path)), options.entry)
        declared = [argument for base in getattr(self.kind, "__orig_bases__", ()) for argument in get_args(base)]
        candidates: list[Any] = [get_type_hints(self.kind.step).get("action"), *declared]
        self.action: Any = next((each for each in candidates if Action in getattr(each, "__mro__", ())), Action)
        self.action_schema: dict[str, Any] = self.action.model_json_schema()
        self.loop = asyncio.new_event_loop()
        self.reset_parameters = inspect.signature(_method(self.kind, "reset")).parameters
        asked_for = [*(options.reset_arguments or {}), *options.difficulty_argument]
        if options.tasks is not None:
            asked_for += task_arguments(options, 0)
        for name in asked_for:
            if not self._takes(name):
                known = ", ".join(list(self.reset_parameters)[1:]) or "none"
                raise InputError(f"{self.kind.__name__}.reset takes no argument {name!r}. It takes: {known}")

    def count_places(self, arguments: dict[str, Any]) -> int | None:
        return None

    def splits(self) -> list[Any]:
        return list(self._ask("list_splits") or [])

    def count_tasks(self, split: str) -> int:
        return int(self._ask("num_tasks", split) or 0)

    def open(self, arguments: dict[str, Any]) -> Session:
        return _Instance(self, {name: value for name, value in arguments.items() if self._takes(name)})

    def result(self, value: Any) -> Any:
        return self.loop.run_until_complete(value) if inspect.isawaitable(value) else value

    def _takes(self, name: str) -> bool:
        parameters = self.reset_parameters
        return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def _ask(self, method: str, *arguments: Any) -> Any:
        """None if the class does not have it."""
        if hasattr(self.kind, method):
            with closing(self.kind()) as env, suppress(NotImplementedError):
                return self.result(getattr(env, method)(*arguments))
        return None


class _Instance:
    def __init__(self, folder: Folder, arguments: dict[str, Any]) -> None:
        self.folder, self.env, self.seed = folder, folder.kind(), arguments.get("seed")
        self.first = self._seen(_method(folder.kind, "reset")(self.env, **arguments))

    def step(self, action: dict[str, Any]) -> Seen:
        try:
            step = _method(self.folder.kind, "step")
            return self._seen(step(self.env, deserialize_action(action, self.folder.action)))
        except Exception as error:  # as its server would answer
            raise Rejected("Invalid message" if isinstance(error, ValidationError) else str(error)) from None

    def hidden_state(self) -> dict[str, Any]:
        return attributes_in_use(self.env, self.seed)

    def close(self) -> None:
        self.env.close()

    def _seen(self, observation: Any) -> Seen:
        payload = serialize_observation(self.folder.result(observation))
        return Seen(payload["observation"], payload["reward"], payload["done"])


def _method(kind: type, name: str) -> Callable[..., Any]:
    """As in OpenEnv's server, the async twin is used if the class has its own."""
    has_own = getattr(kind, f"{name}_async") is not getattr(Environment, f"{name}_async")
    return getattr(kind, f"{name}_async" if has_own else name)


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
