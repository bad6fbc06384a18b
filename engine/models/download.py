"""Fetching a Hub model's files ahead of loading it, so that the wait can be shown."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tqdm.auto import tqdm

FILES = ["*.json", "model*.safetensors", "*.model", "*.txt", "*.jinja"]


def download_model(name: str, on_bytes: Callable[[int, int], None]) -> None:
    """`on_bytes` gets the bytes fetched and the bytes known to be needed so far."""
    if Path(name).is_absolute():
        return

    fetching = True  # a bar draws itself once more when it is collected, by then in another phase

    class Progress(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs["disable"] = False
            super().__init__(*args, **kwargs)

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            if fetching and self.unit == "B" and self.total:
                on_bytes(int(self.n), int(self.total))
            return True

    snapshot_download(name, allow_patterns=FILES, ignore_patterns=["*/*"], tqdm_class=Progress)
    fetching = False
