"""Fetching a Hub model's files ahead of loading it, so that the wait can be shown."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import constants, model_info, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from tqdm.auto import tqdm

FILES = ["*.json", "model*.safetensors", "*.model", "*.txt", "*.jinja"]
ANSWER_SECONDS = 20


def download_model(name: str, on_bytes: Callable[[int, int], None]) -> bool:
    """`on_bytes` gets the bytes fetched and the bytes known to be needed so far.

    Returns whether the Hub is dead, so that the model had to come from the cache.
    """
    if Path(name).is_absolute():
        return False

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
    snapshot_download(
        name, allow_patterns=FILES, ignore_patterns=["*/*"], tqdm_class=Progress, local_files_only=is_dead
    )
    fetching = False
    return is_dead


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
