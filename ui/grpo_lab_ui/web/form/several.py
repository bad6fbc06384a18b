"""Queueing several runs from the form: a list of values for one setting, several seeds, or both."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from grpo_lab.core.errors import InputError


class Several:
    def __init__(self, keys: list[str]) -> None:
        with gr.Accordion("Queue several runs", open=False), gr.Row(elem_classes="fields"):
            info = "Start then queues a run for each value, and for each seed."
            self.key = gr.Dropdown(
                keys, value="train.learning_rate", label="Setting to vary", info=info, allow_custom_value=True
            )
            self.values = gr.Textbox("", label="Its values", info="With commas between, like 1e-5, 1e-4.", max_lines=1)
            self.seeds = gr.Textbox("", label="Seeds", info="With commas between, like 0, 1, 2.", max_lines=1)
        self.inputs = {self.key, self.values, self.seeds}
        self.cleared = {self.values: "", self.seeds: ""}

    def read(self, values: Mapping[Any, Any]) -> list[str]:
        if values[self.values].strip() and not values[self.key]:
            raise InputError("Choose the setting that those values are for.")
        lists = [(values[self.key], values[self.values]), ("seed", values[self.seeds])]
        return [f"{key}={listed}" for key, listed in lists if listed.strip()]
