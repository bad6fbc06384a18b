"""Who is who on a Space, from the session that Gradio's sign-in keeps in a signed cookie."""

import os
import time
from typing import Any

from gradio.utils import get_space
from starlette.requests import Request

User = dict[str, Any]  # the claims of an OpenID token


def on_a_space() -> bool:
    """By Gradio's own test: wherever that fails, its sign-in is a mock that makes anyone the machine's user."""
    return get_space() is not None


def has_sign_in() -> bool:
    return on_a_space() and "OAUTH_CLIENT_ID" in os.environ


def signed_in_user(request: Request) -> User | None:
    token = request.scope.get("session", {}).get("oauth_info", {})
    return token.get("userinfo") if token.get("expires_at", 0) > time.time() else None


def is_owner(user: User | None) -> bool:
    if user is None:
        return False
    author = os.environ.get("SPACE_AUTHOR_NAME", "").casefold()
    listed = os.environ.get("GRPO_LAB_USERS", "").casefold().replace(",", " ").split()
    if user["preferred_username"].casefold() in (author, *listed):
        return True
    # An organisation cannot sign in. Its admins stand for it, as does the Space's creator while still a member.
    roles = {each["preferred_username"].casefold(): each.get("roleInOrg") for each in user.get("orgs", [])}
    is_creator = user["sub"] == os.environ.get("SPACE_CREATOR_USER_ID")
    return roles.get(author) == "admin" or (is_creator and (author in roles or "orgs" not in user))


def visitor_key(request: Request) -> str:
    """Whose allowance a request uses. Behind the Space's proxy, every connection comes from the same address."""
    address = request.headers.get("x-forwarded-for", request.client.host if request.client else "")
    user = signed_in_user(request)
    return user["sub"] if user else address.partition(",")[0]
