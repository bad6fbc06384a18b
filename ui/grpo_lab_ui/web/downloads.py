"""A button that makes a file when it is pressed, and has the browser save it."""

import tempfile
from collections.abc import Callable, Iterator
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from grpo_lab.core.errors import LabError
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.form.labels import in_page_words

SAVE = """(file) => {
  if (file) Object.assign(document.createElement("a"), {href: file.url, download: file.orig_name}).click();
}"""


def download_button(label: str, write: Callable[[dict[Any, Any], Path], Path], inputs: set[Any]) -> gr.Button:
    """`write` gets the inputs' values and an empty folder, and returns the file. gr.DownloadButton needs it sooner."""
    button, file = gr.Button(label), gr.File(elem_classes="unseen")

    def make(values: dict[Any, Any]) -> Iterator[str | None]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                yield str(write(values, Path(folder)))  # Gradio has copied it by the time that this resumes
            except LabError as error:
                gr.Warning(escape(in_page_words(error)))
                yield None

    button.click(make, inputs, file, **Context.QUIET).success(None, file, js=SAVE)
    return button
