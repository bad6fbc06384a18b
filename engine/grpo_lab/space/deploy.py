"""Creating or updating a Space. Planning only reads; paid hardware is asked for last, once all else is in place."""

import os
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from grpo_lab.core.errors import InputError
from grpo_lab.core.settings import suggest
from grpo_lab.hub.client import check_repo_id, commit, connect, hub_errors, some_of
from grpo_lab.space.files import LISTS, OWN_FOLDER, PACKAGES, Additions, added_lines, write_tree
from grpo_lab.space.status import ZERO_GPU, default_backup_repo

FREE = "cpu-basic"
SLEEP_MINUTES = 60
SHORTEST_SLEEP_MINUTES = 5  # well above the time between a run's requests that keep it awake
SPACE_TOKEN = "GRPO_LAB_SPACE_TOKEN"
USERS = "GRPO_LAB_USERS"
AGAIN = "Deploy again."


@dataclass
class Deployment:
    """What will happen, and the means to do it."""

    api: HfApi
    space: str
    files: dict[str, Path] = field(default_factory=dict)
    stale: list[str] = field(default_factory=list)
    parent: str | None = None  # the Space's commit, if it exists
    secret: str | None = field(default=None, repr=False)
    users: str | None = None
    hardware: str | None = None
    sleep_minutes: int | None = None
    statements: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)  # with any, the person has to agree first

    def carry_out(self) -> str:
        """Returns the Space's URL."""
        api, space = self.api, self.space
        with hub_errors(space, AGAIN):
            if self.parent is None:
                api.create_repo(space, repo_type="space", space_sdk="gradio", private=True)
            commit(api, space, "space", self.parent, "Deploy GRPO Lab", self.files, self.stale)
            if self.users:
                api.add_space_variable(space, USERS, self.users)
            elif self.users is not None:
                api.delete_space_variable(space, USERS)
            if self.secret:
                api.add_space_secret(space, "HF_TOKEN", self.secret, description="For backups, pushes and pausing")
            seconds = self.sleep_minutes and 60 * self.sleep_minutes
            if self.hardware:
                api.request_space_hardware(space, self.hardware, sleep_time=seconds)  # type: ignore[arg-type]
            elif seconds:
                api.set_space_sleep_time(space, seconds)
        return f"{api.endpoint}/spaces/{space}"


def check_request(space: str, hardware: str | None, sleep_minutes: int | None, users: str | None) -> None:
    check_repo_id(space, "grpo-lab")
    if hardware and hardware.lower().startswith("zero"):
        raise InputError(f"--hardware: {ZERO_GPU}")
    if sleep_minutes is not None and sleep_minutes < SHORTEST_SLEEP_MINUTES:
        raise InputError(f"--sleep-minutes: give at least {SHORTEST_SLEEP_MINUTES}.")
    for name in _names(users or ""):
        if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
            raise InputError(f"--users: {name!r} is not a Hugging Face name. Write them like alice,bob.")


def plan_deployment(
    space: str, folder: Path, additions: Additions, hardware: str | None, sleep_minutes: int | None, users: str | None
) -> Deployment:
    """The files are written to `folder`, which has to outlast the deployment."""
    check_request(space, hardware, sleep_minutes, users)
    api = connect("Deploying")
    with hub_errors(space, AGAIN):
        me = api.whoami()["name"]
        plan = Deployment(api, space if "/" in space else f"{me}/{space}")
        _plan_files(plan, folder, additions)
        _plan_hardware(plan, hardware, sleep_minutes)
        _plan_access(plan, me, users)
    return plan


def _plan_files(plan: Deployment, folder: Path, additions: Additions) -> None:
    try:
        info = plan.api.space_info(plan.space)
    except RepositoryNotFoundError:
        info = None
    held = {file.rfilename for file in (info and info.siblings) or []} - {".gitattributes"}
    is_ours = "engine/grpo_lab/__init__.py" in held or {"engine/config.py", "ui/cli.py"} <= held  # the first release's
    for name in LISTS.keys() & held - additions.lines.keys() if is_ours else ():
        with tempfile.TemporaryDirectory() as scratch:  # runs may need what was added before
            file = plan.api.hf_hub_download(plan.space, name, repo_type="space", local_dir=scratch)
            additions.lines[name] = added_lines(name, Path(file).read_text(encoding="utf-8"))
    plan.files, plan.parent = dict(write_tree(folder, additions)), info.sha if info else None
    replaced = tuple(f"{name}/" for name in [*PACKAGES, *(f"{OWN_FOLDER}/{path.name}" for path in additions.paths)])
    plan.stale = sorted(name for name in held - plan.files.keys() if name.startswith(replaced))

    own = [name for name in plan.files if name.startswith(f"{OWN_FOLDER}/")]
    if info is None:
        plan.statements.append(f"Space: creates {plan.space}, private.")
    else:
        visibility = "private" if info.private else "public"
        plan.statements.append(f"Space: updates and restarts {plan.space}, which is {visibility}.")
    plan.statements.append(f"Sends: GRPO Lab's code{f', and your {some_of(own)}' if own else ''}. No runs.")
    installed = [line for lines in additions.lines.values() for line in lines if line.strip()]
    if installed:
        plan.statements.append(f"Also installs: {', '.join(installed)}.")
    if own and info and not info.private:
        plan.cautions.append("The Space is public, so anyone can read your files.")
    if held - {"README.md"} and not is_ours:
        plan.cautions.append(f"The Space holds something else ({some_of(held)}), which GRPO Lab replaces.")


