"""What the form keeps on disk, so that it outlasts a reload and a restart: its state, uploads and the editor's code."""

import hashlib
import logging
import shutil
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from grpo_lab.core.errors import InputError, blaming
from grpo_lab.core.files import atomically, discard, write_text
from grpo_lab.core.fingerprints import file_digest
from grpo_lab.core.redaction import holds_token
from grpo_lab.process.user_code.modules import check_reward_functions, reward_functions
from grpo_lab_ui.web.form.draft import EDITOR_FILE, Draft

KEPT_SECONDS = 24 * 3600  # for a file that no saved draft names, as another browser's may


class FormState(BaseModel, frozen=True):
    """A browser holds its own and sends it with each action, so that another browser cannot change what it starts."""

    draft: Draft | None = None
    previous: Draft | None = None  # the last one that was replaced while it held a person's work
    is_choosing: bool = True  # the three ways in are showing
    open_line: str = ""  # the topic of the plan's line that is being changed
    wants_preview: bool = False
    start_id: str = ""  # of the last press of Start, until it has made its runs
    notice: str = ""  # why the last action did nothing


class DraftFolder:
    def __init__(self, home: Path) -> None:
        self.folder = home / "drafts"
        self.state_file = self.folder / "form.json"

    def load(self) -> FormState:
        """The state that any browser changed last."""
        try:
            return FormState.model_validate_json(self.state_file.read_bytes())
        except FileNotFoundError:
            return FormState()
        except ValidationError:
            kept = self.state_file.replace(self.state_file.with_suffix(".damaged"))
            return FormState(notice=f"The saved draft could not be read. It is kept as {kept}.")

    def save(self, state: FormState) -> None:
        try:
            write_text(self.state_file, state.model_copy(update={"notice": ""}).model_dump_json())
        except OSError as error:  # the browser still has it
            logging.getLogger(__name__).warning("The draft was not saved: %s", error)

    def keep_upload(self, uploaded: str) -> str:
        """Gradio empties its own folder at a restart."""
        file = Path(uploaded)
        if not file.is_file():
            raise InputError("The file did not arrive. It may be over the limit of 1 GB.")
        self._clear_old_files()
        target = self.folder / file_digest(file)[:16] / file.name
        if not target.exists():
            with atomically(target) as partial:
                shutil.copyfile(file, partial)
        return str(target)

    def code_layers(self, draft: Draft) -> dict[str, str]:
        """The draft's own functions as settings. The editor's code is saved under its hash, for a run to copy."""
        functions: dict[Path, list[str]] = {}
        if draft.code.strip():
            with blaming("code"):
                if holds_token(draft.code):
                    raise InputError("it holds a token, and a run keeps and shares its code. Read it from os.environ.")
                check_reward_functions(draft.code, EDITOR_FILE, allow_unused=False)
            file = self.folder / hashlib.sha256(draft.code.encode()).hexdigest()[:16] / EDITOR_FILE
            functions[file] = reward_functions(draft.code, EDITOR_FILE)
            if not file.exists():
                write_text(file, draft.code)
        if draft.code_file.strip():
            with blaming("code_file"):
                file, source = _read(draft.code_file.strip())
                check_reward_functions(source, file.name, allow_unused=True)
                functions[file] = reward_functions(source, file.name)
                if not functions[file]:
                    raise InputError(f"{file.name} has no function that takes an argument called completions")
        layers = {}
        for file, names in functions.items():
            for name in names:
                layers[f"rewards.{file}:{name}"] = draft.code_weights.get(name, "1")
        return layers

    def _clear_old_files(self) -> None:
        saved = self.load().model_dump_json()
        for folder in self.folder.glob("*/"):
            with suppress(OSError):
                if folder.name not in saved and time.time() - folder.stat().st_mtime > KEPT_SECONDS:
                    discard(folder)


def _read(typed: str) -> tuple[Path, bytes]:
    try:
        file = Path(typed).expanduser().absolute()
        return file, file.read_bytes()
    except (OSError, RuntimeError, ValueError):
        raise InputError(f"there is no file {typed}") from None
