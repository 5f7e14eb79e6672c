"""Split the gradient's variance among a module's top-level submodules."""

from collections.abc import Sequence

from torch import Tensor, nn

from sgdstudy.per_sample import SampleNorms
from sgdstudy.probe.sums import SampleSums, norm_sq

PREFIX = "variance_in/"


def top_level(module: nn.Module, trained: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    """The trained parameters by submodule. One that holds them all is opened, and tied weights count once."""
    wanted = set(trained)
    paths = {parameter: name.split(".") for name, parameter in module.named_parameters() if parameter in wanted}
    depth = 1
    while len({tuple(path[:depth]) for path in paths.values()}) == 1 and all(
        len(p) > depth + 1 for p in paths.values()
    ):
        depth += 1
    parts: dict[str, list[Tensor]] = {}
    for parameter, path in paths.items():
        parts.setdefault(PREFIX + ".".join(path[:depth]), []).append(parameter)
    return parts


def from_samples(meter: SampleNorms, parts: dict[str, list[Tensor]], gain: float | Tensor) -> dict[str, Tensor]:
    """Each part's V̂, from the micro-batch that `meter` has recorded."""
    used, size = set(meter.terms()), meter.layout.batch_size
    reached = {name: own for name, own in parts.items() if size > 1 and used.intersection(own)}
    return {name: SampleSums.of(meter, own, gain).scatter() / (size - 1) for name, own in reached.items()}


def from_difference(difference: Tensor, parts: dict[str, list[Tensor]], trained: Sequence[Tensor]) -> dict[str, Tensor]:
    """Each part's ‖g − g′‖²."""
    pieces = dict(zip(trained, difference.split([p.numel() * (1 + p.is_complex()) for p in trained]), strict=True))
    return {name: sum(norm_sq(pieces[p]) for p in own) for name, own in parts.items()}  # type: ignore[misc]
