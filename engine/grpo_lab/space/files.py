"""The files of a Space: this program, what spaces/ holds, and the person's additions."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from string import Template

from grpo_lab.core.errors import InputError
from grpo_lab.core.redaction import holds_token
from grpo_lab.hub.folders import files_in
from grpo_lab.runs.inputs import SKIPPED

CHECKOUT = Path(__file__).parents[3]  # if it runs from one
PACKAGES = {"engine": "grpo_lab", "ui": "grpo_lab_ui"}  # by their source roots, which app.py puts on the path
OWN_FOLDER = "files"  # not the root, where a person's chess.py would hide the library
LISTS = {"requirements.txt": "requirements.txt", "packages.txt": "spaces/packages.txt"}  # with their sources
ADDED_HEADING = "# Added with --with"


@dataclass
class Additions:
    paths: list[Path] = field(default_factory=list)
    lines: dict[str, list[str]] = field(default_factory=dict)  # for each of LISTS


def read_additions(given: Sequence[str]) -> Additions:
    additions = Additions()
    extras = {file.stem.removeprefix("requirements-"): file for file in _data_folder().glob("requirements-*.txt")}
    extras.pop("dev", None)
    for text in given:
        path = extras.get(text) or Path(text).expanduser().resolve()
        if not path.exists():
            raise InputError(f"--with {text}: that is no file or folder, nor an extra ({', '.join(sorted(extras))}).")
        if text in extras or (path.name in LISTS and path.is_file()):
            lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
            additions.lines.setdefault("requirements.txt" if text in extras else path.name, []).extend(lines)
        elif path.name.startswith("."):
            raise InputError(f"--with {text}: hidden files and folders are never sent, as they tend to hold secrets.")
        elif path.name in (other.name for other in additions.paths):
            raise InputError(f"--with {text}: another file or folder is also called {path.name}.")
        else:
            additions.paths.append(path)
    return additions


def added_lines(name: str, text: str) -> list[str]:
    """What an earlier deployment added to one of LISTS."""
    if name == "requirements.txt":
        return text.partition(f"{ADDED_HEADING}\n")[2].splitlines()
    return [line for line in text.splitlines() if line not in _own_lines(name)]


def write_tree(folder: Path, additions: Additions) -> Mapping[str, Path]:
    for root, package in PACKAGES.items():
        spec = find_spec(package)
        assert spec and spec.origin
        shutil.copytree(Path(spec.origin).parent, folder / root / package, ignore=SKIPPED)
    shutil.copyfile(_data_folder() / "app.py", folder / "app.py")
    readme = Template((_data_folder() / "spaces" / "README.md").read_text(encoding="utf-8"))
    (folder / "README.md").write_bytes(readme.substitute(gradio_version=metadata.version("gradio")).encode())
    for name in LISTS:
        added = [line for line in dict.fromkeys(additions.lines.get(name, [])) if line.strip()]
        heading = [ADDED_HEADING] if added and name == "requirements.txt" else []  # apt would take it for names
        (folder / name).write_bytes("\n".join([*_own_lines(name), *heading, *added, ""]).encode())
    for path in additions.paths:
        _copy_own(path, folder)
    files = files_in(folder)
    _refuse_tokens({name: file for name, file in files.items() if name.partition("/")[0] not in PACKAGES})
    return files


def _copy_own(path: Path, folder: Path) -> None:
    if folder.resolve().is_relative_to(path):
        raise InputError(f"--with {path}: the Space's files are written inside it. Give a smaller folder.")

    def skipped(parent: str, names: list[str]) -> set[str]:
        """A link may lead to something that the person never meant to send."""
        return SKIPPED(parent, names) | {name for name in names if (Path(parent) / name).is_symlink()}

    (folder / OWN_FOLDER).mkdir(exist_ok=True)
    try:
        if path.is_dir():
            shutil.copytree(path, folder / OWN_FOLDER / path.name, ignore=skipped)
        else:
            shutil.copyfile(path, folder / OWN_FOLDER / path.name)
    except OSError as error:
        raise InputError(f"--with {path}: it cannot be copied. {error}") from None


def _refuse_tokens(files: Mapping[str, Path]) -> None:
    for name, file in files.items():
        with file.open("rb") as content:
            while lines := content.readlines(2**20):
                if holds_token(b"".join(lines).decode(errors="replace")):
                    raise InputError(f"--with: {name} holds a token or key. Make that a secret of the Space instead.")


def _own_lines(name: str) -> list[str]:
    return (_data_folder() / LISTS[name]).read_text(encoding="utf-8").splitlines()


def _data_folder() -> Path:
    """A checkout's root, or where pip put the same files."""
    marker = LISTS["packages.txt"]
    if (CHECKOUT / marker).exists():
        return CHECKOUT
    installed = next(file for file in metadata.files("grpo-lab") or [] if file.as_posix().endswith(marker))
    return Path(str(installed.locate())).parents[1]
