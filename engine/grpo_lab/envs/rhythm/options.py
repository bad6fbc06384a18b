from typing import Literal

from grpo_lab.core.settings import setting
from grpo_lab.envs.options import EnvOptions
from grpo_lab.envs.rhythm.world import WEEK


class RhythmOptions(EnvOptions):
    profile_mode: Literal["continuous", "personas", "unseen"] = setting(
        "continuous",
        "People",
        "Any mix of traits; three fixed personas; or train on any mix and test on a kind never trained on.",
    )
    detailed: bool = setting(
        False, "Detailed prompt", "Add the rulebook and exact numbers. Small models learn faster without."
    )
    evidence: Literal["actions", "tally"] = setting(
        "actions",
        "Evidence of traits",
        "How each recent action went, or a three-word tally of the whole week, which a small model can learn to use.",
    )
    recent_actions: int = setting(3, "Recent actions shown", "Each is evidence of who the person is.", ge=1, le=WEEK)
    hint_fraction: float = setting(0.0, "Hint fraction", "The share of prompts that show the profile.", ge=0, le=1)
    train_episodes: int = setting(
        300, "Training weeks", "Weeks of a mixed policy that the training states come from.", ge=1, le=100_000
    )
    states_per_episode: int = setting(10, "States a week", "Training states taken from each week.", ge=1, le=WEEK)
