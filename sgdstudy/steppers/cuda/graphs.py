"""One update, captured as a CUDA graph, so that a step costs the host a single launch."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_STEPS = 3


def warm_up(function: Callable[[], object]) -> None:
    """Libraries set themselves up on first use, which must happen on a side stream before capture."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            function()
    torch.cuda.current_stream().wait_stream(stream)


def capture(function: Callable[[], None]) -> Callable[[], None]:
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # Freeing an earlier run's graph in mid-capture would spoil this one.
    try:
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # The default stream is the first GPU's.
            function()
    finally:
        if collecting:
            gc.enable()
    return graph.replay


class StepGraph:
    """The graph finds its rows and step size in device memory, at a cursor that it moves itself."""

    def __init__(
        self,
        update: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        state: list[Tensor],
        rows: Tensor,
        rates: Tensor,
        capacity: int,
    ) -> None:
        """`update` changes `state` in place. `rows` and `rates` are one step's, to warm up with."""
        saved = [tensor.clone() for tensor in state]
        warm_up(lambda: update(rows, rates))
        direction, estimate = update(rows, rates)
        for tensor, before in zip(state, saved, strict=True):
            tensor.copy_(before)

        self.rows, self.rates = rows.new_zeros((capacity, *rows.shape)), rates.new_zeros((capacity, len(rates)))
        self.cursor = rows.new_zeros(1)
        self.estimates = estimate.new_empty((len(estimate), capacity, estimate.shape[1]))
        self.direction = direction

        def step() -> None:
            at = self.cursor
            self.direction, estimate = update(self.rows.index_select(0, at)[0], self.rates.index_select(0, at)[0])
            self.estimates.index_copy_(1, at, estimate[:, None])
            at.add_(1)

        self.launch = capture(step)

    def load(self, rows: Tensor, rates: Tensor) -> None:
        self.rows[: len(rows)] = rows
        self.rates[: len(rates)] = rates
        self.cursor.zero_()

    def step(self) -> Tensor:
        """Make the next update. Its direction is valid until the one after."""
        self.launch()
        return self.direction
