"""The paths that Python code spells out, found without running it."""

import ast
import re
from pathlib import Path
from urllib.parse import unquote

UNKNOWN = "\0"  # stands for a part of a path that only running would tell
OWN_FOLDER = "\1"  # stands for the folder of the code
LONGEST_PATH = 1000
JOINING = ("Path", "PurePath", "join", "joinpath")
GLOBBING = ("glob", "iglob", "rglob")
LISTING = ("listdir", "scandir", "iterdir", "walk", *GLOBBING)
SAME_PATH = ("resolve", "absolute", "abspath", "realpath", "expanduser", "str")
OPENING = re.compile(r"open|connect|with_name|from_pretrained|from_file|(load|read)(_\w+)?|listdir|scandir|walk")


def string_literals(file: Path) -> set[str]:
    nodes = ast.walk(_parse(file))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def named_paths(file: Path) -> set[str]:
    """Candidates, each a path or a glob pattern. `HERE / "data" / f"{name}.db"` gives the folder `data`."""
    tree = _parse(file)
    finder = _Finder()
    finder.visit(tree)
    paths = {_known_part(text) for text in finder.found}
    if any(_called(node) in LISTING for node in ast.walk(tree)):  # it may pick a folder's files by their ending
        paths.update(f"*{text}" for text in string_literals(file) if re.fullmatch(r"\.\w+", text))
    return paths - {""}


def looks_like_a_path(text: str) -> bool:
    """A plain word does not: `row["data"]` says nothing of a folder called data."""
    return bool(re.search(r"\w/|/\w|\w\.\w+$", text))


def database_path(name: str) -> str:
    """From SQLite's or SQLAlchemy's address of a file. Anything else stays as it is."""
    address = re.match(r"(?:sqlite:///|file:(?://(?=/))?)([^?]*)", name)
    return unquote(address[1]) if address else name


class _Finder(ast.NodeVisitor):
    def __init__(self) -> None:
        self.found: set[str] = set()
        self.variables: dict[str, str] = {}

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        for target in node.targets:
            self.variables[ast.unparse(target)] = self._text(node.value)

    def visit_Expr(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Constant):  # a docstring
            self.visit(node.value)

    def visit_Constant(self, node: ast.expr) -> None:
        text = self._text(node)
        if looks_like_a_path(text):
            self.found.add(text)

    visit_JoinedStr = visit_Constant

    def visit_BinOp(self, node: ast.BinOp) -> None:
        if isinstance(node.op, ast.Div) or looks_like_a_path(self._text(node)):
            self._add_whole(node)
        else:
            self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        if _path_parts(node):
            self._add_whole(node)
            return
        if node.args and _called(node) in GLOBBING:
            folder = self._text(node.func.value) if isinstance(node.func, ast.Attribute) else UNKNOWN
            depth = "**/" if _called(node) == "rglob" else ""
            pattern = self._text(node.args[0])
            self.found.add(pattern if pattern.startswith(("/", UNKNOWN, OWN_FOLDER)) else f"{folder}/{depth}{pattern}")
        elif node.args and OPENING.fullmatch(_called(node)):
            self.found.add(self._text(node.args[0]))
        self.generic_visit(node)

    def _add_whole(self, node: ast.expr) -> None:
        """And not its parts, or `"data" / "one.db"` would bring all of data with it."""
        self.found.add(self._text(node))
        pending = [node]
        while pending:
            part = pending.pop()
            if inner := _path_parts(part):
                pending += inner
            elif isinstance(part, ast.BinOp):
                pending += [part.left, part.right]
            elif not isinstance(part, ast.Constant | ast.JoinedStr):
                self.visit(part)

    def _text(self, node: ast.expr) -> str:
        if parts := _path_parts(node):
            text = "/".join(self._text(part) for part in parts)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            text = node.value
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            text = self._text(node.left) + self._text(node.right)
        elif isinstance(node, ast.JoinedStr):
            text = "".join(self._text(part) for part in node.values)
        elif isinstance(node, ast.FormattedValue):
            text = self._text(node.value)
        elif isinstance(node, ast.Name) and node.id == "__file__":
            text = f"{OWN_FOLDER}/{UNKNOWN}"
        elif isinstance(node, ast.Attribute) and node.attr == "parent":
            text = _parent(self._text(node.value))
        elif (
            isinstance(node, ast.Subscript)
            and isinstance(node.value, ast.Attribute)
            and ast.unparse(node).endswith(".parents[1]")
        ):
            text = _parent(_parent(self._text(node.value.value)))
        elif isinstance(node, ast.Call) and node.args and _called(node) in ("dirname", *SAME_PATH):
            text = self._text(node.args[0])
            text = _parent(text) if _called(node) == "dirname" else text
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in SAME_PATH:
            text = self._text(node.func.value)
        elif isinstance(node, ast.Name | ast.Attribute):
            text = self.variables.get(ast.unparse(node), UNKNOWN)
        else:
            text = UNKNOWN
        return text if len(text) <= LONGEST_PATH else UNKNOWN


def _path_parts(node: ast.expr) -> list[ast.expr]:
    """Of `a / b`, `Path(a, b)`, `os.path.join(a, b)` and `a.joinpath(b)`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return [node.left, node.right]
    if not (isinstance(node, ast.Call) and _called(node) in JOINING):
        return []
    if isinstance(node.func, ast.Attribute) and node.func.attr == "joinpath":
        return [node.func.value, *node.args]
    return node.args


def _parent(text: str) -> str:
    if not text.startswith(OWN_FOLDER):
        return UNKNOWN
    folder, _, name = text.rpartition("/")
    return f"{text}/.." if name in (OWN_FOLDER, "..") else folder


def _known_part(text: str) -> str:
    """An unknown start is taken for the code's own folder. An unknown name leaves the folder that holds it."""
    text = re.sub(f"^([{UNKNOWN}{OWN_FOLDER}]/)+", "", database_path(text))
    if "\n" in text:
        return ""
    if re.fullmatch(rf"[\w-]+{UNKNOWN}[\w-]*\.\w+", text):  # like table_{n}.json, which is narrow enough for a pattern
        return text.replace(UNKNOWN, "*")
    if UNKNOWN in text or ("*" in text and not re.search(r"\.\w+$", text)):
        return re.split(f"[{UNKNOWN}*]", text)[0].rpartition("/")[0]
    return text


def _called(node: ast.AST) -> str:
    if not isinstance(node, ast.Call):
        return ""
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # importing it says why
        return ast.Module([], [])
