"""What an export says of itself, in a file beside its weights."""

from pydantic import BaseModel

MANIFEST_FILE = "grpo_lab_export.json"
TOLERANCE = 0.1  # of what training changed
ARITHMETIC_NOISE = 1e-3  # between two fp32 implementations of one model


class Fidelity(BaseModel, frozen=True):
    """Largest differences from the trained policy's logits, over a prompt and a reply."""

    tokens: int
    logit_error: float  # of the reloaded export
    training_effect: float  # of the model that GRPO began from or, for that model itself, of the base

    @property
    def is_faithful(self) -> bool:
        return self.logit_error <= max(TOLERANCE * self.training_effect, ARITHMETIC_NOISE)

    def __str__(self) -> str:
        return (
            f"its largest logit error against the trained policy is {self.logit_error:.2g} over {self.tokens} tokens, "
            f"where training moved logits by up to {self.training_effect:.2g}"
        )


class Manifest(BaseModel, frozen=True):
    run: str
    step: int
    merged: bool
    dtype: str
    fidelity: Fidelity
    too_coarse: dict[str, float | None] = {}  # smaller types that were tried, with their errors; None for an overflow

    def summary(self) -> str:
        reloaded = f"Reloaded with plain transformers{'' if self.merged else ' and PEFT'}, {self.fidelity}."
        if not self.merged:
            return reloaded
        tried = " and ".join(
            f"{name} (an overflow)" if error is None else f"{name} (an error of {error:.2g})"
            for name, error in self.too_coarse.items()
        )
        why = f", as {tried} would lose too much of the training" if tried else ""
        return f"{reloaded} The weights are in {self.dtype}{why}."
