"""One side of Play: what has happened so far, and how it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from grpo_lab.core.messages import Reply, Scores
from grpo_lab.envs.contract import Outcome
from grpo_lab.envs.scores import weighted_total
from grpo_lab.inference.messages import Scene
from grpo_lab_ui.web.markup import Html, join, policy_label, prompt_box, reply_cell, score_cell, table, tag
from grpo_lab_ui.web.reward_parts import RewardParts, signed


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
        return self.scene is None or (acting and not self.is_over)

    def enter(self, scene: Scene) -> None:
        self.scene, self.last_prompt = scene, scene.prompt or self.last_prompt
        self.last_images = self.last_images if scene.prompt is None else scene.images
        if scene.turn:
            self.turns.append(scene.turn)

    @property
    def is_over(self) -> bool:
        return self.scene is not None and self.scene.prompt is None

    def view(self, reveal: bool) -> Html:
        if self.scene is None:
            return Html("")
        sums: Scores = {}
        for _, outcome in self.turns:
            for name, score in outcome.layers.items():
                if score is not None:
                    sums[name] = (sums.get(name) or 0.0) + float(score)
        steps = f"{len(self.turns)} step{'' if len(self.turns) == 1 else 's'}"
        total = score_cell(weighted_total(sums, self.weights))
        picture = self.scene.revealed_picture if reveal else self.scene.picture
        return tag(
            "div",
            tag("p", policy_label(self.label), css="muted"),
            tag("h3", f"{'Final return' if self.is_over else 'Return'} {total} after {steps}"),
            tag("div", RewardParts(self.weights, [sums]).view(sums), css="return") if len(self.turns) > 1 else "",
            tag("div", Html(picture), css="picture") if picture else "",
            prompt_box(self.last_prompt, self.last_images),
            self._turns_view() if self.turns else "",
            css="card",
        )

    def _turns_view(self) -> Html:
        """Newest first."""
        parts = RewardParts(self.weights, [outcome.layers for _, outcome in self.turns])
        rows = []
        for step, (reply, outcome) in enumerate(self.turns, start=1):
            understood = ""
            if outcome.action != reply.text:
                understood = f"Read as: {outcome.action}" if outcome.action else "Not understood"
            what = join(
                reply_cell(reply.text, reply.finished),
                tag("div", understood, css="reply muted") if understood else "",
                parts.view(outcome.layers),
            )
            rows.append([what, str(step), tag("b", signed(weighted_total(outcome.layers, self.weights)))])
        return table(["Reply, and its reward’s weighted parts", "Step", "Reward"], rows[::-1], css="scored turns")
