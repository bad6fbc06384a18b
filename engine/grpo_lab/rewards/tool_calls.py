"""Tool calls in each family's format, read into {"name": …, "arguments": {…}}.

transformers' response parser does the reading, with one template that has a field for each format. TRL's templates
are not used: TRL knows a chat template only byte for byte, loads torch, and loses Python's True and False.
"""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from grpo_lab.rewards.json_text import load_json, one_value_each

Call = dict[str, Any]
Tools = Sequence[dict[str, Any]]

MAX_CALLS = 256
CALL_MARK = re.compile(
    r"<\|?tool_call>|<function=|<\|tool_call_start\|>|\[TOOL_CALLS\]|<atem:invoke|<\|START_ACTION\|>"
    r"|<\|tool_call\|>|<functioncall>|<\uff5ctool▁call▁begin|<\uff5cDSML\uff5c ?invoke|<function_calls>"
    r'|<function name="[^"<]+">(?=\s*(?:<param |</function>))'
)
# What stands around the calls, and is no part of the reply's text.
WRAPPERS = re.compile(
    r"</tool_call>|</?atem:function_calls>|<\uff5ctool▁calls▁(?:begin|end)\uff5c>|</?\uff5cDSML\uff5c ?\w*calls>"
)
GEMMA_STRING_OR_KEY = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([\w.\-]+)(?=\s*:)|"(?:[^"\\]|\\.)*+"', re.DOTALL)
PYTHON_STRING_OR_NAME = re.compile(
    r"""("{3}|'{3}|["'])(?:\\.|.)*?(?:\1|\Z)|(?<![\w.\-])(?P<name>[^\W\d][\w.\-]*+)(?=\s*[(=])""", re.DOTALL
)
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
TEXT_TYPES = ("string", "str")


def split_calls(text: str, tools: Tools = ()) -> tuple[str, list[Call]]:
    """The text outside the marked calls, and the calls. Raises ValueError if one is malformed."""
    marks = len(CALL_MARK.findall(text))
    if not marks:
        return text, []
    if marks > MAX_CALLS:
        raise ValueError("too many tool calls")
    from transformers.utils.chat_parsing import parse_response  # takes a second, which plain replies never pay

    try:
        message = parse_response(text, _template(), prefix="")
    except RecursionError:
        raise ValueError("nested too deeply") from None
    calls = []
    for name, form in FORMATS.items():
        for found in message.get(name, []):
            calls += form.read(found, tools)
    rest = WRAPPERS.sub("", "\n".join(message.get("content", []))).strip()
    if CALL_MARK.search(rest):
        raise ValueError("a tool call is malformed")
    return rest, calls


def as_calls(value: Any) -> list[Call] | None:
    """The calls that a JSON value holds, in any API's wrapping. None if it is other JSON."""
    if isinstance(value, dict) and value.get("tool_calls"):
        value = value["tool_calls"]
    calls = []
    for item in value if isinstance(value, list) else [value]:
        call = _as_call(item)
        if call is None:
            return None
        calls.append(call)
    return calls or None


def plain_calls(value: Any) -> Any:
    """One call, or a list of several, without an API's wrapping. Other JSON stays as it is."""
    calls = as_calls(value)
    if calls is None:
        return value
    return calls[0] if len(calls) == 1 else calls


def python_calls(text: str, tools: Tools = ()) -> list[Call]:
    """`f(a=1)`, or a list of such. Nothing is run. Raises ValueError for any other text."""
    names: dict[str, str] = {}

    def legal(token: re.Match[str]) -> str:
        """Tools have names that Python refuses, such as `get-fare` and `from`."""
        if not token["name"]:
            return token[0]
        placeholder = f"_{len(names)}"
        names[placeholder] = token["name"]
        return placeholder

    node = _python_expression(PYTHON_STRING_OR_NAME.sub(legal, text))
    nodes = node.elts if isinstance(node, ast.List | ast.Tuple) else [node]
    calls = []
    for each in nodes:
        if not isinstance(each, ast.Call) or ast.unparse(each.func) not in names:
            raise ValueError("not a call")
        name = names[ast.unparse(each.func)]
        places = [*_parameters(name, tools), *map(str, range(len(each.args)))]
        arguments = [(place, _python_value(value)) for place, value in zip(places, each.args, strict=False)]
        for keyword in each.keywords:
            arguments.append((names.get(str(keyword.arg), "**"), _python_value(keyword.value)))
        calls.append({"name": name, "arguments": one_value_each(arguments)})
    return calls


