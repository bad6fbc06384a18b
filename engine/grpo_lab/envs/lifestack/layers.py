"""LifeStack's reward layers. A step that gets nowhere costs more than its form can earn, so stalling never pays."""

from grpo_lab.envs.contract import Layer

LAYERS = {
    "format": Layer(0.05, "1 for all five keys with a known action; a half for the action alone."),
    "clean_stop": Layer(0.02, "1 if the reply is the JSON object and nothing else."),
    "valid_target": Layer(0.05, "1 for a real domain or, to execute, an open route."),
    "forecast": Layer(0.1, "How well the stated changes and cost match what happened, from 0 to 1."),
    "milestone": Layer(1.0, "The share of the furthest open route that this step gained."),
    "success": Layer(2.0, "1 for resolving the crisis."),
    "replanning": Layer(0.3, "1, once, for progress after an event has closed a route."),
    "outcome": Layer(0.3, "The change in wellbeing across all six domains."),
    "efficiency": Layer(0.35, "The share of the budget left on success; −1 for a step that gains no milestone."),
    "long_term": Layer(0.3, "The change in wellbeing over five idle steps after the end."),
}
