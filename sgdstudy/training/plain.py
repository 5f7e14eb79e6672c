"""One seed in an ordinary Lightning module, one optimiser step for each SGD step."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from sgdstudy.errors import InputError
from sgdstudy.problems.network import trainable
from sgdstudy.steppers.groups import on_host
from sgdstudy.training.module import StudyModule
from sgdstudy.training.plain_watcher import PlainFollower
from sgdstudy.training.study import Study


class Batches:
    """The study's batches. Accumulation and DDP split each one, so `batch` is always an update's size."""

    def __init__(self, study: Study, start: int, parts: int, world: int, rank: int) -> None:
        self.study, self.start, self.parts, self.world, self.rank = study, start, parts, world, rank
        if len(odd := study.plan.batch[study.plan.batch % (parts * world) > 0]):
            raise InputError(
                f"A batch of {odd[0]} does not split over {parts} accumulated parts on {world} devices. "
                f"Use a multiple of {parts * world}."
            )

    def __len__(self) -> int:
        return (self.study.steps - self.start) * self.parts

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        plan = self.study.plan
        key = plan.sampler.keys(range(1))
        for step in range(self.start, plan.steps):
            for rows in plan.rows(key, step, step + 1).view(self.world, self.parts, -1)[self.rank]:
                yield self.study.problem.batch_tensors(rows, self.study.dtype)


class PlainModule(StudyModule):
    """`Trainer(max_epochs=1).fit(PlainModule(Study(problem, schedule, loop="plain")))` runs the study."""

    def __init__(self, study: Study, checkpoint: dict[str, Any] | None = None) -> None:
        super().__init__(study, checkpoint)
        self.network = study.problem.as_module().to(study.dtype)
        self.resumed: Any = checkpoint["groups"][0] if checkpoint else None
        if self.resumed:
            torch.nn.utils.vector_to_parameters(self.resumed["theta"][0].clone(), trainable(self.network))
        self.total = self.resumed["total"] if self.resumed else torch.zeros(1, study.problem.size, dtype=torch.float64)
        self.follower: PlainFollower | None = None

    def setup(self, stage: str) -> None:
        if self.supervisor:  # In a Trainer of the user's own, the meters bring a monitor as for any module.
            self.follower = PlainFollower().join(self.trainer)

    def weights(self) -> Tensor:
        """θ as [1, parameters]."""
        return parameters_to_vector(trainable(self.network)).detach()[None].to(self.study.dtype)

    def group_states(self) -> list[Any]:
        optimizer = self.trainer.optimizers[0].state_dict() if self.follower else self.resumed["optimizer"]
        return [copy.deepcopy(on_host({"theta": self.weights(), "total": self.total, "optimizer": optimizer}))]

    def release(self) -> None:
        self.follower = None

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def training_step(self, batch: tuple[Tensor, Tensor], _: int) -> Tensor:
        (x, y), problem = batch, self.study.problem
        loss = problem.summed_loss(self(x), y) / len(y)
        if problem.l2:
            loss = loss + problem.l2 / 2 * sum(p.square().sum() for p in trainable(self.network))
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = self.study.optimizer.make(trainable(self.network), 1.0)
        if self.resumed:
            optimizer.load_state_dict(self.resumed["optimizer"])
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] = 1.0
        lr = self.study.plan.lr[min(self.start, self.study.steps - 1) :]
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(lr[min(step, len(lr) - 1)]))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train_dataloader(self) -> Batches:
        trainer = self.trainer
        return Batches(self.study, self.start, trainer.accumulate_grad_batches, trainer.world_size, trainer.global_rank)
