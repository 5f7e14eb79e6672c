"""One seed in an ordinary Lightning module, one optimiser step for each SGD step."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from sgdstudy.callbacks.probe import Probe, Update
from sgdstudy.errors import InputError
from sgdstudy.per_sample.gradients import flatten
from sgdstudy.problems.network import trainable
from sgdstudy.steppers.base import Chunk, Stepper
from sgdstudy.steppers.plan import CHECKPOINT
from sgdstudy.steppers.team import Team, on_host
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


class PlainModule(LightningModule):
    """`Trainer(max_epochs=1).fit(PlainModule(Study(problem, schedule, loop="plain")))` runs the study."""

    def __init__(self, study: Study, checkpoint: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.study, self.start = study, checkpoint["step"] if checkpoint else 0
        self.network = study.problem.as_module().to(study.dtype)
        self.resumed = checkpoint["groups"][0] if checkpoint else None
        if self.resumed:
            torch.nn.utils.vector_to_parameters(self.resumed["theta"][0].clone(), trainable(self.network))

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


class Follower(Stepper):
    """A stepper whose updates Lightning has already made, so that they are measured like any others."""

    def __init__(self, study: Study) -> None:
        super().__init__(study.problem.to(study.device, study.dtype), study.plan, range(1))
        self.seen: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

    def see(self, step: int, update: Update, theta: Tensor, gradient: Tensor) -> None:
        theta, gradient = theta[None].to(self.theta), gradient[None].to(self.theta)
        scatter = update.variance_estimate * (update.batch - 1) / update.batch
        estimates = [each.to(self.theta) for each in (update.batch_loss, update.batch_grad_norm_sq, scatter)]
        if self.problem.convex:
            gap = self.problem.moments(theta, self.plan.rows(self.keys, step, step + 1)[0]).gap
            estimates += [] if gap is None else [gap[0]]
        kept = (theta, gradient, self.total) if self.plan.keep[step] else (theta[:0],) * 3
        self.seen.append((torch.stack(estimates), *kept))
        self.total = self.total + theta

    def step(self, start: int, stop: int) -> Chunk:
        taken, self.seen = self.seen[: stop - start], self.seen[stop - start :]
        estimates, iterates, directions, totals = zip(*taken, strict=True)
        checkpoints = [totals[t] for t in np.flatnonzero(self.plan.keep[start:stop] == CHECKPOINT)]
        kept = (torch.cat([self.theta[:0], *each])[:, None] for each in (iterates, directions, checkpoints))
        return Chunk(torch.stack(estimates, 1)[..., None], *kept)

    def heading_sq(self, chunk: Chunk) -> None:
        return None


class PlainReadings(Callback):
    """Gives a `PlainModule` the outputs of a `BlockModule`, whenever a block of its steps is complete."""

    def __init__(self, module: PlainModule) -> None:
        module.supplies_readings = True  # type: ignore[assignment]
        study, self.module, self.step = module.study, module, module.start
        self.probe, self.blocks = Probe(on_update=self.see), study.blocks(module.start)
        self.follower = Follower(study)
        if module.resumed:
            self.follower.load_state_dict(module.resumed)
        self.team = Team([self.follower], study.plan, [range(1)])
        self.states = [module.resumed] if module.resumed else []

    def weights(self) -> Tensor:
        return parameters_to_vector(trainable(self.module.network)).detach()

    def see(self, update: Update) -> None:
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in trainable(self.module.network)]
        self.follower.see(self.step, update, self.weights(), flatten(parts))
        self.step += 1

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        if not self.blocks or not self.follower.seen:
            return
        stop = self.blocks[0][1]
        # A Trainer option such as max_steps can end the run inside a block.
        if self.step < min(stop, self.module.study.steps):
            if not (trainer.is_last_batch or trainer.global_step == trainer.max_steps):
                return
            stop = self.step
        self.follower.theta.copy_(self.weights())
        outputs["block"] = stop, self.team.advance(self.blocks.pop(0)[0], stop)
        optimizer = trainer.optimizers[0].state_dict()
        self.states = [copy.deepcopy(on_host({**self.follower.state_dict(), "optimizer": optimizer}))]

    def group_states(self) -> list[Any]:
        """The state at the end of the last block."""
        return self.states
