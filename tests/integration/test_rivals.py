"""Labels and JSON fields in detail, and rivals from outside the run: few-shot, another model, and one behind a URL."""

import json
import re
import threading
from collections import Counter
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from grpo_lab import api
from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import prompt_text
from grpo_lab.evaluation import api_model, evaluate
from grpo_lab.evaluation.comparison import Comparison
from grpo_lab.evaluation.few_shot import few_shot_for
from grpo_lab.evaluation.held_out import HeldOut
from grpo_lab.evaluation.labels import labels_in
from grpo_lab.evaluation.stored import read_rows
from grpo_lab.hub.card import _evaluation as card_section
from grpo_lab.inference.client import Inference
from grpo_lab.inference.messages import EvaluateRequest
from grpo_lab.models.fast.prefix_tree import common_prefix_length
from grpo_lab.rollouts.collector import scripted_actor
from grpo_lab.runs.store import PublishedRuns, RunStore
from grpo_lab_ui.web.visitors.inference import VisitorInference
from tests.support.runs import copied_into
from tests.support.stand_in_hub import Repo
from tests.support.tiny import dataset_config, save_model, task_of, train_here

KEY = "sk-of-the-rival-0123456789"
RARE = "<b>qzx</b>"


def label(number):
    return RARE if number % 10 == 0 else ["ham", "spam", "Eggs"][number % 3]


def number_in(text):
    return int(re.findall(r"Mail (\d+)", text)[-1])


def mail_config(model, folder, answer=label, layer="exact_match", **changes):
    rows = (json.dumps({"question": f"Mail {n}.", "answer": answer(n)}) for n in range(400))
    (folder / "mail.jsonl").write_text("\n".join(rows))
    settings = {"train__max_steps": 1, "train__eval_steps": 0, "env__test_fraction": 0.25} | changes
    return dataset_config(model, folder / "mail.jsonl", {layer: 1}, **settings)


@pytest.fixture(scope="module")
def mail_run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mail")
    return train_here(RunStore(folder), mail_config(model, folder, eval__greedy=True))


@pytest.fixture
def run(mail_run, store):
    return copied_into(store, mail_run)


@pytest.fixture
def scripted(monkeypatch):
    """Evaluates a run with a script, which takes the mail's number, in the place of its models."""

    def evaluation(run, reply):
        actor = scripted_actor(lambda episode, _: reply(number_in(prompt_text(episode.observe()))))
        monkeypatch.setattr(evaluate._Evaluator, "_actor", lambda *_, **__: actor)
        result = api.evaluate(run, ["eval.episodes=200"])
        return result, [number_in(case.prompt) for case in read_rows(run, result).cases]

    return evaluation


def test_labels_are_read_as_the_layer_reads_them_and_an_ignored_one_is_told(run, scripted, cli, tmp_path):
    def given(n):
        return None if n % 7 == 0 else "ham" if n % 10 == 0 else "Eggs" if n % 11 == 0 else label(n)

    result, numbers = scripted(run, lambda n: f"<think>spam?</think> **{given(n).upper()}**." if given(n) else "Hm")
    pairs = Counter((label(n), given(n) or "") for n in numbers)
    assert {(a, b): count for a, row in result.labels.confusion.items() for b, count in row.items()} == pairs
    f1s = []
    for each in result.labels.classes:
        right, said = pairs[each.name, each.name], sum(given(n) == each.name for n in numbers)
        wanted = sum(label(n) == each.name for n in numbers)
        assert (each.precision, each.recall) == (right / said if said else None, right / wanted)
        f1s.append(2 * right / (said + wanted))
    assert result.policies["trained"].macro_f1 == pytest.approx(sum(f1s) / 4)
    assert result.policies["oracle"].macro_f1 == 1
    assert result.labels.ignored == [RARE] and "ignores rare classes" in result.verdict()

    card = card_section(result)
    assert "Macro-F1" in card and "ignores rare classes" in card and not re.search("qzx|spam|Eggs", card)
    assert RARE in cli("eval", run.id, "--set", "eval.episodes=200")
    page = Path(cli("report", run.id, tmp_path / "out", "--set", "eval.episodes=200").strip()).read_text()
    assert "Confusion matrix" in page and "&lt;b&gt;qzx" in page and RARE not in page


