"""Every environment, by the name that `env.name` gives."""

from engine.envs.cern.environment import Cern
from engine.envs.contract import Environment, EnvOptions
from engine.envs.dataset.environment import Dataset
from engine.envs.fs_grpo.environment import FormatSelection
from engine.envs.hosted.openenv_options import OpenEnv
from engine.envs.hosted.python_file import PythonFile
from engine.envs.lifestack.environment import LifeStack
from engine.envs.rhythm.environment import Rhythm
from engine.envs.rookworld.environment import RookWorld

ENVIRONMENTS: dict[str, type[Environment]] = {
    "rhythm": Rhythm,
    "cern": Cern,
    "lifestack": LifeStack,
    "rookworld": RookWorld,
    "fs-grpo": FormatSelection,
    "dataset": Dataset,
    "python": PythonFile,
    "openenv": OpenEnv,
}


def make_environment(options: EnvOptions) -> Environment:
    return ENVIRONMENTS[options.name](options)
