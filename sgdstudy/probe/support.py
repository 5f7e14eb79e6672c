"""What a trainer's set-up allows the probe to do."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from sgdstudy.errors import InputError


def require_supported(trainer: Trainer, module: LightningModule) -> None:
    strategy = trainer.strategy
    whole = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    if not module.automatic_optimization or not trainer.optimizers:
        reason = "with manual optimisation, a step cannot be matched with its loss and its batch"
    elif is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        reason = "a training_step that takes dataloader_iter hides its batches"
    elif not whole or isinstance(strategy, DeepSpeedStrategy):
        reason = f"{type(strategy).__name__} may split the gradient, and only one device or DDP is covered"
    else:
        return
    raise InputError(f"The gradient meters cannot measure this run: {reason}. Remove them from `callbacks`.")


def grad_is_untouched(trainer: Trainer, module: LightningModule, probe: Callback) -> bool:
    """Whether `probe` will find in `.grad` just what this process's backward pass gave, in full precision."""
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    others = [each for each in callbacks if not isinstance(each, type(probe))]
    earlier = callbacks[: callbacks.index(probe)] if probe in callbacks else callbacks
    return (
        trainer.world_size == 1
        and trainer.precision in ("32-true", "64-true")
        and not any(is_overridden(hook, module) for hook in ("backward", "on_after_backward", "optimizer_zero_grad"))
        and not any(_listens(each, "on_after_backward") for each in others)
        and not any(_listens(each, "on_before_optimizer_step") for each in earlier)
    )


def _listens(callback: Callback, hook: str) -> bool:
    method = getattr(callback, hook)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, hook)
