"""The person's own layers: an editor and a file of reward functions, and a weight for each layer found."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gradio as gr

from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import ConfigError, InputError, blaming
from grpo_lab.core.files import write_text
from grpo_lab.envs.registry import ENVIRONMENTS
from grpo_lab.process.user_code.modules import reward_functions
from grpo_lab.rewards.registry import BUILT_IN, split_key

EDITOR_FILE = "editor.py"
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
            upload = gr.UploadButton("Upload…", file_types=[".py"], scale=0, min_width=110, elem_classes="beside-field")
        with gr.Row():
            self.slots = [gr.Number(1.0, visible=False, interactive=True, min_width=200) for _ in range(SLOTS)]
        self.names = gr.State([])  # of the layers in the slots
        self.declared = gr.State({})  # by the task, as its preview found, with their default weights
        self.cloned = gr.State({})  # keys of `[rewards]` that name a cloned run's files, with their weights
        self.outputs = [self.editor, self.file, self.names, self.declared, self.cloned, *self.slots]
        self.inputs = set(self.outputs)

        upload.upload(lambda path: path, upload, self.file, **quiet)
        changes = [self.editor.change, self.file.change, self.declared.change, self.cloned.change]
        gr.on(changes, self._fill_slots, self.inputs, [self.names, *self.slots], trigger_mode="always_last", **quiet)

    def read(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        """Keys of `[rewards]`. Code from the editor is saved under its hash, and the run then copies it."""
        given = self._given(values)
        carried = values[self.declared] | values[self.cloned]
        weights = {key: given.get(split_key(key)[1], weight) for key, weight in carried.items()}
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

    def filled_with(self, config: RunConfig) -> dict[Any, Any]:
        """A run's own layers. Code that came from the editor goes back there."""
        in_form = {*BUILT_IN, *ENVIRONMENTS[config.env.name].standing_layers()}
        own = {key: weight for key, weight in config.rewards.items() if key not in in_form}
        files = {key: Path(file) for key in own if (file := split_key(key)[0])}
        draft = next((file for file in files.values() if file.name == EDITOR_FILE), None)
        code = draft.read_text(encoding="utf-8") if draft else EXAMPLE
        weights = {split_key(key)[1]: weight for key, weight in own.items()}
        return self._slots_with(weights) | {
            self.editor: code,
            self.file: "",
            self.declared: {key: weight for key, weight in own.items() if key not in files},
            self.cloned: {key: own[key] for key, file in files.items() if file != draft},
        }

    def _given(self, values: Mapping[Any, Any]) -> dict[str, float | None]:
        return {name: values[slot] for name, slot in zip(values[self.names], self.slots, strict=False)}

    def _sources(self, values: Mapping[Any, Any]) -> dict[Path, bytes]:
        code = (values[self.editor] or "").encode()
        sources = {self.drafts / hashlib.sha256(code).hexdigest()[:16] / EDITOR_FILE: code}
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
        cloned = {split_key(key)[1]: weight for key, weight in values[self.cloned].items()}
        defaults, given = values[self.declared] | cloned | dict.fromkeys(found, 1.0), self._given(values)
        if list(defaults)[:SLOTS] == values[self.names]:
            return gr.skip()
        return self._slots_with({name: given.get(name, weight) for name, weight in defaults.items()})

    def _slots_with(self, weights: Mapping[str, float | None]) -> dict[Any, Any]:
        names = list(weights)[:SLOTS]
        shown = {
            slot: gr.update(visible=True, label=f"Weight of {name}", value=weights[name])
            for slot, name in zip(self.slots, names, strict=False)
        }
        return {slot: gr.update(visible=False) for slot in self.slots} | shown | {self.names: names}
