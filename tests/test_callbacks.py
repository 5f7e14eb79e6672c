"""The meters in an unchanged LightningModule, against a float64 loop over the samples."""

import copy
import csv
import random
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sgdstudy.callbacks import GradientNorm, GradientVariance, Suboptimality
from sgdstudy.errors import InputError
from sgdstudy.readings import Readings, Series, smoothed_noise_scale

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("error:The gradient variance"),
]
N = 70
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(N, 5, dtype=torch.float64, generator=GENERATOR)
Y = torch.randint(3, (N,), generator=GENERATOR)


class Classifier(lightning.LightningModule):
    def __init__(self, *middle, l2=0.0, optimizer=torch.optim.SGD, lr=0.1, dtype=torch.float64, **loss):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 3)).to(dtype)
        self.l2, self.optimizer, self.lr, self.options = l2, optimizer, lr, loss

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0].to(self.net[0].weight.dtype)), batch[1], **self.options)
        return loss + self.l2 / 2 * sum(p.square().sum() for p in self.parameters()) if self.l2 else loss

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=self.lr)


class Witness(lightning.Callback):
    """Keeps the weights and the batches of each step, and the final weights."""

    def __init__(self):
        self.weights, self.batches = {}, {}

    def on_train_batch_start(self, trainer, module, batch, index):
        self.weights.setdefault(trainer.global_step, copy.deepcopy(module.state_dict()))
        self.batches.setdefault(trainer.global_step, []).append(copy.copy(batch))

    def on_train_end(self, trainer, module):
        self.weights[trainer.global_step] = copy.deepcopy(module.state_dict())


def loader(batch, x=X, y=Y, **options):
    return DataLoader(TensorDataset(x, y), batch, **options)


def train(module, data, callbacks, steps, **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"logger": False, "accelerator": "cpu"} | quiet | options
    lightning.Trainer(max_steps=steps, callbacks=callbacks, **options).fit(module, data)


def fit(module, data, steps=3, exact=None, extra=(), **options):
    """Every meter's history in one dict, and what a witness saw."""
    meters = [GradientNorm(), GradientVariance(loader=exact, every=2), Suboptimality(f_star=0.25)]
    witness = Witness()
    train(module, data, [*meters, witness, *extra], steps, **options)
    return {name: values for meter in meters for name, values in meter.history.items()}, witness


def loop(module, weights, batches):
    """Each sample's loss and gradient, from a backward pass of its own."""
    module.load_state_dict(weights)
    losses, gradients = [], []
    for batch in batches:
        for i in range(len(batch["y"] if isinstance(batch, dict) else batch[1])):
            cut = {k: v[i : i + 1] for k, v in (batch.items() if isinstance(batch, dict) else enumerate(batch))}
            losses.append(module.training_step(cut, 0))
            grads = torch.autograd.grad(losses[-1], list(module.parameters()))
            gradients.append(nn.utils.parameters_to_vector([g.contiguous() for g in grads]))
    return torch.stack(losses).detach(), torch.stack(gradients)


def close(value, rel=1e-10):
    return pytest.approx(float(value), rel=rel, abs=0)


def check_steps(history, witness, reference, rel=1e-10, correction=1):
    for step, batches in witness.batches.items():
        losses, gradients = loop(reference, witness.weights[step], batches)
        assert history["variance_estimate"][step] == close(correction * gradients.var(0).sum(), rel)
        assert history["batch_grad_norm_sq"][step] == close(gradients.mean(0).square().sum(), rel)
        assert history["batch_loss"][step] == close(losses.mean(), rel)
        assert history["suboptimality_estimate"][step] == close(losses.mean() - 0.25, rel)


@pytest.mark.parametrize(
    ("batch", "module", "trainer"),
    [
        (2, {}, {}),
        (64, {}, {}),  # The second batch is short.
        (N, {"l2": 0.3}, {}),
        (8, {"l2": 0.3}, {"accumulate_grad_batches": 3, "limit_train_batches": 6}),
        (1, {"l2": 0.3}, {"accumulate_grad_batches": 4}),
        (8, {}, {"gradient_clip_val": 1e-3}),
        (8, {"optimizer": torch.optim.AdamW}, {}),
        (8, {"optimizer": torch.optim.LBFGS, "l2": 0.3}, {}),
    ],
)
def test_estimates_match_the_loop(batch, module, trainer):
    history, witness = fit(Classifier(**module), loader(batch), **trainer)
    assert list(history["variance_estimate"]) == [0, 1, 2]
    check_steps(history, witness, Classifier(**module))


class Divided(Classifier):
    """A sum over the batch, divided by a fixed number."""

    def __init__(self, divisor, **options):
        super().__init__(reduction="sum", **options)
        self.divisor = divisor

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) / self.divisor


