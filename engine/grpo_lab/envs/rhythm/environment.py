"""Rhythm: balance a life while inferring whose it is."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

from grpo_lab.core.messages import Reply
from grpo_lab.core.seeds import seeded
from grpo_lab.envs.contract import FIRST_SEED, Layer, Outcome, Problem, ScriptedPolicy, Split
from grpo_lab.envs.rhythm import policies
from grpo_lab.envs.rhythm.episode import Week
from grpo_lab.envs.rhythm.options import RhythmOptions
from grpo_lab.envs.rhythm.replies import write
from grpo_lab.envs.rhythm.world import ACTIONS, WEEK, opening_state
from grpo_lab.envs.simulator import Simulator


class Rhythm(Simulator):
    Options = RhythmOptions
    options: RhythmOptions
    description = "Balance one person's week while inferring who they are."
    reply_hint = f"Three digits and an action, like 375 sleep. Actions: {', '.join(ACTIONS)}."
    usual_turns = WEEK

    @property
    def layers(self) -> Mapping[str, Layer]:
        return {
            "format_valid": Layer(0.05, "1 for three digits, one word and nothing else."),
            "action_legal": Layer(0.05, "1 if the reply names exactly one of the ten actions."),
            "env_reward": Layer(1.5, "How much better off the action leaves this person."),
            "belief_accuracy": Layer(3.0, "How much closer the digits are to the hidden traits than 555 is."),
        }

    @property
    def train_size(self) -> int:
        return self.options.train_episodes * self.options.states_per_episode

    def problem(self, split: Split, index: int) -> Problem:
        """A state part-way through a week of mixed play. Each held-out state has a week of its own."""
        draw, number = divmod(index, self.options.train_episodes) if split == "train" else (0, index)
        seed = FIRST_SEED[split] + number
        rng = seeded("mixed play", seed)
        depth = rng.sample(range(WEEK), WEEK)[draw]
        skill = rng.uniform(0.1, 0.9)
        week, history = self.reset(seed), []
        for _ in range(depth):
            policy = policies.heuristic if rng.random() < skill else policies.random
            history.append(Reply(policy(week, rng)))
            week.step(history[-1])
        return Problem(seed, tuple(history))

    def reset(self, seed: int) -> Week:
        mode = self.options.profile_mode
        if mode == "unseen" and seed < FIRST_SEED["validation"]:
            mode = "continuous"
        return Week(opening_state(seed, mode), self.options)

    def scripted_policies(self) -> Mapping[str, ScriptedPolicy]:
        return policies.POLICIES

    def constant_replies(self, problems: Sequence[Problem]) -> Sequence[str]:
        # Belief and action are scored apart, and so is each digit: only the actions need trying.
        profiles = [self.reset(problem.seed).state.profile for problem in problems]
        belief = []
        for traits in zip(*profiles, strict=True):
            errors = {}
            for digit in range(10):
                errors[digit] = sum(abs(digit / 10 - trait) for trait in traits)
            belief.append(min(errors, key=errors.__getitem__))
        return [write(tuple(belief), action) for action in ACTIONS]

    def figures(self, outcomes: Sequence[Outcome]) -> Mapping[str, float]:
        facts = [outcome.facts for outcome in outcomes]
        actions = Counter(fact["action"] for fact in facts)
        shares = [count / len(facts) for count in actions.values()]
        figures = {"action_entropy_bits": sum(share * math.log2(1 / share) for share in shares)}
        for day in sorted({fact["day"] for fact in facts}):
            figures[f"belief_error/day_{day}"] = fmean(fact["belief_error"] for fact in facts if fact["day"] == day)
        return figures
