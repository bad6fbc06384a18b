"""What each `grpo-lab` command does. Heavy libraries are imported only by the commands that need them."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from textwrap import shorten

from tqdm import tqdm

from engine.config import RunConfig
from engine.config_files import load_config, override
from engine.errors import InputError, WorkError
from engine.evaluation.held_out import HeldOut
from engine.evaluation.result import Evaluation, policy_table, stored_evaluation
from engine.evaluation.scoring import score_file
from engine.failures import explain
from engine.preview import preview as preview_stages
from engine.runs.engine_thread import EngineThread
from engine.runs.run import Run
from engine.runs.store import RunStore
from engine.settling import check_layers, check_sources
from engine.task import Task
from ui.terminal import print_evaluation, print_table, watch
from ui.wording import phase_and_count

EVALUATION_KEYS = ("eval.", "env.", "rewards.", "layers.", "sampling.", "device", "precision")


def serve(host: str | None, port: int | None, open_browser: bool) -> None:
    from ui.server import serve

    serve(host, port, open_browser)


def train(source: str, overrides: list[str]) -> int:
    store = RunStore()
    run = store.create(load_config(source, overrides))
    print(run.id, flush=True)
    return _see_through(store, run)


def resume(run_id: str) -> int:
    store = RunStore()
    run = store.get(run_id)
    if run.status().state != "queued":
        run.resume()
    print(run.id, flush=True)
    return _see_through(store, run)


def _see_through(store: RunStore, run: Run) -> int:
    engine = EngineThread(store, until=run)
    engine.start()
    exit_code = 0
    try:
        status = watch(run)
    except KeyboardInterrupt:
        print("Stopping after this step, with a checkpoint.", file=sys.stderr)
        with suppress(InputError):  # it has just ended by itself
            run.stop()
        status, exit_code = watch(run), 130
    engine.close()
    if status.failure:
        raise WorkError(f"Run {run.id} did not finish. {status.failure}\nLog: {run.worker_log}")
    if status.state == "stopped":
        print(f"Stopped. Continue with: grpo-lab resume {run.id}", file=sys.stderr)
    elif status.state == "finished":
        print(*status.notes, sep="\n", file=sys.stderr)
        if evaluation := stored_evaluation(run):
            print_evaluation(evaluation)
        print(f"Adapter: {run.final_adapter}")
    return exit_code


def stop(run_id: str) -> None:
    run = RunStore().get(run_id)
    run.stop()
    status = watch(run)
    print(f"{run.id} is {status.state} ({phase_and_count(status.progress)}).")


def list_runs(as_json: bool) -> None:
    listing = [(run, run.status()) for run in RunStore().runs()]
    if as_json:
        entries = [
            {"id": run.id, "model": run.config.model, "env": run.config.env.name, **status.model_dump()}
            for run, status in listing
        ]
        print(json.dumps(entries, indent=2))
    elif listing:
        rows = [[run.id, status.state, phase_and_count(status.progress), run.config.model] for run, status in listing]
        print_table([["Run", "State", "Progress", "Model"], *rows])
    else:
        print("No runs yet. Try: grpo-lab train quickstart")


def score(source: str, file: str, overrides: list[str], as_json: bool) -> None:
    with _explained(), closing(Task(load_config(source, overrides))) as task:
        check_layers(task.config)
        for result in score_file(task, Path(file)):
            print(json.dumps(result))


def preview(source: str, overrides: list[str], as_json: bool) -> None:
    with _explained():
        *_, shown = preview_stages(load_config(source, overrides))
    if as_json:
        print(shown.model_dump_json(indent=2))
        return
    print_table([[shorten(cell, 40, placeholder="…") for cell in row] for row in shown.table])
    print(*shown.notes, f"\nThe model gets {shown.prompt_tokens} tokens:\n{shown.prompt}", sep="\n")


def baselines(source: str, overrides: list[str], as_json: bool) -> None:
    with _explained(), closing(Task(load_config(source, overrides))) as task:
        check_layers(task.config)
        trials = HeldOut(task.prepare(), task.config.eval).baselines()
    scores = {name: trial.score for name, trial in trials.items()}
    if as_json:
        print(json.dumps({"policies": {name: each.model_dump() for name, each in scores.items()}}, indent=2))
    else:
        print_table(policy_table(scores))


def evaluate(run_id: str, overrides: list[str], as_json: bool) -> None:
    run = RunStore().get(run_id)
    for text in overrides:
        if not text.strip().startswith(EVALUATION_KEYS):
            raise InputError(f"--set {text}: an evaluation can change only {', '.join(EVALUATION_KEYS)}")
    config = override(run.config, overrides)
    evaluation = stored_evaluation(run, config) or _evaluate_now(run, config)
    if as_json:
        print(evaluation.model_dump_json(indent=2))
    else:
        print_evaluation(evaluation)


def _evaluate_now(run: Run, config: RunConfig) -> Evaluation:
    run.latest_checkpoint()
    check_sources(config.model_copy(update={"adapter": None}))
    with _explained(), closing(Task(config)) as task:
        held_out = HeldOut(task.prepare(), config.eval)
        from engine.evaluation.evaluate import PASSES, evaluate
        from engine.models.loading import load_base

        base = load_base(config.model, config.device, config.precision)
        with tqdm(total=PASSES, desc="Evaluating", unit="pass", leave=False) as bar:
            return evaluate(run, held_out, base, lambda done, _: bar.update(done - bar.n))


@contextmanager
def _explained() -> Iterator[None]:
    """For work that loads a model or a tokenizer."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, RuntimeError, MemoryError, FloatingPointError) as error:
        raise WorkError(str(explain(error))) from None


def push(run_id: str, repo_id: str, public: bool) -> None:
    run = RunStore().get(run_id)
    from engine.hub.push import push_run

    print(push_run(run, repo_id, private=not public))
