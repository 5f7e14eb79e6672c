"""Run a module's `training_step` on other batches, on a copy that cannot reach the module or its trainer."""

import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import MagicMock

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from sgdstudy.errors import first_line
from sgdstudy.per_sample import NotExact
from sgdstudy.per_sample.batches import map_tensors
from sgdstudy.per_sample.gradients import flatten
from sgdstudy.probe.sandbox import BATCH_HOOKS, Sandbox, in_library
from sgdstudy.probe.support import overrides


def trained(trainer: Trainer) -> list[Tensor]:
    return [p for group in trainer.optimizers[0].param_groups for p in group["params"] if p.requires_grad]


class ReadOnly:
    """A trainer or its strategy as the copy sees it. Each attribute is a copy, and no method can be called."""

    def __init__(self, real: Any, stand_ins: dict[int, Any]) -> None:
        self._real, self._stand_ins = real, stand_ins

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        if isinstance(value, types.MethodType):
            raise NotExact(f"training_step calls the trainer's {name}", "Move that call to another hook.")
        return value if isinstance(value, int | float | str | None) else Sandbox(value, self._stand_ins).copy


class Twin:
    """`module` and `parameters` are the copies."""

    def __init__(self, module: LightningModule, parameters: Sequence[Tensor], trainer: Any, index: int) -> None:
        self.module, self.parameters, self._trainer = module, parameters, trainer
        self._index = (index,) if is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2) else ()

    def loss(self, batch: Any, autocast: bool = False) -> Tensor:
        """Mixed precision is off unless `autocast` asks for the trainer's."""
        precision = nullcontext() if autocast else torch.autocast(self.module.device.type, enabled=False)
        with self._trainer.precision_plugin.train_step_context(), precision:
            output = self.module.training_step(map_tensors(torch.clone, batch), *self._index)
        if output is None:
            raise NotExact("training_step returned no loss")
        return output if isinstance(output, Tensor) else output["loss"]

    def gradient(self, loss: Tensor) -> Tensor:
        return flatten(torch.autograd.grad(loss, self.parameters, materialize_grads=True))

    def prepare(self, batch: Any) -> Any:
        """What Lightning does to a batch between the loader and `training_step`."""
        batch = self._trainer.precision_plugin.convert_input(batch)
        for hook in BATCH_HOOKS:
            from_data = overrides(self._trainer.datamodule, hook)
            owner = self.module.trainer.datamodule if from_data else self.module  # type: ignore[attr-defined]
            device = [self.module.device] if hook == "transfer_batch_to_device" else []
            batch = getattr(owner, hook)(batch, *device, 0)
        return batch


def own_package(module: LightningModule) -> str:
    """An installed project is still the user's code."""
    name = type(module).__module__
    return "" if name.startswith("sgdstudy") or not in_library(name) else name.partition(".")[0]


@contextmanager
def twin_of(module: LightningModule, index: int = 0) -> Iterator[Twin]:
    """Whatever the user's code raises on a batch that it may not expect comes out as `NotExact`."""
    trainer = module.trainer
    stand_ins: dict[int, Any] = {id(logger): MagicMock() for logger in trainer.loggers}
    stand_ins |= {id(each): ReadOnly(each, stand_ins) for each in (trainer, trainer.strategy)}
    try:
        sandbox = Sandbox((module, trained(trainer)), stand_ins, own_package(module))
        with sandbox.entered(module.device) as (copy, parameters), torch.enable_grad(), eager():
            stand_ins[id(module)] = copy
            for layer in copy.modules():
                if "_trainer" in vars(layer):
                    vars(layer).update(_trainer=stand_ins[id(trainer)], log=ignore, print=ignore)
                if isinstance(layer, nn.RNNBase):
                    layer.flatten_parameters()
            yield Twin(copy, parameters, trainer, index)
    except NotExact:
        raise
    except Exception as error:
        raise NotExact(f"a trial of training_step on a copy of the module failed: {first_line(error)}") from error
    finally:
        stand_ins.clear()  # It closes a cycle, which would keep the copy until a garbage collection.


def ignore(*_: Any, **__: Any) -> None:
    """Stands for `self.log`."""


def eager() -> Any:
    """Each copy would otherwise be compiled anew."""
    return torch.compiler.set_stance("force_eager")
