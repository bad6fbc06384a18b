"""OpenEnv episodes as chats: observations are the user's turns, and actions are JSON replies."""

import json
from collections.abc import Mapping
from contextlib import closing, suppress
from numbers import Real
from random import Random
from typing import Any

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Message, Prompt, Reply, Scores
from grpo_lab.core.seeds import seeded
from grpo_lab.envs.contract import Environment, Episode, Layer, Outcome, ScriptedPolicy, Split
from grpo_lab.envs.hosted.openenv_options import OpenEnvOptions
from grpo_lab.envs.hosted.openenv_sessions import Folder, Rejected, Seen, Server, Session
from grpo_lab.envs.hosted.openenv_tasks import Tasks
from grpo_lab.rewards.extraction import extract_json
from grpo_lab.rewards.tool_calls import plain_calls


class OpenEnvWorld(Environment):
    may_ignore_seeds = True
    options: OpenEnvOptions

    def __init__(self, options: OpenEnvOptions) -> None:
        super().__init__(options)
        self.source = Server(options) if options.url else Folder(options)
        self.tasks = Tasks(options, self.source)
        self.max_live = self.source.count_places(self.tasks.reset_arguments(0))
        with closing(self.open(0)) as session:
            self.tools = _list_tools(session)
            fields = session.first.observation
        if not self.tools and (unknown := [name for name in options.layer_fields if _field(fields, name) is MISSING]):
            raise InputError(
                f"env.layer_fields: observations have no field {unknown[0]}. They have: {', '.join(fields)}"
            )
        self.schema = _without_noise(self.source.action_schema)
        if self.tools:
            self.reply_hint = 'Reply with one tool call as JSON, like {"name": …, "arguments": {…}}. The tools:\n'
            self.reply_hint += "\n".join(json.dumps(tool) for tool in self.tools)
        else:
            self.reply_hint = f"Reply with one action as JSON that fits this schema:\n{json.dumps(self.schema)}"

    @property
    def layers(self) -> Mapping[str, Layer]:
        return self.options.layers()

    @property
    def train_size(self) -> int:
        return self.tasks.size("train") or super().train_size

    def held_out_size(self, split: Split) -> int | None:
        return self.tasks.size(split)

    def open(self, seed: int) -> Session:
        return self.source.open(self.tasks.reset_arguments(seed))

    def reset(self, seed: int) -> Episode:
        return _Chat(self, seed)

    def scripted_policies(self) -> Mapping[str, ScriptedPolicy]:
        return {"random": self._random_action}

    def demonstration(self, episode: "_Chat") -> str:
        """OpenEnv offers none. A random action teaches the form, without which a small model gets no signal."""
        return self._random_action(episode, seeded(episode.seed, episode.turns))

    def _random_action(self, episode: Episode, rng: Random) -> str:
        if not self.tools:
            return json.dumps(_random_value(self.schema, self.schema, rng))
        tool = rng.choice(self.tools)
        schema = tool["input_schema"]
        return json.dumps({"name": tool["name"], "arguments": _random_value(schema, schema, rng)})


class _Chat(Episode):
    done = False

    def __init__(self, world: OpenEnvWorld, seed: int) -> None:
        self.world, self.seed, self.turns = world, seed, 0
        self.session = world.open(seed)
        self.done = self.session.first.done
        self.messages: list[Message] = [
            {"role": "system", "content": f"{world.options.instructions}\n\n{world.reply_hint}".strip()},
            {"role": "user", "content": self._shown(self.session.first)},
        ]

    def observe(self) -> Prompt:
        return list(self.messages)

    def step(self, reply: Reply) -> Outcome:
        self.turns += 1
        self.done = self.turns >= self.world.options.max_turns
        names = self.world.options.layer_fields
        try:
            action = self._action(reply.text)
            seen = self.session.step(action)
            if self.world.tools and seen.observation.get("error"):
                raise Rejected(str(seen.observation["error"].get("message")))
        except Rejected as refusal:
            self._record(reply, f"That was not a valid action: {str(refusal)[:300]}")
            return Outcome({"action_valid": -1.0, **dict.fromkeys(["reward", *names], 0.0)}, None)
        self.done |= seen.done
        self._record(reply, self._shown(seen))
        # A null reward means none was earned on this step, not that rewards do not apply.
        scores: Scores = {"reward": float(seen.reward or 0.0), "action_valid": 0.0}
        return Outcome(scores | {name: _number(seen.observation, name) for name in names}, json.dumps(action))

    def hidden_state(self) -> dict[str, Any]:
        return self.session.hidden_state()

    def close(self) -> None:
        self.session.close()

    def _action(self, text: str) -> dict[str, Any]:
        try:
            value = extract_json(text)
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # it must survive the wire
        except ValueError:
            raise Rejected("no JSON was found") from None
        if not isinstance(value, dict):
            raise Rejected("it must be a JSON object")
        if not self.world.tools:
            return value
        call = plain_calls(value)
        return {"type": "call_tool", "tool_name": call.get("name"), "arguments": call.get("arguments") or {}}

    def _record(self, reply: Reply, response: str) -> None:
        self.messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": response}]

    def _shown(self, seen: Seen) -> str:
        hidden = {"metadata", *(name.partition(".")[0] for name in self.world.options.layer_fields)}
        fields = {name: value for name, value in seen.observation.items() if name not in hidden and value is not None}
        if self.world.tools and isinstance(fields.get("result"), dict):
            return "\n".join(str(part.get("text", "")) for part in fields["result"].get("content") or [])
        return json.dumps(fields, ensure_ascii=False, default=str) if fields else "Begin."


MISSING = object()


def _field(observation: Any, name: str) -> Any:
    """A dotted name reaches inside. Metadata varies from step to step, so what it lacks is just None."""
    for key in name.split("."):
        absent = None if "." in name else MISSING
        observation = observation.get(key, absent) if isinstance(observation, dict) else absent
    return observation


def _number(observation: dict[str, Any], name: str) -> float | None:
    value = _field(observation, name)
    if value is None or value is MISSING:
        return None
    if not isinstance(value, Real):
        raise InputError(f"env.layer_fields: {name} is {repr(value)[:80]}, not a number")
    return float(value)


def _list_tools(session: Session) -> list[dict[str, Any]]:
    """An MCP environment's action schema does not name its tools, so it has to be asked."""
    with suppress(Rejected):
        return session.step({"type": "list_tools"}).observation.get("tools") or []
    return []


def _without_noise(schema: dict[str, Any]) -> dict[str, Any]:
    properties = {}
    for name, spec in schema.get("properties", {}).items():
        if name != "metadata":
            properties[name] = {key: value for key, value in spec.items() if key != "title"}
    return {key: schema[key] for key in ("type", "required", "$defs") if key in schema} | {"properties": properties}


def _random_value(schema: dict[str, Any], root: dict[str, Any], rng: Random) -> Any:
    if "$ref" in schema:
        return _random_value(root["$defs"][schema["$ref"].rpartition("/")[2]], root, rng)
    options = schema.get("anyOf") or schema.get("oneOf")
    if options:
        return _random_value(rng.choice(options), root, rng)
    if "enum" in schema or "const" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    if schema.get("type") == "object":
        return {name: _random_value(schema["properties"][name], root, rng) for name in schema.get("required", [])}
    low = schema.get("minimum", min(0, schema.get("maximum", 0)))
    high = schema.get("maximum", low + 10)
    values = {"integer": rng.randint(int(low), int(high)), "number": rng.uniform(low, high), "string": "a", "array": []}
    return (values | {"boolean": rng.random() < 0.5}).get(str(schema.get("type")))
