"""Fetching a Hub model's files ahead of loading it, so that the wait can be shown."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from huggingface_hub import constants, model_info, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled, RevisionNotFoundError
from tqdm.auto import tqdm

from grpo_lab.core.errors import InputError

FILES = ["*.json", "model*.safetensors", "adapter_model.safetensors", "*.model", "*.txt", "*.jinja"]
ANSWER_SECONDS = 20


class Download(NamedTuple):
    folder: Path
    hub_is_dead: bool  # so the files had to come from the cache

    @property
    def commit(self) -> str:
        return self.folder.name


def download_model(name: str, on_bytes: Callable[[int, int], None], revision: str | None = None) -> Download:
    """A Hub model or adapter. `on_bytes` gets the bytes fetched and the bytes known to be needed so far."""
    fetching = True  # a bar draws itself once more when it is collected, by then in another phase

    class Progress(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs["disable"] = False
            super().__init__(*args, **kwargs)

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            if fetching and self.unit == "B" and self.total:
                on_bytes(int(self.n), int(self.total))
            return True

    is_dead = _hub_is_dead(name)
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=FILES,
            ignore_patterns=["*/*"],
            tqdm_class=Progress,
            local_files_only=is_dead or constants.HF_HUB_OFFLINE,
        )
    except RevisionNotFoundError:
        raise InputError(f"{name} has no revision {revision} on the Hub.") from None
    fetching = False
    return Download(Path(folder), is_dead)


def local_folder(source: str, revision: str | None) -> str:
    """Where a model or an adapter is on this machine, once a worker has downloaded it."""
    if Path(source).is_absolute() or revision is None:
        return source
    return snapshot_download(
        source, revision=revision, allow_patterns=FILES, ignore_patterns=["*/*"], local_files_only=True
    )


def work_offline() -> None:
    """For the rest of this process and its children. Loading would ask about each file, and retry for minutes."""
    constants.HF_HUB_OFFLINE, os.environ["HF_HUB_OFFLINE"] = True, "1"


def _hub_is_dead(name: str) -> bool:
    """The library's own request waits for ever on a silent Hub, and ignores the cache if the Hub hangs up."""
    try:
        with suppress(OfflineModeIsEnabled):
            model_info(name, timeout=ANSWER_SECONDS)
    except HfHubHTTPError as error:
        return error.response.is_server_error
    except httpx.TransportError:
        return True
    return False
