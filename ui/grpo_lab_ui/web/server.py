"""Serving the web app, with the engine thread and the inference process around it."""

import os
import signal
import threading
from pathlib import Path

import gradio as gr
from huggingface_hub.utils import disable_progress_bars

from grpo_lab.core.errors import InputError
from grpo_lab.envs.dataset.tables import MAX_BYTES
from grpo_lab.inference.client import Inference
from grpo_lab.runs.engine_thread import EngineThread
from grpo_lab.runs.store import RunStore
from grpo_lab.space.status import this_space
from grpo_lab.space.supervisor import Supervisor
from grpo_lab_ui.web import space_panel
from grpo_lab_ui.web.access import LOOPBACK, add_sign_out, protect
from grpo_lab_ui.web.page import build_page

THEME = gr.themes.Default(
    primary_hue="indigo", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
).set(body_text_color_subdued="#6b7280", body_text_color_subdued_dark="#a1a1aa", block_info_text_color="#6b7280")


def serve(host: str | None = None, port: int | None = None, open_browser: bool = False, share: bool = False) -> None:
    host = host or os.environ.get("GRADIO_SERVER_NAME") or LOOPBACK[0]
    store, space = RunStore(), this_space()
    disable_progress_bars()  # those of backups and pushes would bury the log
    inference = Inference(store)
    page = build_page(store, inference)
    if space:
        space_panel.add_backup_line(page, store, space)
    protection = protect(page, store, host, share)
    if "auth" in protection:
        add_sign_out(page)
    try:
        _, url, _ = page.launch(
            server_name=host,
            server_port=port,
            **protection,
            max_file_size=MAX_BYTES,
            inbrowser=open_browser,
            prevent_thread_lock=True,
            quiet=True,
            share=share,
            run_history=False,  # it would record the token box
            ssr_mode=False,
            footer_links=[],
            theme=THEME,
            css=space_panel.CSS,
            css_paths=[Path(__file__).parent / "static" / name for name in ("style.css", "evaluation.css")],
        )
    except (OSError, OverflowError) as error:
        raise InputError(f"--host, --port: cannot listen on {host}:{port or 7860}. {error}") from None
    engine = EngineThread(store, before_launch=inference.give_up_gpu)
    engine.start()
    supervisor = Supervisor(store, space) if space else None
    if supervisor:
        supervisor.start()
    print(f"GRPO Lab is at {url}\nRuns are kept in {store.folder}", flush=True)
    _wait_for_a_signal()
    print("Closing. A run in progress saves a checkpoint first.", flush=True)
    if supervisor:
        supervisor.close(after=engine.close)
    else:
        engine.close()
    inference.close()
    page.close(verbose=False)


def _wait_for_a_signal() -> None:
    asked = threading.Event()
    earlier = {number: signal.signal(number, lambda *_: asked.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    while not asked.wait(0.5):  # Windows delivers no signal during an endless wait
        pass
    for number, handler in earlier.items():
        signal.signal(number, handler)
