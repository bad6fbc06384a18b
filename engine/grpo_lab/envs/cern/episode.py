"""One search: prompts out, actions in, layers scored."""

from dataclasses import dataclass
from typing import Any

from grpo_lab.core.messages import Prompt, Reply
from grpo_lab.envs.cern import notebook
from grpo_lab.envs.cern.actions import ACTIONS, CONCLUSIONS, Action, Range, parse
from grpo_lab.envs.cern.lab import BUDGET, MAX_STEPS, Lab, perform
from grpo_lab.envs.cern.picture import draw
from grpo_lab.envs.cern.scoring import UNPROVEN, judge
from grpo_lab.envs.contract import Episode, Outcome
from grpo_lab.envs.play import Control, Move


@dataclass
class Search(Episode):
    lab: Lab
    detailed: bool
    conclusion: Action | None = None

    @property
    def done(self) -> bool:
        return self.conclusion is not None or self.lab.step >= MAX_STEPS

    def observe(self) -> Prompt:
        return [{"role": "user", "content": notebook.render(notebook.read(self.lab), self.detailed)}]

    def step(self, reply: Reply) -> Outcome:
        action, before = parse(reply.text) if reply.finished else None, self.lab
        layers: dict[str, float | None] = {"format": float(action is not None)}
        layers |= dict.fromkeys(("progress", "discovery", "calibration", "budget"), 0.0)
        facts: dict[str, Any] = {"exists": before.world.particle is not None}
        if action and action.name in CONCLUSIONS:
            self.conclusion, judged = action, judge(before, action)
            layers["discovery"] = judged.discovery
            layers["calibration"] = -((action.values["confidence"] - judged.is_true) ** 2)
            layers["budget"] = judged.is_right * before.credits / BUDGET
            facts |= {"ending": action.name, **judged._asdict()}
        else:
            self.lab = perform(before, action)
            layers["progress"] = -1.0 if self.lab.refusal else float(len(self.lab.reached) > len(before.reached))
            if self.done:
                layers["discovery"], facts["ending"] = UNPROVEN, "timeout"
        return Outcome(layers, action and " ".join(map(str, [action.name, *action.values.values()])), facts)

    def picture(self, reveal: bool) -> str:
        return draw(self.lab, self.conclusion, reveal)

    def moves(self) -> list[Move]:
        book = notebook.read(self.lab)
        scan = book.scans.get(book.channel)
        mass = scan.mass if scan else sum(book.masses) // 2
        suggested: dict[str, list[Any]] = {
            "mass": [book.fit[0] if book.fit else mass],
            "luminosity": [100, 50, 150, 200],
            "confidence": [0.9, 0.5, 0.7, 0.99],
            "channel": [book.channel or book.hinted[0], *book.hinted],
            "spin": [book.spin[0]] if book.spin else [],
        }
        moves = []
        for name, kind in ACTIONS.items():
            controls, fields = [], [f'"action": "{name}"']
            for key, allowed in kind.parameters.items():
                choices = [*suggested.get(key, []), *([] if isinstance(allowed, Range) else allowed)]
                controls.append(Control(key, [str(choice) for choice in choices]))
                fields.append(f'"{key}": "<{key}>"' if isinstance(choices[0], str) else f'"{key}": <{key}>')
            missing = [need for need in kind.needs if need not in book.done]
            label = name
            if missing:
                label += f" (needs {missing[0]})"
            elif name in book.done:
                label += " (done)"
            moves.append(Move(label.replace("_", " "), f"{{{', '.join(fields)}}}", controls))
        return moves