def test_json_gets_a_figure_for_each_field_and_slot_f1(model, store, tmp_path, scripted):
    def answer(n):
        return {"size": n, "qzx": {"city": "Oslo"}, "tags": ["a", "b"]} if n % 2 else {"size": n}

    def reply(n):
        value = {"size": str(n), "qzx": {"city": "Rome"}, "tags": ["b"], "mood": "ok", "none": None}
        return f"Here:\n```json\n{json.dumps(value if n % 2 else answer(n))}\n```"

    run = train_here(store, mail_config(model, tmp_path, answer, "json_match"))
    result, numbers = scripted(run, reply)
    odd, count = sum(n % 2 for n in numbers), len(numbers)
    assert [(each.name, each.wanted, each.given, each.agreed) for each in result.fields.fields] == [
        *sorted([("size", count, count, count), ("tags", 2 * odd, odd, odd)], key=lambda each: -each[1]),
        ("qzx.city", odd, odd, 0),
        ("(fields that no answer has)", 0, odd, 0),
    ]
    f1 = (count + odd) / (count + 3 * odd)
    measured = result.measure.policies["trained"]
    assert result.fields.slots.f1 == pytest.approx(f1) == measured.mean and measured.low < f1 < measured.high
    assert result.verdict().startswith(f"Slot F1 of {f1:.3f} on {count} held-out rows")
    assert "qzx" not in card_section(result)


def test_sets_of_labels_are_counted_label_by_label(model, store, tmp_path, scripted):
    run = train_here(store, mail_config(model, tmp_path, lambda n: ["red", "big"][: 1 + n % 2], "set_match"))
    result, numbers = scripted(run, lambda n: "Big; red")
    big, red = result.labels.classes
    assert (red.f1, big.recall, big.precision) == (1, 1, sum(n % 2 for n in numbers) / len(numbers))


@pytest.mark.parametrize("raw", [False, True])
def test_few_shot_shows_every_label_from_training_rows_in_one_shared_prefix(raw, model, tmp_path):
    instruction = "Sort the mail with care. " * 9
    config = mail_config(model, tmp_path, env__raw_prompt=raw, env__prompt_template=instruction + "\n{question}")
    with closing(task_of(config)) as task:
        held_out = HeldOut(task, config.eval.model_copy(update={"episodes": 200}))
        few_shot = few_shot_for(held_out, labels_in(task), task.encoder, is_local=True)
        prompts = [few_shot.around(each.prompt) for each in held_out.questions]
        ids = [task.encoder.encode_prompt(prompt) for prompt in prompts]
    shown = {number_in(prompt_text(each.prompt)): each.reply for each in few_shot.examples}
    assert all(label(n) == reply for n, reply in shown.items()) and len(set(shown.values())) == 4
    assert not shown.keys() & {number_in(prompt_text(prompt)) for prompt in prompts}
    text = prompt_text(prompts[0])
    assert text.count(instruction) == 1 and f"labels: {RARE}, Eggs, ham, spam" in text
    assert len(shown) > 16 and max(map(len, ids)) + 8 <= 1024 and max(map(len, ids)) - common_prefix_length(ids) < 20


def test_few_shot_and_other_models_are_rivals_and_are_run_once(run, model, hub, tmp_path, monkeypatch):
    other = Path(save_model(tmp_path / "other", hidden_size=32))
    hub.repos["org/other"] = Repo(False, {file.name: file.read_bytes() for file in other.iterdir()})
    rivals = ["few-shot", "base", f"model:{model}", f"model:{other}", "model:org/other", "few-shot:model:org/other"]
    result = api.evaluate(run, ["eval.episodes=4"], against=rivals)
    files = [result.trial_files[name] for name in rivals]
    assert [files.index(file) for file in files] == [0, 1, 1, 3, 3, 5]
    assert re.search(r"“few-shot” has the list of labels and \d+ training examples", result.method())
    assert result.verdict().startswith("“trained”: 0% right on 4 held-out rows, against 0% for “few-shot”.")
    monkeypatch.delattr(HeldOut, "raw_trial")
    assert api.evaluate(run, ["eval.episodes=4"], against=rivals) == result
    with pytest.raises(InputError, match="no folder"):
        api.evaluate(run, against="model:./nowhere")


