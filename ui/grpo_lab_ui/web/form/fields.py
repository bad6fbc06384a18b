"""Settings as Gradio fields, for a tab that shows a few of them."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args, get_origin

import gradio as gr
from pydantic.fields import FieldInfo

from grpo_lab_ui.web.form.catalog import specs_for

ROW_LENGTH = 4


class Field(NamedTuple):
    key: str
    component: Any


def add_fields(keys: Sequence[str], id_prefix: str) -> list[Field]:
    """Lay the fields out in even rows, with their defaults. They are settings that every task has."""
    specs = specs_for("dataset")
    length = math.ceil(len(keys) / math.ceil(len(keys) / ROW_LENGTH))
    fields = []
    for start in range(0, len(keys), length):
        with gr.Row(elem_classes="fields"):
            for key in keys[start : start + length]:
                fields.append(Field(key, _component(f"{id_prefix}.{key}", specs[key])))
    return fields


def _component(name: str, spec: FieldInfo) -> Any:
    shared = {
        "value": spec.default,
        "label": spec.title,
        "info": spec.description,
        "elem_id": name.replace(".", "-"),
        "interactive": True,
        "min_width": 200,
    }
    if get_origin(spec.annotation) is Literal:
        return gr.Dropdown(list(get_args(spec.annotation)), **shared)
    if spec.annotation is bool:
        return gr.Checkbox(**shared)
    if spec.annotation not in (int, float):  # an optional number too, as an empty gr.Number turns into 0
        return gr.Textbox(max_lines=1, **shared)
    return gr.Number(**shared)  # no limits or rounding here: the config refuses a bad value and says why
