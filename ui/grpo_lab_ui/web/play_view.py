"""One side of Play: what has happened so far, and how it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from grpo_lab.core.messages import Reply
from grpo_lab.envs.contract import Outcome
from grpo_lab.envs.scores import weighted_total
from grpo_lab.inference.messages import Scene
from grpo_lab_ui.web.markup import Html, layer_labels, policy_label, prompt_box, reply_cell, score_cell, table, tag


@dataclass
class Side:
    label: str
    weights: dict[str, float]
    scene: Scene | None = None
    last_prompt: str = ""  # stays in view once the episode is over
    last_images: Sequence[str] = ()
    turns: list[tuple[Reply, Outcome]] = field(default_factory=list)

    @property
    def history(self) -> tuple[Reply, ...]:
        return tuple(reply for reply, _ in self.turns)

    def wants_a_scene(self, acting: bool) -> bool:
        return self.scene is None or (acting and self.scene.prompt is not None)

    def enter(self, scene: Scene) -> None:
        self.scene, self.last_prompt = scene, scene.prompt or self.last_prompt
        self.last_images = self.last_images if scene.prompt is None else scene.images
        if scene.turn:
            self.turns.append(scene.turn)

    def view(self, reveal: bool) -> Html:
        if self.scene is None:
            return Html("")
        rows, total = [], 0.0
        for step, (reply, outcome) in enumerate(self.turns, start=1):
            total += weighted_total(outcome.layers, self.weights)
            action = tag("span", str(outcome.action or "none"), css="reply")
            scores = [score_cell(outcome.layers.get(name)) for name in self.weights]
            rows.append([str(step), reply_cell(reply.text, reply.finished), action, score_cell(total), *scores])
        header = ["#", "Reply", "Parsed", "Return", *layer_labels(list(self.weights))]
        steps = f"{len(rows)} step{'' if len(rows) == 1 else 's'}"
        over = self.scene.prompt is None
        return tag(
            "div",
            tag("p", policy_label(self.label), css="muted"),
            tag("h3", f"{'Final return' if over else 'Return'} {total:.2f} after {steps}"),
            tag("div", Html(self.scene.revealed_picture if reveal else self.scene.picture), css="picture"),
            prompt_box(self.last_prompt, self.last_images),
            tag("div", table(header, rows[::-1]), css="turns") if rows else "",
            css="card",
        )
