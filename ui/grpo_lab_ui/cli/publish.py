"""The commands that ship something: export, push and deploy."""

import sys
import tempfile
from functools import partial
from pathlib import Path

from grpo_lab.core.errors import InputError
from grpo_lab.hub.client import NeedsConsent
from grpo_lab.hub.export import export_to_folder
from grpo_lab.hub.folders import empty_folder, move_into
from grpo_lab.hub.push import push_run
from grpo_lab.runs.store import RunStore
from grpo_lab.space.deploy import check_request, plan_deployment
from grpo_lab.space.files import read_additions, write_tree


def export(run_id: str, folder: str, checkpoint: str, merged: bool, as_json: bool) -> None:
    manifest = export_to_folder(RunStore().get(run_id), Path(folder), checkpoint, merged, _show_stage)
    done = f"Exported step {manifest.step} to {folder}\n{manifest.summary()}"
    print(manifest.model_dump_json(indent=2) if as_json else done)


def push(run_id: str, repo_id: str, public: bool, checkpoint: str, merged: bool, yes: bool) -> None:
    run = RunStore().get(run_id)
    attempt = partial(push_run, run, repo_id, not public, checkpoint=checkpoint, merged=merged, report=_show_stage)
    try:
        url, manifest = attempt(replace=yes)
    except NeedsConsent as question:
        _ask(str(question))
        url, manifest = attempt(replace=True)
    print(manifest.summary(), file=sys.stderr)
    print(url)


def deploy(
    space: str,
    hardware: str | None,
    sleep_minutes: int | None,
    additions: list[str],
    users: str | None,
    dry_run: str | None,
    yes: bool,
) -> None:
    check_request(space, hardware, sleep_minutes, users)
    added = read_additions(additions)
    target = empty_folder(Path(dry_run)) if dry_run is not None else None
    with tempfile.TemporaryDirectory() as scratch:
        if target:
            count = len(write_tree(Path(scratch), added))
            move_into(Path(scratch), target)
            print(f"Wrote the {count} files of {space} to {dry_run}. Nothing was sent, and nothing is billed.")
            print(f"Hardware: {hardware or 'what the Space has, or for a new one the free cpu-basic'}.")
            return
        plan = plan_deployment(space, Path(scratch), added, hardware, sleep_minutes, users)
        print(*plan.statements, sep="\n", flush=True)
        if plan.cautions and yes:
            print(*plan.cautions, sep="\n", flush=True)
        elif plan.cautions:
            _ask("\n".join(plan.cautions))
        print(f"The Space takes some minutes to build:\n{plan.carry_out()}")


def _show_stage(stage: str) -> None:
    if sys.stderr.isatty():
        print(f"{stage}…", file=sys.stderr)


def _ask(caution: str) -> None:
    """Returns only if the person agrees."""
    if not sys.stdin.isatty():
        raise InputError(f"{caution}\nNothing was changed. To go ahead, add --yes.")
    print(f"{caution}\nGo ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("Nothing was changed.")
