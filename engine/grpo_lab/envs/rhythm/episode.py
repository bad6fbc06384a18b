"""One Rhythm week: prompts out, replies in, layers scored."""

from dataclasses import dataclass

from grpo_lab.core.messages import Prompt, Reply
from grpo_lab.core.seeds import seeded
from grpo_lab.envs.contract import Episode, Outcome
from grpo_lab.envs.play import Control, Move
from grpo_lab.envs.rhythm import prompt
from grpo_lab.envs.rhythm.options import RhythmOptions
from grpo_lab.envs.rhythm.picture import TRAITS, draw
from grpo_lab.envs.rhythm.replies import MIDDLE, Digits, belief_error, parse, write
from grpo_lab.envs.rhythm.world import ACTIONS, DAYS, SLOTS, WEEK, State, advance


@dataclass
class Week(Episode):
    state: State
    options: RhythmOptions
    belief: Digits | None = None

    def __post_init__(self) -> None:
        self._note_columns()

    @property
    def done(self) -> bool:
        return self.state.step >= WEEK

    def observe(self) -> Prompt:
        hint = seeded("hint", self.state.seed, self.state.step).random() < self.options.hint_fraction
        return [{"role": "user", "content": prompt.render(self.state, self.options, hint)}]

    def step(self, reply: Reply) -> Outcome:
        self.belief, action = parse(reply)
        day = self.state.step // len(SLOTS) + 1
        self.state, reward = advance(self.state, action)
        self._note_columns()
        error = belief_error(self.belief, self.state.profile)
        return Outcome(
            layers={
                "format_valid": float(self.belief is not None),
                "action_legal": float(action is not None),
                "env_reward": reward,
                "belief_accuracy": belief_error(MIDDLE, self.state.profile) - error,
            },
            action=write(self.belief, action) if self.belief and action else action,
            facts={"day": day, "action": action, "belief_error": error},
        )

    def picture(self, reveal: bool) -> str:
        return draw(self.state, self.belief, reveal)

    def moves(self) -> list[Move]:
        controls = [
            Control(name, [str(digit), *"0123456789"])
            for name, digit in zip(TRAITS, self.belief or MIDDLE, strict=True)
        ]
        digits = "".join(f"<{name}>" for name in TRAITS)
        return [Move(action, f"{digits} {action}", controls) for action in ACTIONS]

    def _note_columns(self) -> None:
        day, slot = divmod(self.state.step % WEEK, len(SLOTS))
        self.columns = {"day": DAYS[day], "slot": SLOTS[slot], "event": self.state.event or "none"}
