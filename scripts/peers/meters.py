"""The time that each gradient meter adds to a training step: ours, BackPACK's and Opacus's.

Every variant trains the same Lightning module on the same batches, in turns, with no logger. Ours is
all three callbacks. The peers only compute their quantity, and nothing reads it. The timed steps
come after a warm-up, and hold none of our audits (batches 1, 8, 64, 512, …), which cost a few steps each.
"""

import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import backpack
import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import Tensor, nn

from sgdstudy.callbacks import GradientNorm, GradientVariance, Suboptimality

BATCH = 64
ROUNDS = 7


def mlp(inputs: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, 10))


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )


# Name: the network, the shape of a sample, and the steps to time.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int]] = {
    "MLP 64-32-10": (lambda: mlp(64, 32), (64,), 200),
    "MLP 784-128-10": (lambda: mlp(784, 128), (784,), 200),
    "CNN 16-32, 28×28": (cnn, (1, 28, 28), 20),
}


class Plain(lightning.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class BackPack(Plain):
    def __init__(self, network: nn.Module, extension: Any) -> None:
        super().__init__(backpack.extend(network))
        self.extension = extension

    def backward(self, loss: Tensor) -> None:
        with backpack.backpack(self.extension):
            loss.backward()


class Opacus(Plain):
    """Ghost norms from one backward pass: no clipping, no second pass and no noise."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__(GradSampleModuleFastGradientClipping(network, use_ghost_clipping=True))

    def on_after_backward(self) -> None:
        self.network.get_norm_sample()


class Clock(lightning.Callback):
    """From the end of the warm-up to the end of training, so the meters' last flush is included."""

    def __init__(self, warm_up: int) -> None:
        self.warm_up = warm_up

    def on_train_batch_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.global_step == self.warm_up:
            self.start = time.perf_counter()

    def on_train_end(self, *_: Any) -> None:
        self.seconds = time.perf_counter() - self.start


def step_time(module: Plain, batches: list[Any], steps: int, meters: bool = False, logger: Any = False) -> float:
    """Microseconds a step."""
    warm_up = steps // 2
    clock = Clock(warm_up)
    ours = [GradientNorm(), GradientVariance(), Suboptimality(f_star=0.0)] if meters else []
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[*ours, clock],
        logger=logger,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, torch.utils.data.DataLoader((batches * steps)[: warm_up + steps], None, collate_fn=tuple))
    return 1e6 * clock.seconds / steps


def compare(make: Callable[[], nn.Module], shape: tuple[int, ...], steps: int, folder: str) -> dict[str, float]:
    """Each variant's best round, since other load on the machine can only add time."""
    batches = [(torch.randn(BATCH, *shape), torch.randint(10, (BATCH,))) for _ in range(8)]
    variants: dict[str, Callable[[], float]] = {
        "plain": lambda: step_time(Plain(make()), batches, steps),
        "ours": lambda: step_time(Plain(make()), batches, steps, meters=True),
        "logged": lambda: step_time(Plain(make()), batches, steps, True, TensorBoardLogger(folder)),
        "BackPACK Variance": lambda: step_time(BackPack(make(), backpack.extensions.Variance()), batches, steps),
        "BatchL2Grad": lambda: step_time(BackPack(make(), backpack.extensions.BatchL2Grad()), batches, steps),
        "Opacus ghost": lambda: step_time(Opacus(make()), batches, steps),
    }
    rounds = [{name: run() for name, run in variants.items()} for _ in range(ROUNDS)]
    return {name: min(times[name] for times in rounds) for name in variants}


def rows() -> Iterator[dict]:
    """For each network, the plain step and what each meter adds to it, in microseconds."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    for network, arguments in NETWORKS.items():
        with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
            warnings.simplefilter("ignore")
            times = compare(*arguments, folder)
        plain, logged = times.pop("plain"), times.pop("logged")
        added = {name: value - plain for name, value in times.items()}
        cheapest = min(value for name, value in added.items() if name != "ours")
        yield {
            "network": network,
            "plain step, µs": plain,
            **{f"{name}, +µs": value for name, value in added.items()},
            "ours ÷ cheapest peer": added["ours"] / cheapest,
            "TensorBoard, +µs": logged - times["ours"],
        }
