"""What is worked out for a draft: its config or plan, the preview, the bench, the check, and its runs."""

import re
import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from grpo_lab.config.loading import config_from_keys, load_config, override
from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.errors import InputError, LabError
from grpo_lab.diagnosis.check import DoesNotFit, check
from grpo_lab.diagnosis.findings import Finding
from grpo_lab.diagnosis.planner.plan import Plan, make_plan
from grpo_lab.diagnosis.preview import Preview
from grpo_lab.inference.client import Inference
from grpo_lab.inference.messages import BenchRequest, PreviewRequest
from grpo_lab.runs.run import Run
from grpo_lab.runs.status import Progress
from grpo_lab.runs.store import RunStore
from grpo_lab_ui.web.form.draft import Draft
from grpo_lab_ui.web.form.jobs import Job, Jobs
from grpo_lab_ui.web.form.names import named_configs
from grpo_lab_ui.web.form.storage import DraftFolder

MAX_TYPED = 32
WAIT_SECONDS = 0.1
PAUSE_SECONDS = 1.5
Step = Callable[[Draft, RunConfig], Iterator[Any]]


@dataclass(frozen=True)
class Resolved:
    """What a draft comes to, as far as that is known now."""

    config: RunConfig | None = None
    error: LabError | None = None
    plan: Plan | None = None  # without a config, it is the plan from before the last edit
    is_planning: bool = False
    progress: Progress | None = None
    code_layers: dict[str, str] = field(default_factory=dict)

    @property
    def chosen(self) -> Mapping[str, Any]:
        return self.plan.chosen if self.plan else {}