@pytest.mark.parametrize("divisor", [1, 8])
@pytest.mark.parametrize("exact", [loader(32), list(loader(32))])
def test_every_value_is_in_the_units_of_the_steps_loss(divisor, exact):
    history, witness = fit(Divided(divisor), loader(8), exact=exact)
    check_steps(history, witness, Divided(divisor / 8))
    losses, gradients = loop(Divided(divisor / 8), witness.weights[2], [(X, Y)])
    assert history["loss"][2] == close(losses.mean())
    assert history["grad_norm_sq"][2] == close(gradients.mean(0).square().sum())
    assert history["variance"][2] == close(gradients.var(0, correction=0).sum())


def test_unequal_micro_batches_and_a_short_accumulation():
    history, witness = fit(Classifier(), loader(16), steps=2, accumulate_grad_batches=3)
    assert [len(batch[1]) for batch in witness.batches[1]] == [16, 6]
    losses, gradients = loop(Classifier(), witness.weights[1], witness.batches[1])
    weights = np.array([1 / 32] * 16 + [1 / 12] * 6)
    assert history["variance_estimate"][1] == close(np.trace(np.cov(gradients.T, aweights=weights)))
    assert history["batch_loss"][1] == close(losses.numpy() @ weights)
    g = (gradients[:16].mean(0) + gradients[16:].mean(0)) / 3
    assert history["batch_grad_norm_sq"][1] == close(g.square().sum())


def test_accumulation_that_a_callback_sets():
    scheduler = GradientAccumulationScheduler({0: 3, 1: 2})
    history, witness = fit(Classifier(), loader(8), 4, loader(32), [scheduler], limit_train_batches=6)
    assert [len(batches) for batches in witness.batches.values()] == [3, 3, 2, 2]
    check_steps(history, witness, Classifier())
    gradients = loop(Classifier(), witness.weights[0], [(X, Y)])[1]
    assert history["batch_variance"][0] == close((gradients[:24].mean(0) - gradients.mean(0)).square().sum())
    assert history["batch_variance_theory"][0] == close(history["variance"][0] * (N - 24) / (24 * (N - 1)))


@pytest.mark.parametrize("passes", [1, 2])
def test_a_step_that_returns_none_keeps_its_number(passes):
    class Skipping(Classifier):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (1, 2 * passes - 1, 2 * passes - 2) else super().training_step(batch, batch_idx)

    history, witness = fit(Skipping(), loader(8), steps=4, accumulate_grad_batches=passes)
    assert list(history["batch_loss"]) == ([2, 3] if passes == 1 else [0, 2, 3])
    witness.batches = {step: witness.batches[step] for step in (2, 3)}
    check_steps(history, witness, Classifier())


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_coupled_weight_decay_is_part_of_the_gradient(optimizer):
    decayed = fit(Classifier(optimizer=partial(optimizer, weight_decay=0.2)), loader(8), exact=loader(32))[0]
    penalised = fit(Classifier(optimizer=optimizer, l2=0.2), loader(8), exact=loader(32))[0]
    for name in penalised.keys() - {"loss", "batch_loss", "suboptimality", "suboptimality_estimate"}:
        assert decayed[name] == pytest.approx(penalised[name], rel=1e-9), name


def test_a_penalty_that_starts_late():
    class Late(Classifier):
        def on_train_batch_start(self, batch, index):
            self.l2 = 0.3 * (index >= 2)

    history, witness = fit(Late(), loader(8))
    gradients = loop(Classifier(), witness.weights[2], witness.batches[2])[1]
    assert history["variance_estimate"][2] == close(gradients.var(0).sum())


@pytest.mark.parametrize("where", ["module", "parameter hook"])
def test_a_gradient_that_the_module_edits_does_not_bend_the_variance(where):
    class Editing(Classifier):
        def on_after_backward(self):
            if where == "module" and self.global_step:
                self.net[0].weight.grad.data.zero_()

    module = Editing()
    if where == "parameter hook":
        module.net[0].weight.register_post_accumulate_grad_hook(lambda p: p.grad.__setitem__(0, 0))
    history, witness = fit(module, loader(8))
    gradients = loop(Classifier(), witness.weights[2], witness.batches[2])[1]
    assert history["variance_estimate"][2] == close(gradients.var(0).sum())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("l2", [0.0, 0.3])
def test_identical_rows_give_zero(dtype, l2):
    module = Classifier(nn.Linear(8, 784), nn.Linear(784, 128), nn.Linear(128, 8), dtype=dtype, l2=l2, lr=1e-3)
    history, _ = fit(module, loader(64, X[[0] * 64], Y[[0] * 64]))
    assert history["variance_estimate"] == {0: 0.0, 1: 0.0, 2: 0.0}