def _as_call(value: Any) -> Call | None:
    if not isinstance(value, dict):
        return None
    for wrapper in ("function", "function_call", "functionCall"):
        if isinstance(value.get(wrapper), dict):
            value = value[wrapper]
    name = value.get("name", value.get("tool_name"))
    others = value.keys() - {"name", "tool_name", "id", "call_id", "tool_call_id", "type", "index", "status"}
    if not isinstance(name, str) or len(others) != 1 or not others <= set(ARGUMENT_KEYS):
        return None
    arguments = value[others.pop()] or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = load_json(arguments)
    return {"name": name, "arguments": arguments} if isinstance(arguments, dict) else None


def _parameters(name: str, tools: Tools) -> dict[str, Any]:
    """A tool's parameters, each with its schema."""
    for tool in tools:
        function = tool.get("function", tool)
        if isinstance(function, dict) and function.get("name") == name:
            schema = function.get("parameters") or function.get("input_schema")
            properties = schema.get("properties", schema) if isinstance(schema, dict) else None
            return properties if isinstance(properties, dict) else {}
    return {}


def _python_expression(text: str) -> ast.expr:
    try:
        node = ast.parse(text.strip(), mode="eval").body
        ast.unparse(node)  # finds out here whether it is too deep to walk
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("not Python") from None
    return node


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        words = {"true": True, "false": False, "null": None}
        return ast.Constant(words[node.id]) if node.id in words else node

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        self.generic_visit(node)
        keys = [key and ast.dump(key) for key in node.keys]
        one_value_each(zip(keys, map(ast.dump, node.values), strict=True))
        return node


def _python_value(node: ast.expr) -> Any:
    try:
        return load_json(json.dumps(ast.literal_eval(_JsonWords().visit(node))))
    except (TypeError, OverflowError, RecursionError):
        raise ValueError("not a JSON value") from None


def _typed(text: str, schema: Any) -> Any:
    """XML has only text, so the tool's schema says whether 7 is a number."""
    choices = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    declared = " ".join(str(each.get("type")) for each in choices if isinstance(each, dict))
    types = re.findall(r"[\w\[\]]*\w", declared.casefold())
    is_null = "null" in types and text in ("null", "None")
    if set(types) & set(TEXT_TYPES) and not is_null:
        return text
    with suppress(ValueError):
        return load_json(text)
    with suppress(ValueError):
        return _python_value(_python_expression(text))
    return text


def _read_json(body: str, tools: Tools) -> list[Call]:
    value = load_json(body)
    if isinstance(value, dict) and value.keys() == {"name"}:
        value["arguments"] = {}
    calls = as_calls(value)
    if calls is None:
        raise ValueError("not a tool call")
    return calls


def _read_python_lines(body: str, tools: Tools) -> list[Call]:
    calls = []
    for line in re.split(r"(?<=\))\s*\n\s*(?=\w)", body):
        calls += python_calls(line, tools)
    return calls


def _read_named_json(found: dict[str, Any], tools: Tools) -> list[Call]:
    arguments = load_json(found["body"])
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return [{"name": found["name"], "arguments": arguments}]


def _read_gemma(found: dict[str, Any], tools: Tools) -> list[Call]:
    """transformers reads this dialect too, but keeps only the last value of a repeated key."""

    def quoted(token: re.Match[str]) -> str:
        return json.dumps(token[token.lastindex]) if token.lastindex else token[0]

    return _read_named_json(found | {"body": GEMMA_STRING_OR_KEY.sub(quoted, found["body"])}, tools)


def _xml_arguments(found: dict[str, Any]) -> dict[str, str]:
    pairs = []
    for key, texts in found["body"].items():
        for text in texts if isinstance(texts, list) else [texts]:  # a list, if the key was repeated
            pairs.append((key, text))
    return one_value_each(pairs)


def _read_xml(found: dict[str, Any], tools: Tools) -> list[Call]:
    schemas = _parameters(found["name"], tools)
    arguments = {key: _typed(text, schemas.get(key)) for key, text in _xml_arguments(found).items()}
    return [{"name": found["name"], "arguments": arguments}]


