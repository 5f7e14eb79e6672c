"""The Lightning module for many seeds: one Lightning batch is a block of SGD steps."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from sgdstudy.steppers.optimizers import SGD
from sgdstudy.steppers.team import regrouped, split
from sgdstudy.training.study import Study


class BlockModule(LightningModule):
    """Holds every seed's parameters. `training_step` returns {"block": (end of the rows, `Readings`)}."""

    supplies_readings = True

    def __init__(self, study: Study, checkpoint: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.study, self.start = study, checkpoint["step"] if checkpoint else 0
        groups, states = study.groups(), checkpoint["groups"] if checkpoint else []
        if states and len(states) != len(groups):
            if type(study.optimizer) is SGD:
                states = regrouped(states, groups)
            else:  # An optimiser's state cannot be cut up.
                groups = split(study.replicas, len(states))
        self.team = study.team(groups)
        if states:
            self.team.load_state_dict(states)

    @property
    def theta(self) -> Tensor:
        """The present parameters, [replicas, parameters]."""
        return torch.cat([state["theta"] for state in self.group_states()])

    def group_states(self) -> list[Any]:
        return self.team.state_dict()

    def configure_optimizers(self) -> None:
        """The steppers make the updates."""

    def train_dataloader(self) -> DataLoader:
        blocks: Any = [range(*block) for block in self.study.blocks(self.start)]
        return DataLoader(blocks, batch_size=None, collate_fn=lambda rows: rows, generator=torch.Generator())

    def transfer_batch_to_device(self, batch: range, *_: Any) -> range:
        """A range of steps, which has nothing to move."""
        return batch

    def training_step(self, rows: range, _: int) -> dict[str, Any]:
        return {"block": (rows.stop, self.team.advance(rows.start, rows.stop))}
