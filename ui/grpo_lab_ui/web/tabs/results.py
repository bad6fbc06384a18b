"""Results, for visitors: a published run's verdict and curves, without its logs, data or settings."""

from typing import Any

import gradio as gr

from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.runs.curves import charts_of
from grpo_lab_ui.web.charts import charts_component, charts_value
from grpo_lab_ui.web.context import Context
from grpo_lab_ui.web.evaluation_views import evaluation_view
from grpo_lab_ui.web.markup import note, tag


def build(context: Context, tab: gr.Tab) -> None:
    summary, verdict = gr.HTML(elem_id="status"), gr.HTML(elem_id="verdict")
    charts = charts_component("charts")

    def show(run_id: str | None) -> tuple[Any, ...]:
        if (run := context.find(run_id)) is None:
            return note("Choose a published run at the top."), "", "[]"
        state, evaluation = run.status().state, stored_evaluation(run)
        model = context.public_name(run.config.model)
        headline = f"{run.steps_done():,} GRPO steps of {model} on {run.config.env.name}. Try it in Chat and Play."
        card = tag("div", tag("p", tag("span", state, css=f"state {state}"), tag("strong", headline)), css="card")
        return card, evaluation_view(evaluation) if evaluation else "", charts_value(charts_of(run), run.id)

    context.refreshes[tab.label].draws(show, context.selected, [summary, verdict, charts])
