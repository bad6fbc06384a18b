"""Training and evaluating from a script or a notebook. The command line calls the same functions."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from grpo_lab.config import loading
from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.validation import check_sources
from grpo_lab.core.errors import InputError, WorkError
from grpo_lab.core.failures import explained
from grpo_lab.core.importing import importing
from grpo_lab.diagnosis.planner.plan import Plan, make_plan
from grpo_lab.evaluation.comparison import Comparison, with_changes
from grpo_lab.evaluation.result import Evaluation
from grpo_lab.evaluation.stored import reusable_evaluation
from grpo_lab.inference.prediction.job import Predictions
from grpo_lab.inference.prediction.to_file import predict_to_file
from grpo_lab.runs.engine_thread import EngineThread
from grpo_lab.runs.extending import extend_run
from grpo_lab.runs.provenance import check_unchanged
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import ACTIVE, Status, pace, phase_and_count
from grpo_lab.runs.store import RunStore

POLL_SECONDS = 0.2
LOG_SECONDS = 10  # between lines, when stderr is a file and cannot be redrawn

ConfigSource = str | PathLike[str] | Mapping[str, Any] | RunConfig


def load_config(source: ConfigSource, overrides: loading.Overrides = ()) -> RunConfig:
    """`source` is a preset's name, a TOML file, a dict of its tables, or a config.

    `overrides` is like `{"train.max_steps": 20}` or `["train.max_steps=20"]`.
    """
    if isinstance(source, Mapping):
        source = loading.config_from_keys(loading.flatten(source))
    if isinstance(source, RunConfig):
        return loading.override(source, overrides)
    return loading.load_config(fspath(source), overrides)


def plan(source: str | PathLike[str], overrides: loading.Overrides = ()) -> Plan:
    """The settings for a data file, a Hub dataset or an environment's file, with a reason for each.

    It takes a short look at the model. Nothing in `overrides` is changed. Print the result to read it.
    """
    given = {"env.path": fspath(source).removeprefix(loading.HUB_PREFIX)} | loading.override_values(overrides)
    with tqdm(bar_format="{desc}", leave=False) as line:
        for news in make_plan(RunStore(), given):
            if isinstance(news, Plan):
                latest = news
            else:
                line.set_description_str(f"Planning. {phase_and_count(news)}")
    return latest


def config_to_train(source: ConfigSource, overrides: loading.Overrides) -> RunConfig:
    """A config as it is. Data, or an environment's file, is planned for, and the plan is shown on stderr."""
    if not (isinstance(source, str | PathLike) and loading.is_task_file(fspath(source))):
        return load_config(source, overrides)
    planned = plan(source, overrides)
    print(planned, file=sys.stderr)
    return planned.config


def open_run(run: str | PathLike[str]) -> Run:
    """By its id, or by its folder in any store."""
    folder = Path(run)
    if (folder / "run.json").is_file() and folder.resolve().parent.name == "runs":
        return RunStore(folder.resolve().parents[1]).get(folder.resolve().name)
    return RunStore().get(fspath(run))


def _as_run(run: Run | str) -> Run:
    return run if isinstance(run, Run) else open_run(run)


def train(source: ConfigSource | Run, overrides: loading.Overrides = (), *, name: str = "") -> Run:
    """Train to the end, with a progress bar. Given data, plan the run first. Given a stopped run, continue it.

    The work is done in a worker process, so the run is in the app too. An interrupt stops it with a checkpoint, and
    returns it. Raises LabError if the settings are wrong or the run fails.
    """
    if isinstance(source, Run):
        if overrides:
            raise InputError("A run continues with its own settings. To change them, train on its config.")
        run = queue_again(source)
    else:
        run = RunStore().create(config_to_train(source, overrides))
    if name:
        run.rename(name)
    return _train_to_end(run)


def extend(run: Run | str, *, steps: int | None = None, minutes: float | None = None) -> Run:
    """Give a finished run more GRPO steps or minutes, and train to the new end as `train` does."""
    return _train_to_end(extend_run(_as_run(run), steps, minutes))


def _train_to_end(run: Run) -> Run:
    for _, status, _ in run_to_end([run]):
        failure = status.failure
    if failure:
        raise WorkError(f"Run {run.id} did not finish. {failure}\nLog: {run.worker_log}")
    return Run(run.folder)  # afresh, as the worker has written what it chose into the config


def evaluate(
    run: Run | str,
    overrides: loading.Overrides = (),
    *,
    judge: str = "",
    against: str | Sequence[str] = (),
    also: str | Sequence[str] = (),
) -> Evaluation:
    """Compare policies on held-out problems, as `grpo-lab eval` does. A stored result is reused."""
    run = _as_run(run)
    against, also = ([names] if isinstance(names, str) else list(names) for names in (against, also))
    comparison = Comparison(run, with_changes(run, overrides), judge, against, also)
    stored = reusable_evaluation(comparison)
    if stored:
        return stored
    check_sources(comparison.config.model_copy(update={"adapter": None}))
    with explained(), tqdm(desc="Evaluating", unit="pass", leave=False) as bar:
        with importing("torch"):
            from grpo_lab.evaluation.evaluate import evaluate as compare
            from grpo_lab.inference.resident import policy_for

        def show(done: int, passes: int) -> None:
            bar.total = passes
            bar.update(done - bar.n)

        return compare(comparison, lambda choice: policy_for(choice, training=False), show)


def predict(
    run: Run | str,
    source: str | PathLike[str],
    target: str | PathLike[str],
    *,
    checkpoint: str = "recommended",
    sheet: str | None = None,
    overwrite: bool = False,
) -> Predictions:
    """Write the table `source` to `target` with a completion for each row, as `grpo-lab predict` does."""
    run = _as_run(run)
    return predict_to_file(run, Path(source), Path(target), checkpoint, sheet, overwrite)


def queue_again(run: Run) -> Run:
    if run.status().state != "queued":
        if run.has_begun:
            check_unchanged(run)  # the worker would too, and this leaves the run as it is
        run.resume()
    return run


def run_to_end(runs: Sequence[Run]) -> Iterator[tuple[Run, Status, bool]]:
    """Each queued run as it ends, and whether it was interrupted. An interrupt stops them all; a failure does not."""
    engine = EngineThread(RunStore(runs[0].folder.parents[1]), until=runs)
    engine.start()
    interrupted = False
    with closing(engine):
        for run in runs:
            try:
                status = watch(run)
            except KeyboardInterrupt:
                print("Stopping after this step, with a checkpoint.", file=sys.stderr)
                interrupted = True
                for each in reversed(runs):
                    with suppress(InputError):  # it has ended by itself
                        each.stop()
                status = watch(run)
            yield run, status, interrupted


def watch(run: Run) -> Status:
    """Show the run's progress until it ends: on stderr, or as a widget in a notebook."""
    in_notebook = "ipykernel" in sys.modules
    can_redraw = in_notebook or sys.stderr.isatty()
    drawn, phase = 0.0, ""
    with tqdm(total=1, bar_format="{bar} {desc}" if in_notebook else "{bar:20} {desc}", leave=False) as bar:
        while (status := run.status()).state in ACTIVE:
            progress, now = status.progress, time.monotonic()
            if can_redraw or progress.phase != phase or now - drawn > LOG_SECONDS:
                drawn, phase = now, progress.phase
                bar.n = progress.share
                running = ", ".join([phase_and_count(progress), *pace(progress)])
                bar.set_description_str("Queued" if status.state == "queued" else running)
            time.sleep(POLL_SECONDS)
        bar.n = 1  # a widget that ends short of its total stays, in red
    return status
