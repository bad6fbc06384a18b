"""Every environment, by the name that `env.name` gives."""

from engine.envs.contract import Environment, EnvOptions
from engine.envs.rhythm.environment import Rhythm

ENVIRONMENTS: dict[str, type[Environment]] = {
    "rhythm": Rhythm,
}


def make_environment(options: EnvOptions) -> Environment:
    return ENVIRONMENTS[options.name](options)
