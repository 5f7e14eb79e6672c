"""What a trainer's set-up allows the probe to do. Names are compared, so that `pytorch_lightning` works too."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from sgdstudy.errors import InputError


def is_a(value: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(value).__mro__)


def overrides(owner: Any, hook: str) -> bool:
    """Whether the hook is other than the one of Lightning's base classes."""
    method = getattr(owner, hook, None)
    home = getattr(method, "__module__", None) or ""
    return method is not None and not home.endswith((".core.hooks", ".core.module", ".callbacks.callback"))


def require_supported(trainer: Trainer, module: LightningModule) -> None:
    strategy = trainer.strategy
    if not module.automatic_optimization or not trainer.optimizers:
        reason = "with manual optimisation, a step cannot be matched with its loss and its batch"
    elif is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        reason = "a training_step that takes dataloader_iter hides its batches"
    elif not is_a(strategy, "SingleDeviceStrategy", "DDPStrategy") or is_a(strategy, "DeepSpeedStrategy"):
        reason = f"{type(strategy).__name__} may split the gradient, and only one device or DDP is covered"
    else:
        return
    raise InputError(f"The gradient meters cannot measure this run: {reason}. Remove them from `callbacks`.")


def grad_is_untouched(trainer: Trainer, module: LightningModule, probe: Callback) -> bool:
    """Whether `probe` will find in `.grad` just what this process's backward pass gave, in full precision."""
    others = [each for each in trainer.callbacks if each is not probe]  # type: ignore[attr-defined]
    return (
        trainer.world_size == 1
        and trainer.precision in ("32-true", "64-true")
        and not any(overrides(module, hook) for hook in ("backward", "on_after_backward", "optimizer_zero_grad"))
        and not any(overrides(each, "on_after_backward") for each in others)
    )