@pytest.mark.parametrize("fused", [None, False, True])
def test_mixed_precision(fused):
    options = {"precision": "bf16-mixed"}
    if fused is not None:
        options = {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))}
    module = Classifier(dtype=torch.float32, optimizer=lambda p, lr: torch.optim.Adam(p, fused=fused))
    check_steps(*fit(module, loader(16), **options), Classifier(), rel=0.02)


def test_a_step_that_overflows_has_no_measurements():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-20))
    history, _ = fit(Classifier(dtype=torch.float32), loader(16), plugins=plugin)
    assert list(history["batch_grad_norm_sq"]) == list(history["variance_estimate"]) == [1, 2]


def test_full_data_values():
    options = {"l2": 0.3}
    history, witness = fit(Classifier(**options), loader(8), exact=loader(32))
    assert list(history["variance"]) == list(history["noise_scale"]) == [0, 2, 3]
    assert list(history["batch_variance"]) == list(history["batch_variance_theory"]) == [0, 2]
    for step in (0, 2, 3):
        losses, gradients = loop(Classifier(**options), witness.weights[step], [(X, Y)])
        full, variance = gradients.mean(0), gradients.var(0, correction=0).sum()
        assert history["loss"][step] == close(losses.mean())
        assert history["suboptimality"][step] == close(losses.mean() - 0.25)
        assert history["grad_norm_sq"][step] == close(full.square().sum())
        assert history["variance"][step] == close(variance)
        assert history["noise_scale"][step] == close(variance / full.square().sum())
        if step < 3:
            g = gradients[8 * step : 8 * step + 8].mean(0)
            assert history["batch_variance"][step] == close((g - full).square().sum())
            assert history["batch_variance_theory"][step] == close(variance * (N - 8) / (8 * (N - 1)))


def test_full_data_values_have_the_trainings_dropout():
    def module():
        return Classifier(nn.Dropout(0.9), lr=0.0)

    history, _ = fit(module(), loader(8), steps=120, exact=loader(32))
    weights = module().state_dict()
    gradients = loop(module(), weights, [(X, Y)] * 200)[1]
    for name, expected in {
        "variance": gradients.var(0).sum(),
        "grad_norm_sq": gradients.mean(0).square().sum(),
    }.items():
        assert np.mean([*history[name].values()]) == close(expected, 0.07 if name == "variance" else 0.2)
    without = loop(Classifier(nn.Identity()), weights, [(X, Y)])[1].var(0).sum()
    assert abs(without / gradients.var(0).sum() - 1) > 0.1


def test_137_steps_give_137_points(tmp_path):
    logger = CSVLogger(tmp_path)
    module, data = Classifier(lr=0.03), loader(35, y=Y.clamp(max=1))
    history, _ = fit(module, data, steps=137, logger=logger, log_every_n_steps=50)
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    for name in ("batch_loss", "batch_grad_norm_sq", "variance_estimate", "suboptimality_estimate"):
        assert {int(row["step"]): float(row[name]) for row in rows} == history[name]
        assert list(history[name]) == list(range(137))
    variance, norm_sq = (np.array([*history[k].values()]) for k in ("variance_estimate", "batch_grad_norm_sq"))
    expected = smoothed_noise_scale(variance, norm_sq, np.full(137, 1 / 69))
    assert history["smoothed_noise_scale"][105] == close(expected[105])


def test_the_host_does_not_wait_between_flushes():
    class Reads(torch.overrides.TorchFunctionMode, lightning.Callback):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func.__name__ in {
                "item",
                "tolist",
                "cpu",
                "numpy",
                "__bool__",
                "__float__",
                "equal",
            }
            return func(*args, **(kwargs or {}))

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                self.__enter__()
            if trainer.global_step == 6:
                self.__exit__(None, None, None)

    reads = Reads()
    history, _ = fit(Classifier(), loader(8), steps=6, extra=[reads])
    assert len(history["variance_estimate"]) == 6
    assert reads.count == 0


class Stateful(Classifier):
    """Has every kind of state that running `training_step` again could disturb."""

    def __init__(self, *middle):
        super().__init__(*middle)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.seen, self.calls, self.noise = [], 0, torch.Generator().manual_seed(1)

    def training_step(self, batch, batch_idx):
        self.calls += 1
        shift = random.random() + np.random.rand() + torch.rand((), generator=self.noise)
        logits = self.net(batch[0] + shift)
        self.accuracy.update(logits, batch[1])
        self.seen.append(len(logits))
        self.log("size", float(len(logits)), on_step=False, on_epoch=True, reduce_fx="sum")
        return {"loss": F.cross_entropy(logits, batch[1])}


