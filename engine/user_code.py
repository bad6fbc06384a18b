"""People's own Python files: reading them without running them, and importing them in a sandbox."""

import ast
import importlib.util
import sys
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType

from engine.errors import InputError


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
    spec = importlib.util.spec_from_file_location(f"user_{file.stem}", file)
    if spec is None or spec.loader is None:
        raise InputError(f"{file.name} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
