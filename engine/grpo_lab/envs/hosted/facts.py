"""An outcome's facts leave the sandbox as bytes, which only it reads. So they can hold a person's own classes."""

import io
import pickle
from types import FunctionType
from typing import Any

from grpo_lab.core.errors import InputError
from grpo_lab.envs.contract import Outcome

SEALED = "sealed"


class Facts:
    def __init__(self) -> None:
        self.unnamed: dict[int, Any] = {}  # lambdas and classes made in a function, which pickle cannot find again

    def seal(self, outcome: Outcome) -> Outcome:
        if not isinstance(outcome, Outcome):
            raise InputError("step() must return Outcome({layer: score}, the parsed action or None).")
        if not outcome.facts:
            return outcome
        buffer = io.BytesIO()
        try:
            _Pickler(buffer, self.unnamed).dump(outcome.facts)
        except Exception as error:
            raise InputError(f"Outcome.facts holds a value that cannot be copied ({error}). Leave it out.") from None
        return Outcome(outcome.layers, outcome.action, {SEALED: buffer.getvalue()})

    def unseal(self, outcome: Outcome) -> Outcome:
        if not outcome.facts:
            return outcome
        return Outcome(outcome.layers, outcome.action, _Unpickler(outcome.facts[SEALED], self.unnamed).load())


class _Pickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO, unnamed: dict[int, Any]) -> None:
        super().__init__(buffer)
        self.unnamed = unnamed

    def persistent_id(self, value: Any) -> int | None:
        if not (isinstance(value, type | FunctionType) and _is_unnamed(value)):
            return None
        self.unnamed[id(value)] = value
        return id(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, unnamed: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.unnamed = unnamed

    def persistent_load(self, key: int) -> Any:
        return self.unnamed[key]


def _is_unnamed(value: type | FunctionType) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return True
    return False
