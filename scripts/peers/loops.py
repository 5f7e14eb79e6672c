"""One seed at a time, as people write it: a PyTorch loop, a Lightning script, and scikit-learn."""

from collections.abc import Callable
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.linear_model import SGDClassifier
from torch import nn

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}


def loss_of(problem: Any, outputs: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if outputs.shape[1] > 1:
        return F.cross_entropy(outputs, y.long())
    return (
        F.binary_cross_entropy_with_logits(outputs[:, 0], y) if problem.classify else F.mse_loss(outputs[:, 0], y) / 2
    )


def sample_norms(layer: nn.Module, a: torch.Tensor, delta: torch.Tensor) -> torch.Tensor:
    if isinstance(layer, nn.Linear):
        return (a.square().sum(1) + (layer.bias is not None)) * delta.square().sum(1)
    kernels = delta.flatten(2) @ F.unfold(a, layer.kernel_size, padding=layer.padding).mT
    return kernels.square().sum((1, 2)) + delta.sum((2, 3)).square().sum(1)


def pytorch(problem: Any, lr: float, batch: int, steps: int, optimizer: Any = "sgd") -> Callable[[], Any]:
    """Each step's loss, ‖g‖² and variance estimate, with no exact metric."""
    X, y = problem.batch_tensors(torch.arange(problem.n), problem.dtype)

    def run() -> list[tuple[float, ...]]:
        model, seen, rows = problem.as_module(), [], []
        rule = OPTIMIZERS.get(optimizer, optimizer)(model.parameters(), lr=lr)

        def remember(layer: nn.Module, inputs: Any, output: torch.Tensor) -> None:
            output.retain_grad()
            seen.append((layer, inputs[0].detach(), output))

        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.register_forward_hook(remember)
        for step in range(steps):
            picked = torch.randint(problem.n, (batch,))
            rule.param_groups[0]["lr"] = lr / (step + 1) ** 0.5
            rule.zero_grad()
            seen.clear()
            loss = loss_of(problem, model(X[picked]), y[picked])
            loss.backward()
            with torch.no_grad():
                second = batch * sum(sample_norms(layer, a, output.grad) for layer, a, output in seen).sum()
                variance = second - sum(p.grad.square().sum() for p in model.parameters())
                for p in model.parameters() if problem.l2 else ():
                    p.grad.add_(p, alpha=problem.l2)
                rows.append(
                    (
                        loss.item(),
                        sum(p.grad.square().sum() for p in model.parameters()).item(),
                        variance.item(),
                    )
                )
            rule.step()
        return rows

    return run


def lightning_script(problem: Any, lr: float, batch: int, steps: int, folder: str) -> Callable[[], Any]:
    """Binary logistic regression, with a callback that logs the exact metrics at every step."""
    X, y = problem.batch_tensors(torch.arange(problem.n), problem.dtype)

    class Model(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.linear = problem.as_module()

        def training_step(self, rows: Any) -> torch.Tensor:
            return loss_of(problem, self.linear(rows[0]), rows[1])

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=lr, weight_decay=problem.l2)

    class Measure(lightning.Callback):
        @torch.no_grad()
        def on_train_batch_start(self, trainer: Any, model: Any, *_: Any) -> None:
            z = model.linear(X)
            gradients = (z.sigmoid() - y[:, None]) * X + problem.l2 * model.linear.weight
            gap = (
                loss_of(problem, z, y) + problem.l2 / 2 * model.linear.weight.square().sum() - problem.constants.f_star
            )
            model.log_dict(
                {
                    "gap": gap,
                    "grad_norm_sq": gradients.mean(0).square().sum(),
                    "variance": gradients.var(0).sum(),
                }
            )

    def run() -> None:
        rows = torch.utils.data.TensorDataset(X, y)
        loader = torch.utils.data.DataLoader(
            rows, batch, sampler=torch.utils.data.RandomSampler(rows, True, batch * steps)
        )
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        options = {
            "accelerator": "cpu",
            "max_epochs": 1,
            "log_every_n_steps": 1,
            "logger": TensorBoardLogger(folder),
        }
        lightning.Trainer(callbacks=[Measure()], **options, **quiet).fit(Model(), loader)

    return run


def scikit_learn(problem: Any, lr: float, steps: int) -> Callable[[], Any]:
    """Batch 1. It measures nothing."""
    options = {"learning_rate": "invscaling", "eta0": lr, "fit_intercept": False, "tol": None}
    model = SGDClassifier("log_loss", alpha=problem.l2, max_iter=steps // problem.n, **options)
    return lambda: model.fit(problem.X, problem.y)
