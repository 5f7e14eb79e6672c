"""The Lightning module for many seeds: one Lightning batch is a block of SGD steps."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from sgdstudy.steppers.groups import ReplicaGroups, regrouped, split
from sgdstudy.training import sizing
from sgdstudy.training.module import StudyModule
from sgdstudy.training.study import Study


class BlockModule(StudyModule):
    """Holds every seed's parameters. `training_step` returns {"block": (end of the rows, `Readings`)}."""

    def __init__(self, study: Study, checkpoint: dict[str, Any] | None = None) -> None:
        super().__init__(study, checkpoint)
        self.automatic_optimization = False
        self.start_recording()
        ranges, states = sizing.replica_groups(study, study.replicas), checkpoint["groups"] if checkpoint else []
        if states and len(states) != len(ranges):
            if study.optimizer.built_in:
                states = regrouped(states, ranges, study.optimizer)
            else:  # A torch optimiser's state cannot be cut up.
                ranges = split(study.replicas, len(states))
        self.groups = ReplicaGroups(
            study.problem, study.plan, study.optimizer, ranges, study.device, study.dtype, study.seeds
        )
        if states:
            self.groups.load_state_dict(states)

    def group_states(self) -> list[Any]:
        return self.groups.state_dict()

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """What `ModelCheckpoint` saves."""
        return {"theta": self.theta}

    def working(self) -> Any:
        return self.groups.working()

    def release(self) -> None:
        self.groups.release()

    def configure_optimizers(self) -> None:
        """The steppers make the updates."""

    def train_dataloader(self) -> DataLoader:
        ends = [end for end in self.study.block_ends if end > self.start]
        blocks: Any = [range(*block) for block in zip([self.start, *ends], ends, strict=False)]
        return DataLoader(blocks, batch_size=None, collate_fn=lambda rows: rows, generator=torch.Generator())

    def transfer_batch_to_device(self, batch: range, *_: Any) -> range:
        """A range of steps, which has nothing to move."""
        return batch

    def training_step(self, rows: range, _: int) -> dict[str, Any]:
        readings = self.groups.advance(rows)
        self.take(readings)
        self.optimizers().step()  # type: ignore[union-attr]  # It does nothing, but ModelCheckpoint counts these.
        return {"block": (rows.stop, readings)}
