"""The real server as a Space, with a stand-in for Hugging Face's sign-in."""

import json
import re
import shutil
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from grpo_lab.config.loading import override, to_toml
from grpo_lab.runs.store import RunStore, is_published, set_published
from grpo_lab_ui.web.access import GUESSES_PER_MINUTE, LAUNCH_ROUTE, PASSWORD_HEADER
from grpo_lab_ui.web.visitors.inference import MAX_PROMPT_CHARACTERS, TURNS_A_MINUTE
from grpo_lab_ui.web.visitors.requests import MAX_BODY_BYTES
from tests.support.browser import go_to, keep_offline, pick, press, serving
from tests.support.page_client import PageClient
from tests.support.stand_in_hub import TOKEN
from tests.support.stand_in_sign_in import StandInSignIn, user

pytestmark = pytest.mark.slow

PASSWORD = "the-space's-password"
LAB = {"preferred_username": "Some-Lab"}
OWNER = user("creator", orgs=[LAB])
IN_THE_LOG = "a line of the worker's log"
FAILING = "def failing(completions, **columns):\n    raise ValueError(__file__)\n"


@pytest.fixture(scope="module")
def space(finished_run, tmp_path_factory):
    """An organisation's Space, with a published run, a private one, and a published one that has code of its own."""
    store, provider = RunStore(tmp_path_factory.mktemp("space")), StandInSignIn()
    for name in ("3-shown", "2-private", "1-coded"):
        shutil.copytree(finished_run.folder, store.folder / name)
        store.get(name).worker_log.write_text(IN_THE_LOG)
    shown, private, coded = store.runs()
    (coded.folder / "own.py").write_text(FAILING)
    own_layer = override(finished_run.config, [f"rewards.{coded.folder / 'own.py'}:failing=1"])
    (coded.folder / "config.toml").write_text(to_toml(own_layer))
    started_from_private = override(finished_run.config, [f"adapter={private.final_adapter}"])
    (shown.folder / "config.toml").write_text(to_toml(started_from_private))
    for run in (shown, coded):
        set_published(run, True)
    variables = provider.environment() | {
        **{"SYSTEM": "spaces", "SPACE_ID": "some-lab/grpo", "SPACE_AUTHOR_NAME": "some-lab"},
        **{"SPACE_CREATOR_USER_ID": OWNER["sub"], "GRPO_LAB_USERS": "Listed, also-listed"},
        **{"GRPO_LAB_HOME": str(store.home), "GRPO_LAB_PASSWORD": PASSWORD, "HF_TOKEN": TOKEN},
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        with serving() as (url, *_):
            patch.undo()
            hidden = [private.id, str(store.home), finished_run.config.model, IN_THE_LOG, TOKEN, PASSWORD]
            yield SimpleNamespace(
                url=url, store=store, provider=provider, shown=shown, private=private, coded=coded, hidden=hidden
            )
    provider.shutdown()


def visitor(space, address="203.0.113.1"):
    return PageClient(f"{space.url}visit/", {"X-Forwarded-For": address})


def status_for(space, headers):
    return httpx.get(f"{space.url}config", headers=headers, timeout=60, verify=False).status_code


def contents(store):
    files = store.folder.glob("*/**/*")  # inside the runs: a Space keeps its own notes beside them, in its own time
    return {file: file.read_bytes() for file in files if file.is_file() and file.suffix != ".lock"}


@pytest.mark.parametrize(
    ("who", "status"),
    [
        (OWNER, 200),
        (user("creator"), 200),  # the provider may not say which organisations
        (user("some-lab"), 200),  # as on a personal Space
        (user("listed"), 200),
        (user("also-listed"), 200),
        (user("admin", orgs=[LAB | {"roleInOrg": "admin"}]), 200),
        (user("member", orgs=[LAB | {"roleInOrg": "read"}]), 401),
        (user("elsewhere", orgs=[{"preferred_username": "other-lab", "roleInOrg": "admin"}]), 401),
        (user("creator", orgs=[]), 401),  # has left the organisation
        (user("list") | {"name": "listed"}, 401),
    ],
)
def test_who_is_an_owner(space, who, status):
    assert status_for(space, space.provider.sign_in(space.url, who)) == status


def test_a_sign_in_counts_only_while_it_lasts_unaltered_and_from_the_apps_own_page(space):
    headers = space.provider.sign_in(space.url, OWNER)
    assert status_for(space, headers | {"Origin": "https://example.com"}) == 401
    assert status_for(space, {"Cookie": headers["Cookie"][:-5]}) == 401
    assert status_for(space, space.provider.sign_in(space.url, OWNER, lifetime=-1)) == 401


def test_a_program_sends_the_password_and_has_few_guesses(space):
    right, wrong = ({PASSWORD_HEADER: each, "X-Forwarded-For": "203.0.113.9"} for each in (PASSWORD, "wrong"))
    assert status_for(space, right) == 200
    assert [status_for(space, wrong) for _ in range(GUESSES_PER_MINUTE + 1)] == [401] * GUESSES_PER_MINUTE + [429]
    assert status_for(space, right) == 429


@pytest.mark.parametrize("who", [None, user("stranger")])
def test_a_visitor_reaches_no_handler_and_no_route_of_the_owners_page(space, who):
    owner = PageClient(space.url, space.provider.sign_in(space.url, OWNER))
    paths = owner.http.get("openapi.json").json()["paths"]
    assert len(owner.handlers) > 60 and {"/gradio_api/upload", "/gradio_api/file={path_or_url}"} <= paths.keys()
    owner.http.headers = space.provider.sign_in(space.url, who) if who else {}  # but in the owner's Gradio session
    later = {"id": 10**6, "inputs": []}  # as gr.render would add
    assert {owner.join(handler, {"Run": space.private.id}).status_code for handler in [*owner.handlers, later]} == {401}

    def reached(prefix):
        return {
            path
            for path, methods in paths.items()
            for method in methods
            if owner.http.request(method, prefix + re.sub(r"{\w+}", "x.y", path)).status_code not in (401, 403)
        }

    del paths["/login/callback"]  # which the sign-in above went through
    assert reached("") == {"/", "/login/huggingface", "/logout", LAUNCH_ROUTE}
    page_files = {"/", "/theme.css", "/favicon.ico", "/assets/{path}", "/static/{path}", "/svelte/{path}", "/config"}
    calls = {f"/gradio_api/{name}" for name in ("info", "app_id", "queue/data")}
    assert reached("/visit") == page_files | calls


def test_no_handler_of_the_visitors_page_tells_or_changes_anything_whatever_it_is_given(space):
    client, before = visitor(space, "203.0.113.2"), contents(space.store)
    texts = {client.name(key) for key, each in client.components.items() if each["type"] in ("dropdown", "textbox")}
    private, told = space.private, client.http.get("").text
    cases = [(space.shown, name) for name in ("start", private.id, f"adapter:{private.final_adapter}")]
    for run, name in [*cases, (private, "start"), (space.coded, "base")]:
        client.reload()
        values = dict.fromkeys(texts, name) | {"Run": run.id, "From run": run.id, "Reply tokens": 2}
        answers = json.dumps([client.messages(handler, values) for handler in client.handlers])
        assert run != private or not re.search("Trained:|Start of GRPO|Did it improve", answers)
        told += answers.replace(name, "").replace(run.id, "")  # what was sent may come back, but nothing more
    assert "Start of GRPO: adapter a local model" in told and "Did it improve" in told
    assert [each for each in space.hidden if each in told] == []
    assert contents(space.store) == before


def test_a_visitor_can_send_and_fetch_no_file(space):
    owner = PageClient(space.url, space.provider.sign_in(space.url, OWNER))
    (path,) = owner.http.post("gradio_api/upload", files={"files": ("mine.csv", b"private rows")}).json()
    assert owner.http.get(f"gradio_api/file={path}").text == "private rows"
    client = visitor(space)
    assert client.http.get(f"gradio_api/file={path}").status_code == 403
    assert client.http.post("gradio_api/upload", files={"files": ("theirs.png", b"x")}).status_code == 403
    send = client.handler("Send to both", "click")
    assert client.join(send, {"Message": {"path": path, "meta": {"_type": "gradio.FileData"}}}).status_code == 403
    assert client.join(send, {"Message": "x" * MAX_BODY_BYTES}).status_code == 413


def test_a_visitor_has_limits_of_length_and_rate_and_cannot_feed_the_owners_code(space):
    client, shown = visitor(space, "203.0.113.3"), space.shown.id
    assert "8,000 characters" in client.chat(shown, "x" * (MAX_PROMPT_CHARACTERS + 1))["chat-problem"]
    assert "2,000 characters" in client.play(shown, "you", {"Your reply (left)": "x" * 2001})["play-problem"]
    assert "cannot type" in client.play(space.coded.id, "you", {"Your reply (left)": "x"})["play-problem"]
    assert "That did not work" in client.play(space.coded.id, "base")["play-problem"]
    assert "not published" in client.chat(space.private.id, "Hi")["chat-problem"]

    eager = visitor(space, "203.0.113.4")
    replies = (eager.chat(shown, "Hi", {"Reply tokens": 1, "Raw text": True}) for _ in range(10 * TURNS_A_MINUTE))
    served = next(count for count, reply in enumerate(replies) if "their share" in reply["chat-problem"])
    assert served >= TURNS_A_MINUTE // 2
    assert client.chat(shown, "Hi")["chat-problem"] == ""


def test_in_a_browser_a_visitor_tries_a_run_and_the_owner_signs_in_and_publishes_another(space, browser):
    page = browser.new_page()
    keep_offline(page, "http://127.0.0.1")
    page.goto(space.url)
    expect(page.locator("#verdict")).to_contain_text("Did it improve?")
    expect(page.locator("[data-key=reward] .point").first).to_be_visible()
    expect(page.get_by_role("tab")).to_have_text(["Results", "Chat", "Play"])
    page.get_by_role("combobox", name="Run", exact=True).click()
    expect(page.get_by_role("option")).to_have_text([re.compile(space.shown.id), re.compile(space.coded.id)])
    go_to(page, "Chat")
    expect(page.get_by_role("combobox", name="Right model")).to_have_value("trained")
    press(page, "Try an environment prompt")
    expect(page.get_by_label("Message")).not_to_have_value("")
    press(page, "Send to both")
    expect(page.locator("#chat-right .text")).not_to_be_empty()
    go_to(page, "Play")
    expect(page.locator("#play-right")).to_contain_text("Trained: GRPO step")
    pick(page, "Left player", "you")
    expect(page.get_by_role("combobox", name="Your move (left)")).to_be_visible()
    page.get_by_label("Your reply (left)").fill("3 7 5 Focused work")
    press(page, "Step")
    expect(page.locator("#play-left tbody")).to_contain_text("375 work")

    space.provider.user, space.provider.lifetime = OWNER, 3600
    page.get_by_role("link", name="Sign in with Hugging Face").click()
    expect(page.get_by_role("heading", name="Try a demo")).to_be_visible()
    go_to(page, "Runs")
    box = page.get_by_label("Show the selected run to visitors")
    expect(box).to_be_checked()
    for wanted in (False, True):
        box.set_checked(wanted)
        expect(page.locator("#runs-table").get_by_text("shown to visitors")).to_have_count(1 + wanted)
        assert is_published(space.shown) == wanted
        assert ("not published" in visitor(space).chat(space.shown.id, "Hi")["chat-problem"]) != wanted
    page.get_by_role("link", name="Sign out").click()
    expect(page.get_by_role("link", name="Sign in with Hugging Face")).to_be_visible()
