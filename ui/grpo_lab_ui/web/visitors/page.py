"""A Space's page for visitors. It is an app of its own, so none of the owners' handlers exists in it."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import gradio as gr
from fastapi import FastAPI

from grpo_lab.evaluation.stored import stored_evaluation
from grpo_lab.inference.client import Inference
from grpo_lab.runs.curves import charts_of
from grpo_lab.runs.store import PublishedRuns, RunStore
from grpo_lab_ui.web.charts import charts_component, charts_value
from grpo_lab_ui.web.context import Context, Page, lay_out, run_choices
from grpo_lab_ui.web.evaluation_views import evaluation_view
from grpo_lab_ui.web.markup import Html, note, tag
from grpo_lab_ui.web.run_words import recommendation, steps_taken
from grpo_lab_ui.web.selection import leave_runs_that_go
from grpo_lab_ui.web.tabs import chat, play
from grpo_lab_ui.web.visitors.identity import has_sign_in, is_owner, signed_in_user
from grpo_lab_ui.web.visitors.inference import VisitorInference
from grpo_lab_ui.web.visitors.requests import VISITORS_PATH

THREADS = 16  # apart from the owners', who then never wait for one
SESSIONS = 1000


def serving_visitors(owners_page: gr.Blocks, store: RunStore) -> Callable[[FastAPI], AbstractAsyncContextManager[None]]:
    """A lifespan for the owners' app, which adds the visitors' page to it."""
    page = build_visitor_page(store, owners_page.inference)
    page.max_threads, page.state_session_capacity = THREADS, SESSIONS

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        looks = {"theme": owners_page.theme, "css": owners_page.css, "footer_links": []}
        # Off whatever the environment says: errors can name paths, and the rest add routes.
        extras = dict.fromkeys(["show_error", "run_history", "ssr_mode", "mcp_server", "pwa"], False)
        host = gr.mount_gradio_app(FastAPI(), page, VISITORS_PATH, **looks, **extras)
        app.router.routes.insert(0, host.routes[-1])
        async with host.router.lifespan_context(host):
            yield

    return lifespan


def build_visitor_page(store: RunStore, inference: Inference) -> gr.Blocks:
    published = PublishedRuns(store.home)
    with Page() as page:
        greeting = gr.HTML(elem_id="greeting")
        tabs = {"Results": _build_results, "Chat": chat.build, "Play": play.build}
        context = lay_out(tabs, published, VisitorInference(inference, published), for_visitors=True)
        leave_runs_that_go(context)
        nothing = gr.HTML(note("The owner has published no run yet."), visible=False)

        def open_page(request: gr.Request) -> dict[Any, Any]:
            choices = run_choices(published)
            return {
                greeting: _greeting(signed_in_user(request.request)),
                context.selected: gr.update(choices=choices, value=choices[0][1] if choices else None),
                context.tabs: gr.update(visible=bool(choices)),
                nothing: gr.update(visible=not choices),
            }

        page.load(open_page, outputs=[greeting, context.selected, context.tabs, nothing], **Context.QUIET)
    return page


def _greeting(user: dict[str, Any] | None) -> Html:
    if not has_sign_in():
        text, link = "Sign-in is off, so nobody can train here. Add hf_oauth: true to the Space’s README.", ""
    elif user is None:
        text = "You are a visitor, and can try the runs that the owner has published. Is this Space yours?"
        link = '<a href="/login/huggingface?_target_url=/">Sign in with Hugging Face</a>'
    elif is_owner(user):
        text, link = "This is what visitors see.", '<a href="/">Back to your page</a>'
    else:
        text = f"Signed in as {user['preferred_username']}, a visitor. To train here, ask to be in GRPO_LAB_USERS."
        link = '<a href="/logout?_target_url=/">Sign out</a>'
    return tag("div", tag("span", text), Html(link), css="note greeting")


def _build_results(context: Context, tab: gr.Tab) -> None:
    """A published run's verdict and curves, without its logs, data or settings."""
    summary, verdict = gr.HTML(elem_id="status"), gr.HTML(elem_id="verdict")
    charts = charts_component("charts")

    def show(run_id: str | None) -> tuple[Any, ...]:
        if (run := context.find(run_id)) is None:
            return note("Choose a published run at the top."), "", "[]"
        state, evaluation = run.status().state, stored_evaluation(run)
        model = context.public_name(run.config.model)
        headline = f"{model} after {steps_taken(run, run.steps_done())} on {run.config.env.name}"
        card = tag(
            "div",
            tag("p", tag("span", state, css=f"state {state}"), tag("strong", headline)),
            tag("p", recommendation(run), " Try it in Chat and Play."),
            css="card",
        )
        return card, evaluation_view(evaluation) if evaluation else "", charts_value(charts_of(run), run.id)

    context.refreshes[tab.label].listen(show, context.selected, [summary, verdict, charts])