def _plan_hardware(plan: Deployment, wanted: str | None, sleep_minutes: int | None) -> None:
    runtime = plan.api.get_space_runtime(plan.space) if plan.parent else None
    present = (runtime and (runtime.requested_hardware or runtime.hardware)) or FREE
    name, sleep_seconds = wanted or present, runtime.sleep_time if runtime else None
    if name.startswith("zero"):
        raise InputError(f"{plan.space} is on ZeroGPU. {ZERO_GPU} Give one with --hardware.")
    plan.hardware = name if name != present else None
    if name == FREE:
        if sleep_minutes:
            raise InputError(f"--sleep-minutes: {FREE} always sleeps after 48 hours, and costs nothing.")
        plan.statements.append(f"Hardware: {FREE}, which is free.")
        return
    offers = {each.name: each for each in plan.api.list_spaces_hardware() if not each.name.startswith("zero")}
    if name not in offers:
        raise InputError(f"--hardware: the Hub offers no {name!r}. {suggest(name, offers)}")
    offer = offers[name]
    plan.sleep_minutes = sleep_minutes or (SLEEP_MINUTES if plan.hardware else None)
    minutes = plan.sleep_minutes or (sleep_seconds or 0) // 60
    hourly = offer.unit_label == "minute"
    price = f"${60 * offer.unit_cost_usd:.2f} an hour" if hourly else f"${offer.unit_cost_usd:g} a {offer.unit_label}"
    until = f"it has been idle for {minutes} minutes, or is paused" if minutes > 0 else "it is paused"
    plan.statements.append(f"Hardware: {name} ({offer.pretty_name}), billed at {price} until {until}.")
    if plan.hardware:
        plan.cautions.append(f"This starts billing {plan.space.partition('/')[0]} at {price}.")


def _plan_access(plan: Deployment, me: str, users: str | None) -> None:
    variables = plan.api.get_space_variables(plan.space) if plan.parent else {}
    listed = _names(variables[USERS].value) if USERS in variables else []
    owner = plan.space.partition("/")[0]
    is_mine = owner.lower() == me.lower()
    wanted = listed if users is None else _names(users)
    if not is_mine and me.lower() not in map(str.lower, wanted):
        wanted = [me, *wanted]  # nobody signs in under an organisation's name
    plan.users = None if wanted == listed else ",".join(wanted)
    plan.statements.append(f"Owners: {', '.join(dict.fromkeys([me, *wanted]))}.")

    given = os.environ.get(SPACE_TOKEN, "").strip()
    if given or not (plan.parent and "HF_TOKEN" in plan.api.get_space_secrets(plan.space)):
        plan.secret, origin = (given, f"the token in {SPACE_TOKEN}") if given else (str(plan.api.token), "your token")
        _check_token(plan.secret, origin)
        plan.statements.append(f"Secret: sends {origin} as the Space's HF_TOKEN, for backups, pushes and pausing.")
    else:
        plan.statements.append("Secret: keeps the Space's HF_TOKEN.")
    backup = variables["GRPO_LAB_BACKUP"].value if "GRPO_LAB_BACKUP" in variables else default_backup_repo(plan.space)
    plan.statements.append(f"Backups: {'off' if backup.lower() == 'off' else f'to the private dataset {backup}'}.")

    others = [name for name in wanted if name.lower() != me.lower() and (plan.secret or name not in listed)]
    if plan.secret and not is_mine:
        others.append(f"whoever can write to {owner}")
    if others:
        plan.cautions.append(
            f"The Space's token can be read by {', '.join(others)}, who can run code there. To send a token with fewer "
            f"rights, put it in {SPACE_TOKEN}."
        )


def _check_token(token: str, origin: str) -> None:
    """A token that expires or cannot write would fail later, with nobody watching."""
    remedy = f"Make a write or fine-grained token in the Hub's settings, and put it in {SPACE_TOKEN}."
    role = connect("A Space", token).whoami().get("auth", {}).get("accessToken", {}).get("role")
    if role == "read" or token.startswith(("hf_oauth_", "hf_jwt_")):
        flaw = "can only read" if role == "read" else "is from a browser's sign-in and expires"
        raise InputError(f"A Space needs a lasting token that can write, and {origin} {flaw}. {remedy}")


def _names(text: str) -> list[str]:
    return [name for name in re.split(r"[,\s]+", text) if name]
