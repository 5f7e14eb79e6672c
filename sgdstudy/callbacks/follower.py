"""Turn Lightning's hooks into the calls that a `Watcher` needs. It serves `pytorch_lightning` too."""

from typing import Any, Self

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.utils.data import BatchSampler

from sgdstudy.errors import InputError
from sgdstudy.probe.setups import is_a
from sgdstudy.probe.watcher import Watcher


def require_supported(trainer: Trainer, module: LightningModule) -> None:
    strategy = trainer.strategy
    if not module.automatic_optimization:
        reason = "with manual optimisation, a step cannot be matched with its loss and its batch"
    elif is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        reason = "a training_step that takes dataloader_iter hides its batches"
    elif not is_a(strategy, "SingleDeviceStrategy", "DDPStrategy") or is_a(strategy, "DeepSpeedStrategy"):
        reason = f"{type(strategy).__name__} may split the gradient, and only one device or DDP is covered"
    else:
        return
    raise InputError(f"The gradient meters cannot measure this run: {reason}. Remove them from `callbacks`.")


def scaler_of(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def expected_size(loader: Any, index: int) -> int | None:
    """Of batch number `index` of an epoch, where the loader says."""
    sampler: Any = getattr(loader, "batch_sampler", None)
    if type(sampler) is not BatchSampler:
        return None
    left = len(sampler.sampler) - index * sampler.batch_size if hasattr(sampler.sampler, "__len__") else 0  # type: ignore[arg-type]
    return left if 0 < left < sampler.batch_size else sampler.batch_size


class Follower(Callback):
    """A subclass makes the `watcher` when the training starts."""

    watcher: Watcher
    on_before_zero_grad = on_after_backward = None  # type: ignore[assignment]  # Lightning then skips them.

    def join(self, trainer: Any) -> Self:
        """It comes first, so that other callbacks find its values up to date."""
        require_supported(trainer, trainer.lightning_module)
        trainer.callbacks = [self, *trainer.callbacks]
        return self

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        """The batch is counted now, since `training_step` may take it apart."""
        expected = expected_size(trainer.train_dataloader, index)
        self.sizes: dict[str, int] | None = self.watcher.inspector.sizes(batch, expected)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        if self.sizes is not None and loss.grad_fn is not None:
            last = trainer.accumulate_grad_batches == 1 or not trainer.fit_loop._should_accumulate()
            self.watcher.watch_pass(loss, self.sizes, last)

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any) -> None:
        if self.sizes is not None:  # LBFGS goes on to evaluate other weights within the same step.
            self.sizes = None
            self.watcher.end_step(trainer.accumulate_grad_batches)
