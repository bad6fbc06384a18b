"""Which token an OpenEnv server is sent. A Space's code can read it, so the Hub token goes to no stranger's."""

import os
import re
from contextlib import suppress
from typing import Any

import httpx
from huggingface_hub import constants, get_token

from grpo_lab.envs.hosted.openenv_options import TOKEN_VARIABLE

HUB_SECONDS = 20
SPACE_URL = re.compile(r"https://([a-z0-9-]+)\.hf\.space(?::443)?(?:/.*)?", re.ASCII | re.IGNORECASE)


def headers_for(url: str) -> dict[str, str]:
    token = os.environ.get(TOKEN_VARIABLE) or _hub_token_for(url)
    return _bearer(token) if token else {}


def _hub_token_for(url: str) -> str | None:
    """Only if the Hub shows this token a private Space that is served at this very host."""
    address, token = SPACE_URL.fullmatch(url), get_token()
    if not (address and token):
        return None
    subdomain = address[1].lower()
    # A subdomain is the owner and the name joined by a dash, and either may have dashes of its own.
    dashes = [place for place, letter in enumerate(subdomain) if letter == "-"]
    ids = [f"{subdomain[:place]}/{subdomain[place + 1 :]}" for place in dashes]
    for path in [f"by-subdomain/{subdomain}", *ids]:
        try:
            space = _space(path, token)
        except httpx.TransportError:
            return None
        if space.get("host") == f"https://{subdomain}.hf.space":
            return token if space.get("private") is True else None
    return None


def _space(path: str, token: str) -> dict[str, Any]:
    """Empty if there is none that the token can see."""
    url = f"{constants.ENDPOINT}/api/spaces/{path}"
    # The Hub redirects an id in the wrong case. httpx drops the token at a redirect to another host.
    response = httpx.get(url, headers=_bearer(token), timeout=HUB_SECONDS, follow_redirects=True)
    with suppress(httpx.HTTPStatusError, ValueError, TypeError):
        return dict(response.raise_for_status().json())
    return {}


def _bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}