def _read_dsml(found: dict[str, Any], tools: Tools) -> list[Call]:
    """Each value begins with the end of its tag, which says whether it is a string or JSON."""
    arguments = {}
    for key, marked in _xml_arguments(found).items():
        is_string, _, text = marked.partition('">')
        arguments[key] = text if is_string == "true" else load_json(text)
    return [{"name": found["name"], "arguments": arguments}]


class Format(NamedTuple):
    opening: str
    closing: str
    read: Callable[[Any, Tools], list[Call]]
    content: str = "text"  # which of transformers' content parsers reads the body first
    content_args: dict[str, Any] | None = None


def _xml(opening: str, closing: str, argument: str, read: Callable[[Any, Tools], list[Call]] = _read_xml) -> Format:
    # Looking ahead for the closing tag keeps a call that was cut off from passing for one with fewer arguments.
    whole = f"{opening}(?=.*?{closing})"
    return Format(whole, closing, read, "xml-inline", {"tag_pattern": argument, "merge_duplicates": True})


NAME = r"(?P<name>[\w.\-]+)"
BAR = "\uff5c"  # DeepSeek's tokens have the full-width one
DSML = f"{BAR}DSML{BAR} ?"
FORMATS = {
    "hermes": Format(r"<tool_call>(?=\s*[{\[])", r"</tool_call>", _read_json),  # Qwen2.5, Qwen3 and SmolLM3 too
    "qwen3_5": _xml(
        rf"(?:<tool_call>\s*)?<function={NAME}>(?=\s*<)",
        "</function>",
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "glm": _xml(
        rf"<tool_call>{NAME}(?=\s*<)",
        "</tool_call>",
        r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "muse": _xml(
        rf'<atem:invoke name="{NAME}">',
        "</atem:invoke>",
        r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
    ),
    "minicpm5": _xml(
        rf'<function name="{NAME}">(?=\s*(?:<param |</function>))',
        r"</function>(?!(?:[^<\]]++|(?!<!\[CDATA\[|\]\]>).)*+\]\]>)",  # inside CDATA it is text
        r'<param name="(?P<key>[^"]+)">(?:<!\[CDATA\[(?P<value>.*?)\]\]>|(?P<value>.*?))</param>',
    ),
    "deepseek_v4": _xml(
        rf'<{DSML}invoke name="{NAME}">',
        f"</{DSML}invoke>",
        rf'<{DSML}parameter name="(?P<key>[^"]+)" string="(?P<value>.*?)</{DSML}parameter>',
        _read_dsml,
    ),
    "gemma4": Format(rf"<\|tool_call>call:{NAME}", r"<tool_call\|>", _read_gemma),
    "lfm2": Format(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", python_calls),
    "olmo3": Format("<function_calls>", "</function_calls>", _read_python_lines),
    "llama3": Format(rf"<function={NAME}>(?=\s*\{{)", "</function>", _read_named_json),
    "mistral_list": Format(r"\[TOOL_CALLS\](?=\s*\[)", r"</s>", _read_json),
    "mistral": Format(
        rf"\[TOOL_CALLS\]{NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?", r"(?=\[TOOL_CALLS\])|</s>", _read_named_json
    ),
    "deepseek": Format(
        rf"<{BAR}tool▁call▁begin{BAR}>(?:function<{BAR}tool▁sep{BAR}>)?+{NAME}(?:<{BAR}tool▁sep{BAR}>|\n```json)",
        rf"(?:```)?<{BAR}tool▁call▁end{BAR}>",
        _read_named_json,
    ),
    "cohere": Format(r"<\|START_ACTION\|>", r"<\|END_ACTION\|>", _read_json),
    "granite_and_phi": Format(r"<\|tool_call\|>|<functioncall>", r"<\|/tool_call\|>|</functioncall>", _read_json),
}


@cache
def _template() -> dict[str, Any]:
    fields: dict[str, Any] = {"content": {"repeats": True}}
    for name, form in FORMATS.items():
        fields[name] = {
            "open_pattern": form.opening,
            "close_pattern": form.closing,
            "content": form.content,
            "content_args": form.content_args or {},
            "repeats": True,
        }
        if NAME in form.opening:
            fields[name]["transform"] = {"name": "{name}", "body": "{content}"}
    return {"start_anchor": "unused, as no prompt is passed", "fields": fields}
