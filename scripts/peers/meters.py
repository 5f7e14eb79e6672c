"""The time that each gradient meter adds to a training step: ours, BackPACK's and Opacus's.

Every variant trains the same Lightning module on the same batches, in turns, with no logger. Ours is
all three callbacks. The peers only compute their quantity, and nothing reads it. The fastest window
of steps counts, so it holds none of our surveys (steps 0, 64, 512, …), which cost about two steps each.
"""

import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import backpack
import lightning
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import Tensor, nn

from sgdstudy.callbacks import GradientNorm, GradientVariance, Suboptimality

BATCH = 64
VOCABULARY, LENGTH = 2048, 128
ROUNDS = 5


def mlp(inputs: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, 10))


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )


class Block(nn.Module):
    """Built of the layers that the peers know."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.attend(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, width: int = 256, layers: int = 4) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(LENGTH).repeat(len(ids), 1))
        return self.head(self.blocks(x)).flatten(0, 1)


def images(*shape: int) -> tuple[Tensor, Tensor]:
    return torch.randn(BATCH, *shape), torch.randint(10, (BATCH,))


def texts(padded: bool = False) -> tuple[Tensor, Tensor]:
    ids, labels = torch.randint(VOCABULARY, (2, 8, LENGTH))
    lengths = torch.randint(LENGTH // 2 if padded else LENGTH, LENGTH + 1, (8, 1))
    return ids, labels.where(torch.arange(LENGTH) < lengths, -100)


class Case(NamedTuple):
    network: Callable[[], nn.Module]
    batch: Callable[[], tuple[Tensor, Tensor]]
    steps: int
    window: int  # One of 100 steps includes the transfer of the meters' values.
    passes: int = 1
    backpack: bool = True  # It has no LayerNorm.


CASES = {
    "MLP 64-32-10": Case(lambda: mlp(64, 32), lambda: images(64), 600, 100),
    "MLP 784-128-10": Case(lambda: mlp(784, 128), lambda: images(784), 600, 100),
    "CNN 16-32, 28×28": Case(cnn, lambda: images(1, 28, 28), 200, 100),
    "transformer": Case(Transformer, texts, 12, 1, backpack=False),
    "transformer, padded, 4 micro-batches": Case(Transformer, lambda: texts(padded=True), 6, 1, 4, backpack=False),
}


class Plain(lightning.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1].flatten())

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
    """Notes the time after each `window` of steps."""

    def __init__(self, window: int) -> None:
        self.window, self.times = window, {}

    def on_train_batch_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.global_step % self.window == 0:
            self.times.setdefault(trainer.global_step, time.perf_counter())


def step_time(module: Plain, batches: list[Any], case: Case, meters: bool = False, logger: Any = False) -> float:
    """Microseconds a step, in the fastest window. Other load on the machine can only add time."""
    clock = Clock(case.window)
    ours = [GradientNorm(), GradientVariance(), Suboptimality(f_star=0.0)] if meters else []
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=case.passes,
        callbacks=[*ours, clock],
        logger=logger,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, torch.utils.data.DataLoader(batches, None, collate_fn=tuple))
    return 1e6 * min(np.diff([*clock.times.values()])) / case.window


def compare(case: Case, folder: str) -> dict[str, float]:
    """Each variant's best round."""
    make, batches = case.network, [case.batch() for _ in range((case.steps + 1) * case.passes)]
    variants: dict[str, Callable[[], float]] = {
        "plain": lambda: step_time(Plain(make()), batches, case),
        "ours": lambda: step_time(Plain(make()), batches, case, meters=True),
        "logged": lambda: step_time(Plain(make()), batches, case, True, TensorBoardLogger(folder)),
        "Opacus ghost": lambda: step_time(Opacus(make()), batches, case),
    }
    if case.backpack:
        variants |= {
            "BackPACK Variance": lambda: step_time(BackPack(make(), backpack.extensions.Variance()), batches, case),
            "BatchL2Grad": lambda: step_time(BackPack(make(), backpack.extensions.BatchL2Grad()), batches, case),
        }
    rounds = [{name: run() for name, run in variants.items()} for _ in range(ROUNDS)]
    return {name: min(times[name] for times in rounds) for name in variants}


def rows() -> Iterator[dict]:
    """For each network, the plain step and what each meter adds to it, in microseconds."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    for network, case in CASES.items():
        with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
            warnings.simplefilter("ignore")
            times = compare(case, folder)
        plain, logged = times.pop("plain"), times.pop("logged")
        added = {name: value - plain for name, value in times.items()}
        cheapest = min(value for name, value in added.items() if name != "ours")
        yield {
            "network": network,
            "plain step, µs": plain,
            **{f"{name}, +µs": value for name, value in added.items()},
            "ours ÷ cheapest peer": added["ours"] / cheapest,
            "ours ÷ the step": added["ours"] / plain,
            "TensorBoard, +µs": logged - times["ours"],
        }
