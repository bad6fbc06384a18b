"""The Train tab without a browser: the same actions to the same handler, and the HTML that comes back."""

from contextlib import closing, contextmanager
from html.parser import HTMLParser

from grpo_lab.inference.client import Inference
from grpo_lab_ui.web.form.handler import TrainForm
from tests.support.runs import wait_until

WITHOUT_AN_END = ("input", "br", "wbr", "img")


class Elements(HTMLParser):
    """The text and the attributes of each element that has an id."""

    def __init__(self, html):
        super().__init__()
        self.open, self.texts, self.attributes = [], {}, {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        own = dict(attributes)
        if "id" in own:
            assert own["id"] not in self.texts, f"two elements have the id {own['id']}"
            self.texts[own["id"]], self.attributes[own["id"]] = "", own
        if tag not in WITHOUT_AN_END:
            self.open.append(own.get("id"))

    def handle_endtag(self, tag):
        self.open.pop()

    def handle_data(self, data):
        for element in filter(None, self.open):
            self.texts[element] += data


class FormClient:
    def __init__(self, form):
        self.form, self.state, self.started = form, None, []
        self.act("poll")

    def act(self, name, key="", value="", **more):
        answer = self.form.answer({"state": self.state, "action": {"name": name, "key": key, "value": value, **more}})
        self.state, self.is_busy, self.page = answer["state"], answer["busy"], Elements(answer["html"])
        self.started += answer["started"]
        return self

    def fill_in(self, values):
        for key, value in values.items():
            self.act("set", key, value if isinstance(value, bool) else str(value))
            assert not self.text("notice")
        return self

    def wait(self):
        wait_until(lambda: not self.act("poll").is_busy)
        return self

    def start(self):
        """The runs that it made."""
        self.started = []
        self.act("start")
        wait_until(lambda: self.act("poll").started or "Not started" in self.text("refusal"))
        return [self.form.store.get(run_id) for run_id in self.started]

    def text(self, element):
        return " ".join(self.page.texts.get(element, "").split())

    def value(self, key):
        field = f"field-{key.replace('.', '-')}-input"
        return self.page.attributes[field].get("value", self.page.texts[field].removeprefix("\n"))


@contextmanager
def open_form(store):
    with closing(Inference(store)) as inference:
        yield FormClient(TrainForm(store, inference))
