"""Run a module's `training_step` on other batches, and leave no trace of having done so."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch.utils import data

from sgdstudy.per_sample import NotExact
from sgdstudy.per_sample.audit import held_random_streams
from sgdstudy.per_sample.batches import sample_count
from sgdstudy.per_sample.gradients import flatten

UNIFORM_SAMPLERS = (data.RandomSampler, data.SequentialSampler, data.DistributedSampler)


class Replay:
    """The module's loss as a function of the batch. Use its methods inside `untouched`."""

    def __init__(self, module: LightningModule) -> None:
        self.module = module
        self.batch_index = 0
        self._takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)

    @contextmanager
    def untouched(self, evaluate: bool = False) -> Iterator[None]:
        """Mute `self.log`, then put back the random streams and the state of every submodule.

        With `evaluate`, dropout is off and BatchNorm uses its running statistics.
        """
        with ExitStack() as undo:
            undo.enter_context(held_random_streams(list(self.module.parameters())))
            undo.enter_context(torch.enable_grad())
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            for layer in self.module.modules():
                save(vars(layer), undo, depth=2)
            vars(self.module)["log"] = lambda *args, **kwargs: None
            if evaluate:
                self.module.eval()
                for layer in self.module.modules():
                    if isinstance(layer, nn.RNNBase):  # cuDNN differentiates these only in training mode.
                        layer.training, layer.dropout = True, 0.0
            yield

    def loss(self, batch: Any, autocast: bool = False) -> Tensor:
        """Mixed precision is off unless `autocast` asks for the trainer's."""
        arguments = (batch, self.batch_index) if self._takes_index else (batch,)
        with self.module.trainer.precision_plugin.train_step_context(), ExitStack() as stack:
            if not autocast:
                stack.enter_context(torch.autocast(self.module.device.type, enabled=False))
            output = self.module.training_step(*arguments)
        if output is None:
            raise NotExact("training_step returned no loss")
        return output if isinstance(output, Tensor) else output["loss"]

    def prepare(self, batch: Any) -> Any:
        """What Lightning does to a batch between the loader and `training_step`."""
        trainer = self.module.trainer
        batch = self.module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        return trainer.strategy.batch_to_device(batch)

    def draw(self, size: int, generator: np.random.Generator) -> Any:
        """A batch of the training data that is independent of the one being trained on."""
        loader: Any = self.module.trainer.train_dataloader
        if not _draws_uniformly(loader):
            raise NotExact(
                "a second batch can be drawn only from one DataLoader over an indexable data set, "
                "with a batch_size and no custom sampler"
            )
        rows = generator.integers(len(loader.dataset), size=size).tolist()
        fetch = getattr(loader.dataset, "__getitems__", None)
        batch = self.prepare(loader.collate_fn(fetch(rows) if fetch else [loader.dataset[i] for i in rows]))
        if sample_count(batch) != size:
            raise NotExact("the first axis of a batch's tensors does not run over its samples")
        return batch


def trained(trainer: Trainer) -> list[Tensor]:
    return [p for group in trainer.optimizers[0].param_groups for p in group["params"] if p.requires_grad]


def gradient(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """As one vector. Neither `.grad` nor DDP sees it."""
    return flatten(torch.autograd.grad(loss, parameters, materialize_grads=True))


def _draws_uniformly(loader: Any) -> bool:
    return (
        isinstance(loader, data.DataLoader)
        and loader.batch_size is not None
        and type(loader.sampler) in UNIFORM_SAMPLERS
    )


def save(value: Any, undo: ExitStack, depth: int = 0) -> None:
    """Have `undo` restore tensors, generators and containers, such as a metric's running totals."""
    if isinstance(value, Tensor):
        if value.layout == torch.strided and 0 not in value.stride() and not value.is_inference():
            undo.callback(_restore_tensor, value, value.data, value.data.clone())
    elif isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, list) and depth:
        undo.callback(value.__setitem__, slice(None), value.copy())
    elif isinstance(value, dict) and depth:
        undo.callback(_restore_dict, value, dict(value))
        for item in value.values():
            save(item, undo, depth - 1)


def _restore_tensor(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    tensor.data = memory.copy_(values)


def _restore_dict(target: dict[Any, Any], items: dict[Any, Any]) -> None:
    for key in target.keys() - items.keys():
        del target[key]
    target.update(items)
