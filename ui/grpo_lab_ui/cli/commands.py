"""What each `grpo-lab` command does. Heavy libraries are imported only by the commands that need them."""

import json
import sys
from contextlib import closing
from pathlib import Path
from textwrap import shorten
from typing import Any

from tqdm import tqdm

from grpo_lab import api
from grpo_lab.config.loading import load_config, to_toml
from grpo_lab.config.validation import check_layers
from grpo_lab.core.errors import InputError
from grpo_lab.core.failures import explained
from grpo_lab.core.importing import importing
from grpo_lab.diagnosis.check import check as preflight
from grpo_lab.diagnosis.findings import findings_of
from grpo_lab.diagnosis.preflight import Preflight
from grpo_lab.diagnosis.preview import preview as preview_stages
from grpo_lab.evaluation.breakdown import slice_table
from grpo_lab.evaluation.held_out import HeldOut
from grpo_lab.evaluation.result import policy_table
from grpo_lab.evaluation.scoring import score_file
from grpo_lab.evaluation.stored import read_rows, stored_evaluation
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.extending import extend_run
from grpo_lab.runs.rollout_log import Filter, matching_rollouts
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import Status, phase_and_count
from grpo_lab.runs.store import RunStore
from grpo_lab.runs.sweeps import sweep as sweep_configs
from grpo_lab.space.status import refuse_zero_gpu
from grpo_lab_ui.cli.terminal import print_evaluation, print_preflight, print_table
from grpo_lab_ui.web.report import write_report


def serve(host: str | None, port: int | None, open_browser: bool, share: bool) -> None:
    refuse_zero_gpu()
    with importing("gradio"):
        from grpo_lab_ui.web.server import serve

    serve(host, port, open_browser, share)


def train(source: str, overrides: list[str], sweep: list[str]) -> int:
    return _see_through(RunStore().create_all(sweep_configs(api.config_to_train(source, overrides), sweep)))


def plan(source: str, overrides: list[str], as_toml: bool) -> None:
    planned = api.plan(source, overrides)
    print(to_toml(planned.config) if as_toml else planned)


def resume(run_id: str) -> int:
    return _see_through([api.queue_again(RunStore().get(run_id))])


def extend(run_id: str, steps: int | None, minutes: float | None) -> int:
    return _see_through([extend_run(RunStore().get(run_id), steps, minutes)])


def _see_through(runs: list[Run]) -> int:
    print(*(run.id for run in runs), sep="\n", flush=True)
    exit_code = 0
    for run, status, interrupted in api.run_to_end(runs):
        if len(runs) > 1:
            print(f"\n{run.label()}")
        _print_ending(run, status)
        exit_code = 130 if interrupted else exit_code or int(status.failure is not None)
    return exit_code


def _print_ending(run: Run, status: Status) -> None:
    if status.failure:
        print(f"grpo-lab: Run {run.id} did not finish. {status.failure}\nLog: {run.worker_log}", file=sys.stderr)
    elif status.state == "stopped":
        print(f"Stopped. Continue with: grpo-lab resume {run.id}", file=sys.stderr)
    else:
        print(*status.notes, *(f"- {finding}" for finding in findings_of(run)), sep="\n", file=sys.stderr)
        if evaluation := stored_evaluation(run):
            print_evaluation(evaluation)
        print(f"{run.final_adapter.name.capitalize()}: {run.final_adapter}")


def rename(run_id: str, name: str) -> None:
    RunStore().get(run_id).rename(name)


def delete(run_id: str) -> None:
    store = RunStore()
    store.delete(store.get(run_id))


def findings(run_id: str, as_json: bool) -> None:
    found = findings_of(RunStore().get(run_id))
    if as_json:
        print(json.dumps([finding.model_dump() for finding in found], indent=2))
    else:
        print("\n".join(f"- {finding}" for finding in found) or "No problem found.")


def rollouts(run_id: str, step: int | None, as_json: bool, **wanted: Any) -> None:
    for record in matching_rollouts(RunStore().get(run_id), step, Filter(**wanted)):
        print(json.dumps(record))


def stop(run_id: str) -> None:
    run = RunStore().get(run_id)
    run.stop()
    status = api.watch(run)
    print(f"{run.id} is {status.state} ({phase_and_count(status.progress)}).")


def list_runs(as_json: bool) -> None:
    runs = RunStore().runs()
    if as_json:
        print(json.dumps([run.summary() for run in runs], indent=2))
    elif runs:
        rows = [
            [run.id, status.state, phase_and_count(status.progress), _model_of(run), status.name]
            for run, status in zip(runs, map(Run.status, runs), strict=True)
        ]
        print_table([["Run", "State", "Progress", "Model", "Name"], *rows])
    else:
        print("No runs yet. Try: grpo-lab train quickstart")


def _model_of(run: Run) -> str:
    return "(config.toml is damaged)" if run.damage else run.config.model


def score(source: str, file: str, overrides: list[str], as_json: bool) -> None:
    with explained(), closing(Task(load_config(source, overrides))) as task:
        check_layers(task.config)
        for result in score_file(task, Path(file)):
            print(json.dumps(result))


def preview(source: str, overrides: list[str], as_json: bool) -> None:
    with explained():
        *_, shown = preview_stages(load_config(source, overrides))
    if as_json:
        print(shown.model_dump_json(indent=2))
        return
    print_table([[shorten(cell, 40, placeholder="…") for cell in row] for row in shown.table])
    print(*shown.notes, f"\nThe model gets {shown.prompt_tokens} tokens:\n{shown.prompt}", sep="\n")


def baselines(source: str, overrides: list[str], as_json: bool) -> None:
    with explained(), closing(Task(load_config(source, overrides))) as task:
        check_layers(task.config)
        trials = HeldOut(task.prepare(), task.config.eval).baselines()
    scores = {name: trial.score for name, trial in trials.items()}
    if as_json:
        print(json.dumps({"policies": {name: each.model_dump() for name, each in scores.items()}}, indent=2))
    else:
        print_table(policy_table(scores))


def check(source: str, overrides: list[str], as_json: bool) -> None:
    with tqdm(bar_format="{desc}", leave=False) as line:
        for news in preflight(RunStore(), api.config_to_train(source, overrides)):
            if isinstance(news, Preflight):
                report = news
            else:
                line.set_description_str(phase_and_count(news))
    if as_json:
        print(report.model_dump_json(indent=2))
    else:
        print_preflight(report)


def evaluate(run_id: str, as_json: bool, by: list[str], **terms: Any) -> None:
    run = RunStore().get(run_id)
    evaluation = api.evaluate(run, **terms)
    pair = (evaluation.judged, evaluation.reference)
    rows = read_rows(run, evaluation, list(pair)) if by else None
    slices = {column: slice_table(rows, column, *pair) for column in by if rows}
    if as_json:
        extras = {"verdict": evaluation.verdict()} | ({"slices": slices} if slices else {})
        print(json.dumps(evaluation.model_dump(mode="json") | extras, indent=2))
    else:
        print_evaluation(evaluation, *slices.values())


def report(run_id: str, folder: str, by: list[str], **terms: Any) -> None:
    run = RunStore().get(run_id)
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be used as a folder: {error.strerror}.") from None
    with explained():
        print(write_report(run, api.evaluate(run, **terms), Path(folder), by))
