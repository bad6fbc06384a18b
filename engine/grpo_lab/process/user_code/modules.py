"""People's own Python files: reading them without running them, and importing them in a sandbox."""

import ast
import importlib.util
import os
import sys
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType

from grpo_lab.core.errors import InputError
from grpo_lab.process.user_code.data_files import matching_files
from grpo_lab.process.user_code.named_files import named_paths, string_literals
from grpo_lab.process.user_code.opened_files import origins_of, watch_opened_files

UPGRADE_STEP = "Replace `engine.envs.contract` and `engine.images` with `grpo_lab`: from grpo_lab import Environment."


def reward_functions(source: str | bytes, name: str) -> list[str]:
    """The public functions that take `completions`."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{name} is not valid Python: {error}".replace("<unknown>, ", "")) from None
    return [
        node.name
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and not node.name.startswith("_")
        and "completions" in [argument.arg for argument in node.args.args + node.args.kwonlyargs]
    ]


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
