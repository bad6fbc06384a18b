"""Publish: one click pushes the selected run to the Hub."""

from collections.abc import Iterator
from html import escape
from typing import Any

import gradio as gr

from engine.errors import LabError
from engine.evaluation.stored import stored_evaluation
from engine.runs.choices import trained_steps
from ui.context import Context
from ui.markup import Html, join, note, tag


def build(context: Context, tab: gr.Tab) -> None:
    summary = gr.HTML(elem_id="publish-summary")
    with gr.Row():
        checkpoint = gr.Dropdown(
            [],
            label="Checkpoint",
            info="Trained is the last step; best won on validation.",
            allow_custom_value=True,
        )
        repo = gr.Textbox("", label="Repository", info="A name, or owner/name. It is created if need be.", max_lines=1)
        token = gr.Textbox(
            "",
            label="Hugging Face token",
            type="password",
            info="With write access; never stored. Empty uses this machine's sign-in.",
        )
        private = gr.Checkbox(True, label="Private", info="Only you and your organisation can see it.")
    push = gr.Button("Push to the Hub", variant="primary", size="lg", interactive=False)
    outcome = gr.HTML(elem_id="publish-outcome")
    suggested = gr.State("")

    def describe(run_id: str | None, chosen: str | None, typed: str, earlier_suggestion: str) -> dict[Any, Any]:
        run = context.find(run_id)
        if run is None or not run.checkpoints():
            empty = note("Nothing to publish yet. A run can be pushed once it has saved a GRPO checkpoint.")
            return {summary: empty, push: gr.update(interactive=False), outcome: ""}
        steps = trained_steps(run)
        chosen = chosen if chosen in steps else "trained"
        evaluation = stored_evaluation(run, chosen)
        card = tag(
            "div",
            tag("h3", f"Step {steps[chosen]} of {run.id}"),
            tag("p", evaluation.verdict() if evaluation else "This checkpoint has not been judged in Evaluate."),
            tag("p", "Pushes the adapter, tokenizer, config, curves, metrics and a model card.", css="muted"),
            css="card",
        )
        name = f"grpo-{run.id}"
        updates = {summary: card, push: gr.update(interactive=True), suggested: name}
        updates[checkpoint] = gr.update(choices=list(steps), value=chosen)
        updates |= {} if name == earlier_suggestion else {outcome: ""}
        return updates | ({repo: name} if typed in ("", earlier_suggestion) else {})

    def publish(run_id: str, chosen: str, repo_id: str, secret: str, is_private: bool) -> Iterator[Html]:
        yield note("Pushing…", "plain")
        from engine.hub.push import push_run  # brings in matplotlib, which the first page should not wait for

        try:
            url = push_run(context.store.get(run_id), repo_id.strip(), is_private, secret.strip() or None, chosen)
        except LabError as error:
            yield note(str(error), "bad")
        else:
            link = Html(f'<a href="{escape(url)}" target="_blank" rel="noopener">{escape(url)}</a>')
            yield note(join("Pushed to ", link), "good")

    gr.on(
        [tab.select, context.selected.change, checkpoint.input],
        describe,
        [context.selected, checkpoint, repo, suggested],
        [summary, push, checkpoint, repo, outcome, suggested],
        trigger_mode="always_last",
        **context.QUIET,
    )
    push.click(publish, [context.selected, checkpoint, repo, token, private], outcome, **context.QUIET)
