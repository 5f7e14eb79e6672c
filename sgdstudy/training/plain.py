"""One seed in an ordinary Lightning module, one optimiser step for each SGD step."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from sgdstudy.errors import InputError
from sgdstudy.plan import SNAPSHOT
from sgdstudy.probe.observer import Observer
from sgdstudy.probe.probe import Probe, Source
from sgdstudy.probe.update import Update
from sgdstudy.problems.base import norm_sq
from sgdstudy.problems.network import trainable
from sgdstudy.readings import Readings, step_taken
from sgdstudy.steppers.groups import on_host
from sgdstudy.training.module import StudyModule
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
        self.source: ProblemSource | None = None

    def setup(self, stage: str) -> None:
        if self.supervisor:  # In a Trainer of the user's own, the meters bring a probe as for any module.
            self.source = ProblemSource(self)
            Probe(self.source, self.take, self.start).join(self.trainer)

    def weights(self) -> Tensor:
        """θ as [1, parameters]."""
        return parameters_to_vector(trainable(self.network)).detach()[None].to(self.study.dtype)

    def group_states(self) -> list[Any]:
        optimizer = self.trainer.optimizers[0].state_dict() if self.source else self.resumed["optimizer"]
        return [copy.deepcopy(on_host({"theta": self.weights(), "total": self.total, "optimizer": optimizer}))]

    def release(self) -> None:
        if self.source:
            del self.source.problem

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


class ProblemSource(Source):
    """Exact values for a `PlainModule`, from its problem and at the steps of its plan."""

    def __init__(self, module: PlainModule) -> None:
        self.module, self.plan, study = module, module.study.plan, module.study
        self.problem = study.problem.to(module.trainer.strategy.root_device, study.dtype)
        self.key = self.plan.sampler.keys(range(1)).to(self.problem.device)
        self.ends = set(study.block_ends)
        module.total = module.total.to(self.problem.device)

    def observe(self, observer: Observer, step: int, update: Update | None) -> dict[str, Tensor]:
        if update is None and step < self.plan.steps:
            return {}
        problem, theta = self.problem, self.module.weights().to(self.problem.device)
        found: dict[str, Tensor] = {}
        self.before, self.gradient = (
            theta,
            observer.gradient()[None].clone() if update else torch.full_like(theta, torch.nan),
        )
        if self.plan.keep[step]:
            full, found = problem.exact(theta)
            found["batch_variance"] = norm_sq(full - self.gradient)
        if self.plan.keep[step] == SNAPSHOT:
            mean = ((self.module.total + theta) / (step + 1)).to(theta.dtype)
            found |= {"averaged_suboptimality": problem.exact(mean)[1]["suboptimality"]} if problem.convex else {}
            found |= problem.at_snapshot(theta)
        if update and problem.convex:
            self.module.total = self.module.total + theta
            if (gap := problem.moments(theta, self.plan.rows(self.key, step, step + 1)[0]).gap) is not None:
                found["suboptimality_estimate"] = gap
        return found

    def after_update(self, step: int) -> dict[str, Tensor]:
        module = self.module
        if step not in self.plan.checked or module.trainer.gradient_clip_val or not self.gradient.isfinite().all():
            return {}
        parameters, state = trainable(module.network), module.trainer.optimizers[0].state
        parts = zip(self.gradient[0].split([p.numel() for p in parameters]), parameters, strict=True)
        headings = [module.study.optimizer.checked_heading(part.view_as(p), state.get(p, {})) for part, p in parts]
        if any(heading is None for heading in headings) or "16-true" in module.trainer.precision:
            return {}
        length_sq = torch.stack([heading.square().sum() for heading in headings if heading is not None]).sum()
        return {"lr_taken": step_taken(self.before, module.weights(), length_sq, self.plan.lr[step])}

    def ends_run(self, rows: int) -> bool:
        return rows == self.plan.steps

    def ends_block(self, rows: int) -> bool:
        return rows in self.ends

    def complete(self, readings: Readings, gain: np.ndarray) -> None:
        readings.factor = self.plan.factor[readings.steps]  # The probe cannot see how these batches were drawn.
        readings.snapshots = self.plan.kept(SNAPSHOT, readings.rows.start, readings.rows.stop)
        readings.f_star, readings.convex = self.problem.constants.f_star, self.problem.convex
        if estimate := readings.series.get("variance_estimate"):
            estimate.values.mul_(self.plan.sampler.correction)