@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(8)])
def test_measuring_changes_nothing(layer):
    def run(measure):
        lightning.seed_everything(0)
        module, data = Stateful(layer()), loader(16, shuffle=True, generator=torch.Generator().manual_seed(2))
        meter = GradientVariance(loader=data, every=3)
        train(module, data, [meter] if measure else [], steps=10)
        assert (9 in meter.history.get("variance_estimate", ())) == measure
        assert not any(parameter._backward_hooks for parameter in module.parameters())
        counts = [module.calls, *module.seen, module.trainer.callback_metrics["size"]]
        return module.state_dict(), counts, module.accuracy.compute(), torch.get_rng_state()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


class Tagger(Classifier):
    def __init__(self, batch_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=batch_first)
        encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.net = nn.ModuleList([nn.Embedding(9, 4), encoder, nn.Linear(4, 9)]).double()
        self.time = int(batch_first)

    def training_step(self, batch, batch_idx):
        hidden = self.net[0](batch.pop("ids").movedim(1, self.time))
        logits = self.net[2](self.net[1](hidden, src_key_padding_mask=batch["padding"]))
        return F.cross_entropy(logits.flatten(0, 1), batch["y"].movedim(1, self.time).flatten())


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_on_dict_batches_as_long_as_its_sequences(batch_first):
    ids = torch.randint(9, (12, 2, 4), generator=torch.Generator().manual_seed(0))
    rows = [{"ids": a, "y": y, "padding": torch.arange(4) > a[0]} for a, y in ids]
    history, witness = fit(Tagger(batch_first), DataLoader(rows, 4))
    check_steps(history, witness, Tagger(batch_first))


class Report(lightning.Callback):
    """Writes down what one DDP process measured."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_end(self, trainer, module):
        witness = next(each for each in trainer.callbacks if isinstance(each, Witness))
        history = {k: v for each in trainer.callbacks for k, v in getattr(each, "history", {}).items()}
        torch.save((history, witness.weights, witness.batches), self.folder / f"{trainer.global_rank}.pt")


def test_ddp(tmp_path):
    options = {"strategy": "ddp_spawn", "devices": 2, "accumulate_grad_batches": 2}
    fit(Classifier(l2=0.3), loader(4), exact=loader(32), extra=[Report(tmp_path)], **options)
    (history, weights, first), (other, _, second) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    witness = Witness()
    witness.weights, witness.batches = weights, {step: first[step] + second[step] for step in range(3)}
    check_steps(history, witness, Classifier(l2=0.3), correction=1 - 1 / N)  # DDP shuffles.
    variance = loop(Classifier(), weights[2], [(X, Y)])[1].var(0, correction=0).sum()
    assert history["batch_variance_theory"][2] == close(variance * (N - 16) / (16 * (N - 1)))
    assert history == other


@pytest.mark.parametrize("first", [False, True])
def test_a_callback_that_edits_the_gradient_may_stand_anywhere(first):
    class Halve(lightning.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            for parameter in module.parameters():
                parameter.grad /= 2

    meters, witness = [GradientNorm(), GradientVariance(), Suboptimality(0.25)], Witness()
    train(Classifier(), loader(8), [Halve(), *meters, witness] if first else [*meters, witness, Halve()], steps=2)
    check_steps({name: values for meter in meters for name, values in meter.history.items()}, witness, Classifier())


def test_metrics_are_picked_and_derived():
    values = torch.tensor([[2.0, -1e-17], [4.0, 6.0]], dtype=torch.float64)
    series = dict.fromkeys(
        ["variance", "noise_scale", "loss", "suboptimality_estimate"], Series(np.array([5, 7]), values)
    )
    readings = Readings(range(4, 8), np.ones(3), np.ones(3), np.array([1, 0.5, 0.25]), series, convex=True)
    assert GradientNorm().metrics(readings) == {}
    theory = GradientVariance().metrics(readings)["batch_variance_theory"].values
    assert torch.equal(theory[0], values[0] / 2) and theory[1].isnan().all()
    gaps = Suboptimality(f_star=3.0).metrics(readings)
    assert torch.equal(gaps["suboptimality"].values, values - 3)
    assert gaps["suboptimality_estimate"].values.tolist() == [[2, 0], [4, 6]]


def test_manual_optimisation_is_refused():
    module = Classifier()
    module.automatic_optimization = False
    with pytest.raises(InputError, match="manual optimisation"):
        fit(module, loader(8))


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"f_star": None}, {"loader": iter([])}, {"loader": loader(8, drop_last=True)}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError):
        Suboptimality(**options)
