"""People's own Python files: reading them without running them, and importing them in a sandbox."""

import ast
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from difflib import get_close_matches
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_lab.core.errors import InputError
from grpo_lab.process.user_code.data_files import matching_files
from grpo_lab.process.user_code.named_files import named_paths, string_literals
from grpo_lab.process.user_code.opened_files import origins_of, watch_opened_files

UPGRADE_STEP = "Replace `engine.envs.contract` and `engine.images` with `grpo_lab`: from grpo_lab import Environment."
Function = ast.FunctionDef | ast.AsyncFunctionDef


def reward_functions(source: str | bytes, name: str) -> list[str]:
    """The public functions that take `completions`."""
    return [node.name for node in _public_functions(_parse(source, name)) if "completions" in _arguments(node)]


def check_reward_functions(source: str | bytes, name: str, allow_unused: bool) -> None:
    """Refuse a function that was meant as a layer and is none: nothing in the file uses it, so it is no helper.

    A file may have other uses, and with `allow_unused` only an argument that is nearly `completions` gives it away.
    """
    tree = _parse(source, name)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in _public_functions(tree):
        arguments = _arguments(node)
        if "completions" in arguments or node.name in used:
            continue
        mistyped = get_close_matches("completions", arguments, n=1, cutoff=0.75)
        opening = f"{node.name} ({name}, line {node.lineno}) is not a layer, as it has no argument called completions."
        if mistyped:
            raise InputError(f"{opening} Is {mistyped[0]} a slip for it? If it is no layer, begin its name with _.")
        if not allow_unused:
            raise InputError(f"{opening} Add one or, if it is no layer, begin its name with _.")


def return_place(function: Callable[..., Any]) -> str:
    """Like "own.py, line 7": its return statement or, if it has several or none, its first line. Empty if unknown."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or not Path(code.co_filename).is_file():
        return ""
    file = Path(code.co_filename)
    line = code.co_firstlineno
    for node in ast.walk(_parse(file.read_bytes(), file.name)):
        if isinstance(node, Function) and line in [each.lineno for each in (node, *node.decorator_list)]:
            returns = [each.lineno for each in ast.walk(node) if isinstance(each, ast.Return)]
            return f"{file.name}, line {returns[0] if len(returns) == 1 else node.lineno}"
    return f"{file.name}, line {line}"


def _parse(source: str | bytes, name: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{name} is not valid Python: {error}".replace("<unknown>, ", "")) from None


def _public_functions(tree: ast.Module) -> list[Function]:
    return [node for node in tree.body if isinstance(node, Function) and not node.name.startswith("_")]


def _arguments(function: Function) -> list[str]:
    return [argument.arg for argument in function.args.args + function.args.kwonlyargs]


def with_local_imports(file: Path) -> list[Path]:
    """The file, and the modules from its own folder that it imports."""
    finder = ModuleFinder(path=[str(file.parent)])
    try:
        finder.run_script(str(file))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file.name}, or a file that it imports, is not valid Python: {error}") from None
    except (ImportError, AttributeError):  # modulefinder cannot follow namespace packages
        return [file, *file.parent.glob("*.py"), *file.parent.glob("*/*.py")]
    return [Path(found) for module in finder.modules.values() if (found := getattr(module, "__file__", None))]


def import_file(file: Path) -> ModuleType:
    """Runs the file, so it is for a sandbox only."""
    sys.path.insert(0, str(file.parent))
    _find_its_data(file)
    spec = importlib.util.spec_from_file_location(f"user_{file.stem}", file)
    if spec is None or spec.loader is None:
        raise InputError(f"{file.name} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "engine":
            raise InputError(f"{file.name} imports engine, which is now grpo_lab. {UPGRADE_STEP}") from None
        raise
    return module


def _find_its_data(file: Path) -> None:
    """A relative name means a file beside the code, as a run's copy of the code is far from where the app started."""
    home = file.parent
    named: set[str] = set()
    literals: set[str] = set()
    try:
        modules = with_local_imports(file)
    except (InputError, OSError):  # importing it gives the better message
        modules = []
    for module in modules:
        named |= named_paths(module)
        literals |= string_literals(module)
    if origins_of(home):
        os.chdir(home)
        watch_opened_files(home, named, literals)
        return
    beside = {name for name in named if any(matching_files(home, name))}
    only_here = {name for name in named - beside if any(matching_files(Path.cwd(), name))}
    if beside and not only_here:
        os.chdir(home)
