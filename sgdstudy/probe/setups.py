"""What a model and an optimiser say of the training that they are in, under any wrapper."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sgdstudy.errors import InputError

# These add `weight_decay` times the weights to the gradient, unless they are told to decouple it.
COUPLED = ("SGD", "Adam", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "ASGD")
SHARDED = ("FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine")


def is_a(value: Any, *names: str) -> bool:
    """By name, so that nothing is imported for it."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def bare_model(model: nn.Module) -> nn.Module:
    while is_a(model, "DistributedDataParallel", "_FabricModule", "OptimizedModule"):
        model = model._orig_mod if is_a(model, "OptimizedModule") else model.module  # type: ignore[assignment]
    return model


def bare_optimizer(optimizer: Any) -> Any:
    while is_a(optimizer, "_FabricOptimizer", "AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def scaler_of(optimizer: Any) -> Any:
    """Fabric and Accelerate make their own."""
    owner = optimizer._strategy.precision if is_a(optimizer, "_FabricOptimizer") else optimizer
    return getattr(owner, "scaler", None)


def process_group(model: nn.Module) -> Any:
    """The processes over which DDP averages the gradient, if there are several."""
    if sharded := next((layer for layer in model.modules() if is_a(layer, *SHARDED)), None):
        raise InputError(f"{type(sharded).__name__} splits the gradient, and only one device or DDP can be measured.")
    wrapper = next((layer for layer in model.modules() if isinstance(layer, DistributedDataParallel)), None)
    if wrapper is None and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        raise InputError(
            "Several processes are training, and the model is not the one that DDP has wrapped. "
            "Make the Monitor in every process, with the wrapped model."
        )
    return wrapper.process_group if wrapper and wrapper.process_group.size() > 1 else None


def trained_by(optimizer: Any) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def coupled_decay(optimizer: Any) -> Iterator[tuple[Tensor, float]]:
    """Each parameter whose gradient the optimiser adds λθ to, with that λ."""
    for group in optimizer.param_groups:
        decay = group.get("weight_decay")
        if decay and is_a(optimizer, *COUPLED) and not group.get("decoupled_weight_decay"):
            yield from ((p, -decay if group.get("maximize") else decay) for p in group["params"])


def step_size(optimizer: Any) -> float:
    """That of the first parameter group, unless reading it would wait for the device."""
    lr = optimizer.param_groups[0].get("lr")
    return math.nan if lr is None or (isinstance(lr, torch.Tensor) and not lr.is_cpu) else float(lr)
