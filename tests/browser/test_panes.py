"""Monitor, Chat, Play, Publish and Runs in Chromium, on one server behind a password."""

import re
import shutil
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from grpo_lab.config.loading import override, to_toml
from grpo_lab.runs.store import RunStore
from grpo_lab.runs.sweeps import sweep
from grpo_lab_ui.web.access import GUESSES_PER_MINUTE
from tests.support.browser import go_to, open_page, pick, press, serving, unfold
from tests.support.stand_in_hub import TOKEN, Repo
from tests.support.tiny import tiny_config, train_here

PASSWORD = "open sesame"


@pytest.fixture(scope="module")
def lab(browser, finished_run, model, tmp_path_factory):
    store = RunStore(tmp_path_factory.mktemp("panes"))
    for name in ("first", "second", "doomed"):
        shutil.copytree(finished_run.folder, store.folder / name)
    changes = ["sampling.temperature=0.5", 'sampling.stop_strings=[" "]', "default_checkpoint=recommended"]
    (store.folder / "second" / "config.toml").write_text(to_toml(override(finished_run.config, changes)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRPO_LAB_HOME", str(store.home))
        patch.setenv("GRPO_LAB_PASSWORD", PASSWORD)
        with serving("--host", "127.0.0.2") as (url, *_):
            patch.undo()
            page = open_page(browser, url)
            sign_in(page, PASSWORD)
            expect(page.locator("#run input")).not_to_have_value("")
            yield SimpleNamespace(page=page, store=store, url=url)


def sign_in(page, password):
    page.get_by_label("Password").fill(password)
    press(page, "Sign in")


def show(page, run_id, tab):
    pick(page, "Run", re.compile(f"{run_id}$"))
    go_to(page, tab)


def never_started(store, configs):
    """The server's queue would train them, so they are made elsewhere and stopped first."""
    runs = RunStore(store.home / "elsewhere").create_all(configs)
    for run in runs:
        run.stop()
        shutil.move(run.folder, store.folder)
    return [run.id for run in runs]


def scrolls_sideways(page):
    return page.evaluate(
        """[document.documentElement, ...document.querySelectorAll('.lab-table')]
           .some((each) => each.scrollWidth > each.clientWidth + 1)"""
    )


def test_a_conversation_and_its_settings_go_with_their_run_and_checkpoint(lab):
    page, right = lab.page, lab.page.locator("#chat-right")
    show(page, "first", "Chat")
    expect(page.get_by_role("combobox", name="Right model")).to_have_value("trained")
    page.get_by_label("Raw text").check()
    for move_on in (lambda: pick(page, "Right model", "step 2"), lambda: show(page, "second", "Chat")):
        page.get_by_label("Message").fill("Hello")
        press(page, "Send to both")
        expect(right.locator(".text")).to_be_attached()
        move_on()
        expect(right).to_contain_text("Send a message")
    expect(page.get_by_role("combobox", name="Right model")).to_have_value("recommended")
    expect(page.get_by_label("Raw text")).not_to_be_checked()

    press(page, "Try an environment prompt")
    expect(page.get_by_label("Message")).not_to_have_value("")
    press(page, "Send to both")
    expect(right.locator(".text")).to_have_text(re.compile(r"^\S+ \S*$"))  # the run stops at its first space
    expect(right.locator(".user")).to_have_count(1)


def test_a_rollout_filter_goes_with_its_run_and_refuses_what_is_not_there(lab):
    page, groups = lab.page, lab.page.locator("#groups")
    show(page, "first", "Monitor")
    expect(page.locator("#samples .sample > p")).to_contain_text(["Step 1", "Step 2", "Step 4"])
    page.get_by_label("Containing").fill("Lately")
    pick(page, "In prompt or reply", "reply")
    expect(groups).to_contain_text("0 of 2 groups")
    page.get_by_role("combobox", name="Score").fill("env_rewrad")
    page.keyboard.press("Enter")
    expect(groups).to_contain_text("no layer 'env_rewrad'")
    pick(page, "Score", "env_reward")
    page.get_by_label("At least").fill("99")
    page.get_by_label("Step", exact=True).fill("0")
    expect(groups).to_contain_text("no step 0")
    press(page, "Export this step’s matches as JSONL")
    expect(page.locator(".toast-body")).to_contain_text("no step 0")
    show(page, "second", "Monitor")
    expect(groups).to_contain_text("Step 4: 2 of 2 groups")
    expect(page.get_by_label("At least")).to_have_value("")


def test_consent_and_outcome_are_for_one_checkpoint_in_one_repository(lab, hub):
    page, outcome = lab.page, lab.page.locator("#publish-outcome")
    other = hub.repos["tester/other"] = Repo(True, {"README.md": b"Mine"})
    hub.repos["tester/grpo-first"] = Repo(True, {"README.md": b"Mine"})
    show(page, "first", "Publish")
    expect(page.get_by_label("Repository")).to_have_value("grpo-first")
    page.get_by_label("Hugging Face token").fill(TOKEN)
    press(page, "Push to the Hub")
    expect(outcome).to_contain_text("tester/grpo-first already holds")
    page.get_by_label("Repository").fill("other")
    expect(page.get_by_role("button", name="Replace what")).to_be_hidden()
    page.get_by_label("Private").uncheck()
    press(page, "Push to the Hub")
    expect(outcome).to_contain_text("makes it public")
    assert other.private and not other.commits
    press(page, "Replace what other holds")
    expect(outcome).to_contain_text("which is public: GRPO step 4")
    assert not other.private

    pick(page, "Checkpoint", "step 2")
    expect(outcome).to_have_text("")
    press(page, "Push to the Hub")
    expect(outcome).to_contain_text("already holds GRPO step 4")
    show(page, "second", "Publish")
    expect(page.get_by_label("Repository")).to_have_value("grpo-second")
    expect(page.get_by_label("Private")).to_be_checked()
    expect(outcome).to_have_text("")
    assert len(other.commits) == 1


def test_a_run_that_is_deleted_elsewhere_leaves_the_page(lab):
    show(lab.page, "doomed", "Publish")
    expect(lab.page.locator("#publish-summary")).to_contain_text("doomed, after")
    lab.store.delete(lab.store.get("doomed"))
    expect(lab.page.locator("#run input")).not_to_have_value("doomed")
    expect(lab.page.locator("#publish-summary")).not_to_contain_text("doomed")


def test_the_second_player_is_offered_their_own_moves_and_can_type_one(lab, model, stockfish):
    page, config = lab.page, tiny_config(model, env__name="rookworld", env__depth=2)
    show(page, *never_started(lab.store, {"chess": config}), "Play")
    expect(page.locator("#play-right")).to_contain_text("Scripted: heuristic")
    pick(page, "Right player", "you")
    page.get_by_label("Play each other").check()
    expect(page.locator("#play-right .prompt")).to_contain_text("RNBQKBNR w KQkq - 0 1")
    reply = page.get_by_label("Your reply (right)")
    expect(reply).to_be_hidden()
    press(page, "Step")
    reply.fill("g1f3")
    press(page, "Play it")
    expect(page.locator("#play-problem")).to_contain_text("“g1f3” is not a legal move")
    expect(reply).to_have_value("g1f3")
    reply.fill("g8f6")
    press(page, "Play to the end")
    expect(page.locator("#play-left tbody tr")).to_have_count(2)
    expect(page.locator("#play-right tbody tr")).to_have_text([re.compile("Read as: Nf6(?! .at random)")])


def test_on_a_phone_the_parts_of_a_reward_add_up_to_it_with_no_sideways_scrolling(lab, model):
    page = lab.page
    show(page, *never_started(lab.store, {"life": tiny_config(model, env__name="lifestack")}), "Play")
    expect(page.locator("#play-right")).to_contain_text("Scripted: heuristic")
    page.set_viewport_size({"width": 390, "height": 800})
    press(page, "Step")
    row = page.locator("#play-right tbody tr")
    expect(row).to_have_count(1)
    *parts, total = map(float, row.locator("b").all_inner_texts())
    assert len(parts) > 2 and sum(parts) == pytest.approx(total, abs=0.005 * (len(parts) + 1))
    assert not scrolls_sideways(page)
    page.set_viewport_size({"width": 1280, "height": 900})


def test_a_sweep_is_listed_and_overlaid_in_its_order(lab, model):
    page, names = lab.page, [f"seed={seed}" for seed in (3, 1, 4, 2)]
    ids = never_started(lab.store, sweep(tiny_config(model), ["seed=3,1,4,2"]))
    show(page, ids[2], "Runs")
    expect(page.locator("#differences th")).to_have_text(["Setting", *names])
    expect(page.locator("#runs-table td:first-child strong", has_text="seed=")).to_have_text(names)


def test_a_supervised_run_is_shown_as_one_and_can_be_given_grpo(lab, rhythm_model):
    page, settings = lab.page, {"warm_start.steps": 4, "warm_start.eval_steps": 2, "eval.validation_episodes": 2}
    config = tiny_config(rhythm_model, train__max_steps=0, train__eval_steps=0, **settings)
    trained = train_here(RunStore(lab.store.home / "elsewhere"), config)
    shutil.move(trained.folder, lab.store.folder)
    show(page, trained.id, "Publish")
    expect(page.locator("#publish-summary")).to_contain_text(re.compile("4 supervised steps.*the supervised model"))
    go_to(page, "Monitor")
    expect(page.locator("#charts [data-key=warm_start] .legendtext")).to_have_text(["training", "validation"])
    expect(page.locator("#groups")).to_be_hidden()
    unfold(page, "Train it further")
    page.get_by_label("How much more GRPO").fill("2")
    press(page, "Train more")
    expect(page.locator("#status")).to_contain_text(re.compile("finished.*4 supervised and 2 GRPO steps"))
    expect(page.locator("#groups")).to_contain_text("Step 2")


def test_the_owner_signs_out_and_is_told_of_a_lockout_as_one(lab):
    """Last, as it uses up this minute's attempts."""
    page = lab.page
    page.get_by_role("link", name="Sign out").click()
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("is wrong")
    assert page.request.get(f"{lab.url}config").status == 401
    for _ in range(2 * GUESSES_PER_MINUTE):
        page.request.post(f"{lab.url}login", form={"username": "owner", "password": "wrong"})
    sign_in(page, PASSWORD)
    expect(page.get_by_role("alert")).to_contain_text("too many attempts")
