"""A browser's requests to a page, without the browser: any handler can be called, with any values."""

import json
import secrets

import httpx


class PageClient:
    def __init__(self, url, headers=None):
        self.http = httpx.Client(base_url=url, headers=headers, timeout=300, verify=False)  # no TLS: skip its set-up
        self.reload()
        config = self.http.get("config").raise_for_status().json()
        self.components = {each["id"]: each for each in config["components"]}
        self.handlers = [each for each in config["dependencies"] if each["backend_fn"]]

    def reload(self):
        self.session = secrets.token_hex(8)

    def handler(self, name, event):
        """By the name of a component that sets it off."""
        return next(
            handler
            for handler in self.handlers
            if any(self.name(target) == name and kind == event for target, kind in handler["targets"])
        )

    def name(self, component):
        described = self.components.get(component, {"type": "page", "props": {}})
        props = described["props"]
        words = props.get("value") if described["type"] == "button" else props.get("label")
        return words or props.get("elem_id") or described["type"]

    def join(self, handler, values):
        """`values` are by name; the other inputs keep what the page starts with."""
        data = [values.get(self.name(each), self.components[each]["props"].get("value")) for each in handler["inputs"]]
        body = {"fn_index": handler["id"], "data": data, "session_hash": self.session, "simple_format": True}
        return self.http.post("gradio_api/queue/join", json=body)

    def messages(self, handler, values):
        self.join(handler, values).raise_for_status()
        lines = self.http.get("gradio_api/queue/data", params={"session_hash": self.session}).text.splitlines()
        return [json.loads(line.removeprefix("data: ")) for line in lines if line]

    def fire(self, name, event, values):
        """The last value of each output that was given one, by name."""
        handler, shown = self.handler(name, event), {}
        messages = self.messages(handler, values)
        assert [each["success"] for each in messages if each["msg"] == "process_completed"] == [True], messages
        for message in messages:
            for component, value in zip(handler["outputs"], message.get("output", {}).get("data", []), strict=False):
                if not isinstance(value, dict) or "value" in value:
                    shown[self.name(component)] = value["value"] if isinstance(value, dict) else value
        return shown

    def chat(self, run_id, message, values=None):
        who = {"From run": run_id, "Left model": "base", "Right model": "trained", "Reply tokens": 8}
        return self.fire("Send to both", "click", who | {"Message": message} | (values or {}))

    def play(self, run_id, left, values=None):
        self.reload()  # a tab does nothing for a run other than the one that it shows
        who = {"Run": run_id, "From run": run_id, "Left player": left, "Right player": "trained"}
        return self.fire("Step", "click", who | (values or {}))
