"""Every environment, by the name that `env.name` gives."""

from grpo_lab.envs.cern.environment import Cern
from grpo_lab.envs.dataset.environment import Dataset
from grpo_lab.envs.fs_grpo.environment import FormatSelection
from grpo_lab.envs.hosted.openenv_options import OpenEnv
from grpo_lab.envs.hosted.python_file import PythonFile
from grpo_lab.envs.lifestack.environment import LifeStack
from grpo_lab.envs.options import EnvOptions
from grpo_lab.envs.registered import RegisteredEnvironment
from grpo_lab.envs.rhythm.environment import Rhythm
from grpo_lab.envs.rookworld.environment import RookWorld

ENVIRONMENTS: dict[str, type[RegisteredEnvironment]] = {
    "rhythm": Rhythm,
    "cern": Cern,
    "lifestack": LifeStack,
    "rookworld": RookWorld,
    "fs-grpo": FormatSelection,
    "dataset": Dataset,
    "python": PythonFile,
    "openenv": OpenEnv,
}


def make_environment(options: EnvOptions) -> RegisteredEnvironment:
    return ENVIRONMENTS[options.name](options)
