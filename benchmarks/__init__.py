import os
from pathlib import Path

# Children of a benchmark run its modules too, and are started without the working folder on their path.
_ROOT = str(Path(__file__).parents[1])
_SEARCH_PATH = os.environ.get("PYTHONPATH", "").split(os.pathsep)
if _ROOT not in _SEARCH_PATH:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_ROOT, *_SEARCH_PATH]))
