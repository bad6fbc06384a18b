"""One Rhythm week: prompts out, replies in, layers scored."""

from dataclasses import dataclass

from engine.envs.contract import Episode, Outcome, Prompt, Reply
from engine.envs.rhythm import prompt
from engine.envs.rhythm.options import RhythmOptions
from engine.envs.rhythm.picture import draw
from engine.envs.rhythm.replies import MIDDLE, Digits, belief_error, parse, write
from engine.envs.rhythm.world import SLOTS, WEEK, State, advance
from engine.seeds import seeded


@dataclass
class Week(Episode):
    state: State
    options: RhythmOptions
    belief: Digits | None = None

    @property
    def done(self) -> bool:
        return self.state.step >= WEEK

    def observe(self) -> Prompt:
        hint = seeded("hint", self.state.seed, self.state.step).random() < self.options.hint_fraction
        text = prompt.render(
            self.state, detailed=self.options.detailed, recent_actions=self.options.recent_actions, hint=hint
        )
        return [{"role": "user", "content": text}]

    def step(self, reply: Reply) -> Outcome:
        self.belief, action = parse(reply)
        day = self.state.step // len(SLOTS) + 1
        self.state, reward = advance(self.state, action)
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
