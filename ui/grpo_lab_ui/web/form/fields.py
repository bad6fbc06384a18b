"""Form fields, made from the config's own typed models."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

import gradio as gr
from pydantic import BaseModel
from pydantic.fields import FieldInfo

ROW_LENGTH = 4
Specs = Mapping[str, FieldInfo]  # by dotted key


@dataclass(frozen=True)
class Field:
    key: str
    component: Any
    help: str
    folds: tuple[gr.Accordion, ...]  # that have to be open for it to show
    owner: str | None = None  # the environment or built-in layer that it belongs to, if any
    widget: str | None = None
    upload: gr.UploadButton | None = None


def specs_of(model: type[BaseModel], prefix: str, advanced: bool = False) -> dict[str, FieldInfo]:
    return {
        prefix + name: spec
        for name, spec in model.model_fields.items()
        if spec.title and _hints(spec)["advanced"] == advanced
    }


def weight_spec(layer: str, default: float, description: str) -> FieldInfo:
    return FieldInfo(annotation=float, default=default, title=f"Weight of {layer}", description=description)


def add_fields(
    specs: Specs,
    values: Mapping[str, Any],
    folds: tuple[gr.Accordion, ...],
    owner: str | None = None,
    id_prefix: str = "field",
) -> list[Field]:
    """Lay the fields out in even rows, with `values` where it has them and otherwise their defaults."""
    keys, fields = list(specs), []
    length = math.ceil(len(keys) / math.ceil(len(keys) / ROW_LENGTH)) if keys else 1
    for start in range(0, len(keys), length):
        with gr.Row(elem_classes="fields"):
            for key in keys[start : start + length]:
                spec, widget = specs[key], _hints(specs[key]).get("widget")
                component = _component(f"{id_prefix}.{key}", spec, values.get(key, _default(spec)), widget)
                upload = (
                    gr.UploadButton("Upload…", scale=0, min_width=110, elem_classes="beside-field")
                    if widget == "file"
                    else None
                )
                fields.append(Field(key, component, str(spec.description), folds, owner, widget, upload))
    return fields


def _hints(spec: FieldInfo) -> dict[str, Any]:
    return spec.json_schema_extra if isinstance(spec.json_schema_extra, dict) else {}


def _default(spec: FieldInfo) -> Any:
    return None if spec.is_required() or spec.default == [] else spec.default


def _component(name: str, spec: FieldInfo, value: Any, widget: str | None) -> Any:
    shared = {
        "value": value,
        "label": spec.title,
        "info": spec.description,
        "elem_id": name.replace(".", "-"),
        "interactive": True,
        "min_width": 200,
    }
    if widget == "column":
        return gr.Dropdown([], allow_custom_value=True, **shared)
    if get_origin(spec.annotation) is Literal:
        return gr.Dropdown(list(get_args(spec.annotation)), **shared)
    if spec.annotation is bool:
        return gr.Checkbox(**shared)
    if spec.annotation not in (int, float):  # an optional number too, as an empty gr.Number turns into 0
        return gr.Textbox(**({"lines": 2, "max_lines": 12} if widget == "long" else {"max_lines": 1}), **shared)
    return gr.Number(**shared)  # no limits or rounding here: the config refuses a bad value and says why