class Rival(BaseHTTPRequestHandler):
    """The model's name says how it behaves."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.headers["Authorization"], request))
        name, status = request["model"], 200
        reply = label(number_in(request["messages"][-1]["content"]))
        body = {"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]}
        if name == "hangs":
            self.server.over.wait()
            return
        if name == "limits" and len(self.server.calls) == 3:
            status = 429
        elif name == "picky" and (refused := request.keys() & {"max_tokens", "temperature"}):
            status, body = 400, {"error": {"message": "Unsupported.", "param": min(refused)}}
        elif name in ("401", "500"):
            status, body = int(name), {"error": {"message": f"No good: {self.headers['Authorization']}"}}
        elif name == "babbles":
            body = "<html>"
        data = json.dumps(body).encode()
        self.send_response(status)
        for header, value in {"Content-Length": len(data), "Retry-After-Ms": 10}.items():
            self.send_header(header, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv(api_model.KEY_VARIABLE, KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-service")
    with ThreadingHTTPServer(("127.0.0.1", 0), Rival) as server:
        server.calls, server.over = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def test_a_model_behind_a_url_is_a_rival_and_its_key_is_kept_nowhere(run, server, cli):
    rivals = [f"api:limits@{server.url}", f"few-shot:api:picky@{server.url}"]
    printed = cli("eval", run.id, "--json", "--set", "eval.episodes=6", "--against", rivals[0], "--against", rivals[1])
    result = json.loads(printed)
    assert [result["policies"][name]["mean"] for name in rivals] == [1, 1]
    assert "takes no temperature" in result["notes"][0]
    assert {key for key, _ in server.calls} == {f"Bearer {KEY}"}
    first, last = server.calls[0][1], server.calls[-1][1]
    assert (first["temperature"], len(first["messages"])) == (0, 1)
    assert len(last["messages"]) == 66 and "max_completion_tokens" in last
    stored = b"".join(file.read_bytes() for file in run.folder.rglob("*.json"))
    assert KEY not in printed and KEY.encode() not in stored


def test_a_url_that_refuses_fails_or_hangs_says_so_after_one_request(run, server, cli, monkeypatch):
    def error_for(rival, code):
        server.calls.clear()
        said = cli("eval", run.id, "--set", "eval.episodes=6", "--against", f"api:{rival}", code=code)
        assert KEY not in said and "hunter2" not in said and len(server.calls) <= 2  # with one retry
        return said

    assert f"refused the key in {api_model.KEY_VARIABLE}" in error_for(f"401@{server.url}", 2)
    assert "HTTP 500" in error_for(f"500@{server.url}", 1)
    assert "no chat completion" in error_for(f"babbles@{server.url}", 1)
    for faulty in (server.url, f"a@{server.url}?key=hunter2", f"a@{server.url.replace('//', '//me:hunter2@')}"):
        assert "api:NAME@URL" in error_for(faulty, 2)
    monkeypatch.setattr(api_model, "ANSWER_SECONDS", 0.1)
    assert "gave no answer" in error_for(f"hangs@{server.url}", 1)
    assert not list((run.folder / "evaluations").glob("*.json"))


def test_a_visitor_cannot_have_the_key_sent_anywhere(run, store, server):
    visitors = VisitorInference(Inference(store), PublishedRuns(store.home))
    with pytest.raises(InputError, match="Only the owner"):
        visitors.stream(EvaluateRequest(Comparison(run, run.config, against=[f"api:a@{server.url}"])))
    assert not server.calls
