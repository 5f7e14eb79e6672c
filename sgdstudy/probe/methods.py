"""The ways to estimate the gradient's variance, in the words that `method` and the report use."""

from typing import NamedTuple

SAMPLES = "per-sample gradients"
SCATTER = "the scatter of the micro-batches' or processes' gradients"
SIGNS = "random signs in a second backward pass"
CONSECUTIVE = "consecutive gradients"
NONE = "none"


class Method(NamedTuple):
    name: str
    because: str = ""  # Why it is not exact per-sample gradients.
    approximate: bool = False

    def __str__(self) -> str:
        return self.name + " (approximate)" * self.approximate + (f", because {self.because}" if self.because else "")