class DraftWork:
    def __init__(self, store: RunStore, inference: Inference, folder: DraftFolder) -> None:
        self.store = store
        self.inference = inference
        self.folder = folder
        self.jobs = Jobs()
        self._checking = threading.Lock()
        self._last_preview: tuple[Any, Preview] = (None, Preview())

    def resolve(self, draft: Draft) -> Resolved:
        """Returns at once, and starts the planner if the draft needs it."""
        code_layers: dict[str, str] = {}
        try:
            code_layers = self.folder.code_layers(draft)
            if draft.is_planned:
                return self._planned(draft, code_layers)
            config = self.store.with_runs_adapter(config_from_keys(draft.settings() | code_layers))
            return Resolved(config, code_layers=code_layers)
        except LabError as error:
            return Resolved(error=error, code_layers=code_layers)

    def chosen_for(self, draft: Draft) -> Mapping[str, Any]:
        """What the form shows as the planner's."""
        job = self.job("plan", draft)
        plan = job and (job.result or job.earlier_result)
        return plan.chosen if plan else {}

    def move_on(self, old: Draft | None, new: Draft | None) -> None:
        """Ends the work on a draft that has been changed."""
        if old is None or new == old or (new and new.fingerprint() == old.fingerprint()):
            return
        left = old.fingerprint()
        planning = self.job("plan", old)
        self.jobs.forget(lambda key, job: key[1] == left and job.is_running)
        if planning and new and new.is_planned and new.source == old.source:
            self.resolve(new)
            replanning = self.job("plan", new)
            if replanning:
                replanning.earlier_result = planning.result or planning.earlier_result

    def forget_failures(self, draft: Draft) -> None:
        """A server may be back, or a file mended."""
        about = draft.fingerprint()
        self.jobs.forget(lambda key, job: job.error is not None and (key[1] == about or key[0] == "preview"))

    def job(self, kind: str, draft: Draft) -> Job | None:
        return self.jobs.find((kind, draft.fingerprint()))

    def preview(self, draft: Draft, resolved: Resolved) -> Job | None:
        """A plan that failed still gets one, as the rows help to answer its question."""
        config = resolved.config
        if config is None and draft.is_planned:
            with suppress(LabError):
                task = {key: value for key, value in draft.given().items() if key.startswith(("env.", "model"))}
                config = override(load_config("own-data"), task)
        if config is None:
            return None
        request = PreviewRequest(config)
        about = config.model_dump_json(include={"model", "env", "rewards", "layers"}) + str(draft.file_times())
        return self.jobs.ensure(("preview", about), partial(self.inference.stream, request))

    def known_about_source(self, draft: Draft, preview: Job | None) -> Preview:
        """Its columns and its own layers. Their fields must not vanish while an edit is being previewed."""
        source = (draft.source, draft.file_times())
        if preview and preview.result and not preview.is_running:
            self._last_preview = (source, preview.result)
        previewed, known = self._last_preview
        return known if previewed == source else Preview()

    def begin_check(self, draft: Draft) -> None:
        self._begin(("check", draft.fingerprint()), draft, self._check)

    def begin_bench(self, draft: Draft, is_sampled: bool) -> None:
        self._begin(("bench", draft.fingerprint()), draft, partial(self._bench, is_sampled))

    def begin_start(self, draft: Draft) -> str:
        start_id = secrets.token_hex(8)
        self._begin(("start", start_id), draft, self._create_runs)
        return start_id

    def remedies(self, draft: Draft) -> dict[str, Any]:
        """Those that the check of this very draft offers."""
        job = self.job("check", draft)
        changes: dict[str, Any] = {}
        for finding in findings_in(job) if job else []:
            changes |= finding.changes
        return changes

    def _planned(self, draft: Draft, code_layers: dict[str, str]) -> Resolved:
        given = draft.given() | code_layers
        job = self.jobs.ensure(("plan", draft.fingerprint()), partial(self._plan, given))
        is_planning = job.is_running  # read first: once it is false, the rest is final
        plan = job.result
        config = plan.config if plan and not job.error else None
        return Resolved(config, job.error, plan or job.earlier_result, is_planning, job.progress, code_layers)

    def _plan(self, given: Mapping[str, Any]) -> Iterator[Progress | Plan]:
        """The look at the model is costly to start, so it waits a moment for the next edit, which would cancel it."""
        has_paused = False
        for news in make_plan(self.store, given):
            if isinstance(news, Progress) and not has_paused:
                time.sleep(PAUSE_SECONDS)
                has_paused = True
            yield news

    def _begin(self, key: tuple[str, str], draft: Draft, step: Step) -> None:
        def work() -> Iterator[Any]:
            config = yield from self._final_config(draft)
            yield from step(draft, config)

        self.forget_failures(draft)
        self.jobs.drop(key)
        self.jobs.ensure(key, work)

    def _final_config(self, draft: Draft) -> Generator[None, None, RunConfig]:
        resolved = self.resolve(draft)
        while resolved.is_planning:
            time.sleep(WAIT_SECONDS)
            yield None  # a cancelled job ends here, before it could start the planner again
            resolved = self.resolve(draft)
        if resolved.config is None:
            raise resolved.error or InputError("There is no plan yet.")
        return resolved.config

    def _check(self, draft: Draft, config: RunConfig) -> Iterator[Any]:
        with self._checking:  # a cancelled one takes a moment to end
            yield None
            self.inference.give_up_gpu()
            yield from check(self.store, config)

    def _bench(self, is_sampled: bool, draft: Draft, config: RunConfig) -> Iterator[Any]:
        number = draft.bench_number.strip() or "0"
        if not number.isdecimal():
            raise InputError("The problem must be a whole number, from 0.")
        typed = [] if is_sampled else _completions(draft.bench_text)
        yield from self.inference.stream(BenchRequest(config, int(number), typed, secrets.randbits(32)))

    def _create_runs(self, draft: Draft, config: RunConfig) -> Iterator[list[Run]]:
        yield self.store.create_all(named_configs(self.store, draft, config))


def findings_in(check_job: Job) -> list[Finding]:
    if isinstance(check_job.error, DoesNotFit):
        return [check_job.error.finding]
    return check_job.result.findings if check_job.result else []


def _completions(text: str) -> list[str]:
    blocks = re.split(r"(?m)^---[ \t]*$", text)
    if len(blocks) == 1:
        blocks = text.split("\n")
    completions = [block.strip("\n") for block in blocks if block.strip()]
    if not 0 < len(completions) <= MAX_TYPED:
        raise InputError(f"Type from 1 to {MAX_TYPED} completions, or sample them from the model.")
    return completions
