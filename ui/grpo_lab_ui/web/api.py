"""The main actions as named endpoints, for `gradio_client`. They are part of the owners' page, behind its guard."""

from collections.abc import Callable
from functools import wraps
from inspect import getdoc, getmembers, ismethod, signature
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.data_classes import FileData
from pydantic import ValidationError, validate_call

from grpo_lab.config.loading import load_config, preset_description, preset_names
from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import InputError, LabError
from grpo_lab.core.seeds import derive_seed
from grpo_lab.diagnosis.check import check as preflight
from grpo_lab.diagnosis.findings import findings_of
from grpo_lab.evaluation.comparison import Comparison, with_changes
from grpo_lab.evaluation.stored import read_evaluation, reusable_evaluation
from grpo_lab.hub.export import export_to_zip
from grpo_lab.hub.push import push_run
from grpo_lab.inference.client import Inference
from grpo_lab.inference.messages import ChatRequest, EvaluateRequest, PredictRequest
from grpo_lab.inference.prediction.job import Job
from grpo_lab.inference.prediction.writers import check_fits
from grpo_lab.runs.choices import checkpoint_names, choose
from grpo_lab.runs.store import RunStore
from grpo_lab_ui.web.served_files import predictions_file, served_folder

Json = dict[str, Any]


class Endpoints:
    """Each public method is an endpoint of its name, and its docstring is what `view_api` shows."""

    def __init__(self, store: RunStore, inference: Inference) -> None:
        self._store, self._inference = store, inference

    def presets(self) -> dict[str, str]:
        """Each preset's name and description."""
        return {name: preset_description(name) for name in preset_names()}

    def upload(self, file: FileData) -> str:
        """Sends a dataset, Python file or TOML file. Returns its path on the server, to use in a config."""
        return file.path

    def check(self, config: str, overrides: list[str] | None = None) -> Json:
        """Preflight: will this run learn, and will it fit?"""
        parsed = load_config(config, overrides or ())
        self._inference.give_up_gpu()
        *_, report = preflight(self._store, parsed)
        return _with_setup_listed(report.model_dump(mode="json"))

    def start(self, config: str, overrides: list[str] | None = None) -> str:
        """Queues a run of a preset or a TOML file, with overrides like train.max_steps=20. Returns its id."""
        return self._store.create(load_config(config, overrides or ())).id

    def runs(self) -> list[Json]:
        """Every run's id, model, task and state, newest first."""
        return [_with_setup_listed(run.summary()) for run in self._store.runs()]

    def status(self, run: str) -> Json:
        """A run's state, progress, failure, checkpoints and findings."""
        found = self._store.get(run)
        findings = [finding.model_dump(mode="json") for finding in findings_of(found)]
        return _with_setup_listed(found.summary()) | {"checkpoints": checkpoint_names(found), "findings": findings}

    def metrics(self, run: str, after_step: int = 0) -> list[Json]:
        """The lines of a run's metrics.jsonl that follow a step."""
        return [record for record in self._store.get(run).metrics() if record["step"] > after_step]

    def stop(self, run: str) -> Json:
        """Asks a run to stop after this step, with a checkpoint. Returns its status without waiting."""
        self._store.get(run).stop()
        return self.status(run)

    def resume(self, run: str) -> Json:
        """Queues a stopped, interrupted or failed run again. Returns its status."""
        self._store.get(run).resume()
        return self.status(run)

    def evaluate(
        self, run: str, judge: str = "", against: list[str] | None = None, overrides: list[str] | None = None
    ) -> Json:
        """The paired evaluation, with its verdict. One already done with these settings is reused."""
        found = self._store.get(run)
        comparison = Comparison(found, with_changes(found, overrides or []), judge, tuple(against or ()))
        if not reusable_evaluation(comparison):
            list(self._inference.stream(EvaluateRequest(comparison)))
        evaluation = read_evaluation(comparison.result_file)
        assert evaluation
        return evaluation.model_dump(mode="json") | {"verdict": evaluation.verdict()}

    def chat(
        self,
        run: str,
        prompt: str | list[dict[str, str]],
        checkpoint: str = "",
        max_new_tokens: int = 128,
        temperature: float = 0.7,
        seed: int = 0,
    ) -> Json:
        """A reply from a run's base, start or checkpoint. The prompt is a user's message, or a list of messages."""
        if max_new_tokens < 1 or temperature < 0:
            raise InputError("max_new_tokens must be at least 1, and temperature at least 0.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not messages or any(message.keys() != {"role", "content"} for message in messages):
            raise InputError("prompt: give at least one message, each with a role and a content.")
        choice = choose(self._store.get(run), checkpoint)
        decoding = Decoding(max_new_tokens, temperature)
        *_, reply = self._inference.stream(ChatRequest(choice, messages, decoding, derive_seed(seed)))
        return {"text": reply.text, "finished": reply.finished, "model": choice.label}

    def predict(
        self, run: str, file: FileData, suffix: str = "", checkpoint: str = "recommended", sheet: str = ""
    ) -> Json:
        """A table's rows, each with the model's completion, in the format of a suffix like .xlsx."""
        job = Job(self._store.get(run), Path(file.path), checkpoint, sheet or None)
        target = predictions_file(job.table.path, suffix)
        check_fits(target, job.table)
        list(self._inference.stream(PredictRequest(job)))
        result = job.finish(target)
        return {
            "file": FileData(path=str(target), orig_name=target.name).model_dump(),
            "model": result.model,
            "rows": result.rows,
            "answered": result.answered,
            "remarks": result.remarks(),
        }

    def export(self, run: str, checkpoint: str = "", merged: bool = False) -> FileData:
        """A checked export of the adapter or the merged model, as a zip file."""
        file, _ = export_to_zip(self._store.get(run), served_folder(), checkpoint, merged)
        return FileData(path=str(file), orig_name=file.name)

    def push(
        self,
        run: str,
        repo: str,
        checkpoint: str = "",
        merged: bool = False,
        private: bool = True,
        replace: bool = False,
    ) -> str:
        """Pushes with the server's token, and returns the URL. A repository that holds something else needs replace."""
        url, _ = push_run(self._store.get(run), repo, private, checkpoint=checkpoint, merged=merged, replace=replace)
        return url


def add_endpoints(store: RunStore, inference: Inference) -> None:
    for name, method in getmembers(Endpoints(store, inference), ismethod):
        if not name.startswith("_"):
            gr.api(_explaining(method), api_name=name, api_description=getdoc(method), concurrency_limit=None)


def _explaining(method: Callable[..., Any]) -> Callable[..., Any]:
    """Gradio checks no argument against its type, and passes on only its own kind of error."""
    checked = validate_call(method)

    @wraps(method)
    def endpoint(*arguments: Any) -> Any:
        try:
            return checked(**dict(zip(signature(method).parameters, arguments, strict=True)))
        except ValidationError as error:
            problem = error.errors()[0]
            raise gr.Error(f"{problem['loc'][0]}: {problem['msg']}", print_exception=False) from None
        except LabError as error:
            raise gr.Error(str(error), print_exception=False) from None

    return endpoint


def _with_setup_listed(record: Json) -> Json:
    """`setup` has a key called path, so gradio_client would take it for a file, and try to download it."""
    return record | {"setup": list(record["setup"].values())}
