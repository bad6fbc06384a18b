"""The person's own layers: an editor and a file of reward functions, and a weight for each layer found."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gradio as gr

from engine.errors import ConfigError, InputError, blaming
from engine.rewards.registry import split_key
from engine.runs.files import write_text
from engine.user_code import reward_functions

SLOTS = 12  # weights shown; any further layer has its default weight
EXAMPLE = """# A function with TRL's reward signature becomes a layer. It gets each column by name. For example:
#
# def brevity(completions, answer, **kwargs):
#     return [1.0 if len(completion) < 40 else 0.0 for completion in completions]
"""


class OwnLayers:
    def __init__(self, drafts: Path, quiet: Mapping[str, Any]) -> None:
        self.drafts = drafts
        self.editor = gr.Code(EXAMPLE, language="python", label="Your own reward functions", lines=6, elem_id="editor")
        with gr.Row(elem_classes="fields"):
            self.file = gr.Textbox("", label="Or from a file", info="A Python file's path.", max_lines=1)
            upload = gr.UploadButton("Upload…", file_types=[".py"], scale=0, min_width=110, elem_classes="upload")
        with gr.Row():
            self.slots = [gr.Number(1.0, visible=False, interactive=True, min_width=200) for _ in range(SLOTS)]
        self.names = gr.State([])  # of the layers in the slots
        self.declared = gr.State({})  # by the task, as its preview found, with their default weights
        self.inputs = {self.editor, self.file, self.names, self.declared, *self.slots}

        upload.upload(lambda path: path, upload, self.file, **quiet)
        changes = [self.editor.change, self.file.change, self.declared.change]
        gr.on(changes, self._fill_slots, self.inputs, [self.names, *self.slots], trigger_mode="always_last", **quiet)

    def read(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        """Keys of `[rewards]`. Code from the editor is saved under its hash, and the run then copies it."""
        given = self._given(values)
        weights = {name: given.get(name, weight) for name, weight in values[self.declared].items()}
        with blaming("rewards"):
            for file, source in self._sources(values).items():
                functions = reward_functions(source, file.name)
                if functions and file.is_relative_to(self.drafts):
                    write_text(file, source.decode())
                elif not functions and (b"\ndef " in b"\n" + source or not file.is_relative_to(self.drafts)):
                    raise InputError(f"{file.name} has no function that takes an argument called completions")
                weights |= {f"{file}:{name}": given.get(name, 1.0) for name in functions}
        if blank := [key for key, weight in weights.items() if weight is None]:
            raise ConfigError({f"rewards.{split_key(blank[0])[1]}": "needs a weight"})
        return {f"rewards.{key}": weight for key, weight in weights.items()}

    def _given(self, values: Mapping[Any, Any]) -> dict[str, float | None]:
        return {name: values[slot] for name, slot in zip(values[self.names], self.slots, strict=False)}

    def _sources(self, values: Mapping[Any, Any]) -> dict[Path, bytes]:
        code = (values[self.editor] or "").encode()
        sources = {self.drafts / hashlib.sha256(code).hexdigest()[:16] / "editor.py": code}
        if typed := (values[self.file] or "").strip():
            try:
                file = Path(typed).expanduser().absolute()
                sources[file] = file.read_bytes()
            except (OSError, RuntimeError):
                raise InputError(f"there is no file {typed}") from None
        return sources

    def _fill_slots(self, values: dict[Any, Any]) -> Any:
        try:
            found = [name for file, code in self._sources(values).items() for name in reward_functions(code, file.name)]
        except InputError:
            return gr.skip()  # still being typed
        defaults = values[self.declared] | dict.fromkeys(found, 1.0)
        names = list(defaults)[:SLOTS]
        if names == values[self.names]:
            return gr.skip()
        weights = defaults | self._given(values)
        shown = [gr.update(visible=True, label=f"Weight of {name}", value=weights[name]) for name in names]
        return [names, *shown, *(gr.update(visible=False) for _ in range(SLOTS - len(names)))]
