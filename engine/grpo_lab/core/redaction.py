"""Taking tokens out of text before it is stored or shown. It stops accidents, not code that means to leak one."""

import json
import os
import re

HIDDEN = "[hidden]"
SHORTEST_SECRET = 10  # a shorter value may well be an ordinary word
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)$", re.IGNORECASE)
_HUB_TOKEN = re.compile(r"hf_(?:oauth_|jwt_)?[A-Za-z0-9]{20,}(?:\.?[\w-])*", re.ASCII)
_URL_LOGIN = re.compile(r"(?<=://)[^\s/@'\"]+(?=@)")
_URL_SECRET = re.compile(r"([?&][\w-]{0,30}(?:token|key|secret|password|signature|credential)=)[^\s&'\"]+", re.I)
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def without_tokens(text: str) -> str:
    """Hides the environment's secrets and any Hub token. Nothing else changes, so it suits people's data too."""
    secrets = {os.environ.get(name, "").strip() for name in os.environ if _SECRET_NAME.search(name)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return _HUB_TOKEN.sub(HIDDEN, text)


def holds_token(text: str) -> bool:
    return without_tokens(text) != text


def json_without_tokens(text: str) -> str:
    if not holds_token(text):
        return text
    return _JSON_STRING.sub(lambda string: json.dumps(without_tokens(json.loads(string[0]))), text)


def redact(message: str) -> str:
    """For logs and errors: also hides the login and the keys in any URL."""
    return _URL_SECRET.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, without_tokens(message)))
