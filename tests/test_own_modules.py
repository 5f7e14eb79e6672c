"""The meters in modules as people write them: harmless, and right or called approximate."""

import copy
import queue
import random

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from test_callbacks import Classifier, N, X, Y, close, fit, loader, loop, train
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils import data
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from sgdstudy import InputError
from sgdstudy.callbacks import GradientNorm, GradientVariance, Suboptimality

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Positions(nn.Module):
    def __init__(self, time):
        super().__init__()
        self.table, self.time = nn.Embedding(9, 4), time

    def forward(self, x):
        positions = self.table(torch.arange(x.shape[self.time]))
        return x + (positions if self.time else positions[:, None])


class Recurrent(nn.LSTM):
    def __init__(self, time):
        super().__init__(4, 4, batch_first=bool(time))

    def forward(self, x):
        return super().forward(x)[0]


class Normalised(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


LAYERS = {
    "linear": lambda time: nn.Linear(4, 4),
    "tanh": lambda time: nn.Tanh(),
    "norm": lambda time: nn.LayerNorm(4),
    "weight norm": lambda time: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "positions": Positions,
    "attention": lambda time: nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=bool(time)),
    "lstm": Recurrent,
    "batch norm": lambda time: Normalised(4),
}
# How a list of sequences is collated, how the module turns that into tokens, and their axis of time.
LAYOUTS = {
    "batch first": (None, lambda batch: batch, 1),
    "time first": (pad_sequence, lambda batch: batch, 0),
    "list": (list, torch.stack, 1),
    "dict": (lambda rows: {"ids": pad_sequence(rows), "names": ["x"] * len(rows)}, lambda batch: batch.pop("ids"), 0),
}


class Sequences(data.Dataset):
    def __init__(self, length, noisy=False):
        self.tokens = torch.randint(9, (12, length), generator=torch.Generator().manual_seed(0))
        self.noise = np.random.default_rng(0) if noisy else None

    def __len__(self):
        return 12

    def __getitem__(self, row):
        return (self.tokens[row] + (self.noise.integers(9) if self.noise else 0)) % 9


class Drawn(lightning.LightningModule):
    def __init__(self, layers, layout, reduction="mean"):
        super().__init__()
        torch.manual_seed(0)
        _, self.tokens, self.time = LAYOUTS[layout]
        self.net = nn.Sequential(nn.Embedding(9, 4), *(LAYERS[name](self.time) for name in layers), nn.Linear(4, 9))
        self.double()
        self.reduction = reduction

    def training_step(self, batch):
        ids = self.tokens(batch)
        losses = F.cross_entropy(self.net(ids).flatten(0, 1), ids.flatten() * 2 % 9, reduction="none")
        each = losses.view_as(ids).mean(self.time)
        return getattr(each, self.reduction)()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def run_drawn(layers, layout, reduction="mean", length=5, noisy=False, measure=True):
    """The module, every meter's history, and the variance's method. One data set serves the training and the meters."""
    rows, collate = Sequences(length, noisy), LAYOUTS[layout][0]
    module, variance = Drawn(layers, layout, reduction), GradientVariance(DataLoader(rows, 6, collate_fn=collate), 2)
    meters = [GradientNorm(), variance, Suboptimality()]
    train(module, DataLoader(rows, 4, collate_fn=collate), meters if measure else [], steps=3)
    return module, {name: values for meter in meters for name, values in meter.history.items()}, variance.method


def first_gradients(layers, layout, length):
    """Each sample's gradient at θ_0, from a batch of its own."""
    module, collate = Drawn(layers, layout), LAYOUTS[layout][0] or data.default_collate
    losses = [module.training_step(collate([tokens])) for tokens in Sequences(length).tokens]
    gradients = [torch.autograd.grad(loss, [*module.parameters()]) for loss in losses]
    return torch.stack([torch.cat([g.flatten() for g in each]) for each in gradients])


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(sorted(LAYERS)), max_size=3),
    st.sampled_from(sorted(LAYOUTS)),
    st.sampled_from(["mean", "sum"]),
    st.sampled_from([4, 7, 8, 9]),
    st.booleans(),
)
def test_each_value_is_right_or_called_approximate_and_the_weights_never_differ(
    layers, layout, reduction, length, noisy
):
    arguments = layers, layout, reduction, length, noisy
    module, history, method = run_drawn(*arguments)
    torch.testing.assert_close(
        module.state_dict(), run_drawn(*arguments, measure=False)[0].state_dict(), rtol=0, atol=0
    )
    assert 2 in history["variance_estimate"]
    if "batch norm" in layers:
        assert method.startswith("consecutive gradients (approximate), because Normalised mixes")
    elif length == 4 and "approximate" in method:
        assert "two axes" in method
        assert not {"attention", "lstm"} & set(layers)
    elif not noisy:
        assert method == "per-sample gradients"
        gradients = first_gradients(layers, layout, length) * (4 if reduction == "sum" else 1)
        assert history["batch_grad_norm_sq"][0] == close(gradients[:4].mean(0).square().sum(), 1e-8)
        assert history["variance_estimate"][0] == close(gradients[:4].var(0).sum(), 1e-8)
        assert history["grad_norm_sq"][0] == close(gradients.mean(0).square().sum(), 1e-8)
        assert history["variance"][0] == close(gradients.var(0, correction=0).sum(), 1e-8)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_learnt_positions_are_exact_in_every_layout(layout):
    _, history, method = run_drawn(["positions", "attention"], layout, length=4)
    gradients = first_gradients(["positions", "attention"], layout, 4)
    assert history["variance_estimate"][0] == close(gradients[:4].var(0).sum(), 1e-8)
    assert method == "per-sample gradients"


class Counted(data.Dataset):
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return N

    def __getitem__(self, row):
        self.reads += 1
        return X[row].float(), Y[row]


class Effects(Classifier):
    """Its step writes a memory bank and a file, and reads a queue. Its gradient passes hooks that keep a state."""

    def __init__(self, middle, log):
        super().__init__(middle, dtype=torch.float32)
        self.register_buffer("bank", torch.zeros(3))
        self.queue, self.log_file, self.calls, self.pulls = queue.Queue(), log, 0, 0
        for number in range(10):
            self.queue.put(number)
        self.net[-1].weight.register_hook(self.pull)

    def pull(self, gradient):
        self.pulls += 1
        return gradient * (1 + torch.rand(()) / self.pulls)

    def training_step(self, batch, batch_idx):
        self.calls += 1
        logits = self.net(batch[0] + self.queue.get_nowait() / 10)
        logits.register_hook(self.pull)
        loss = F.cross_entropy(logits + self.bank, batch[1])
        self.bank += logits.detach().mean(0)
        print(loss.item(), file=self.log_file)
        return loss


class Memory(nn.LSTM):
    def forward(self, x):
        return super().forward(x.view(-1, 2, 4))[0].flatten(1)


class Recomputed(nn.Sequential):
    calls = 0

    def forward(self, x):
        return checkpoint(self.counted, x, use_reentrant=False)

    def counted(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class Rounded(nn.Module):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * random.random()

    def forward(self, x):
        return self.Function.apply(x)


@pytest.mark.parametrize(
    ("middle", "method"),
    [
        (nn.Dropout, "per-sample gradients"),
        (Rounded, "per-sample gradients"),
        (lambda: Recomputed(nn.Linear(8, 8), nn.Dropout()), "per-sample gradients"),
        (lambda: Memory(4, 4, batch_first=True), "random signs in a second backward pass"),
        (lambda: nn.BatchNorm1d(8), "consecutive gradients (approximate)"),
    ],
)
def test_by_default_the_meters_only_watch(middle, method, tmp_path):
    def run(meters):
        lightning.seed_everything(0)
        with open(tmp_path / "losses", "w") as log:
            module, rows = Effects(middle(), log), Counted()
            train(module, DataLoader(rows, 7, shuffle=True), meters, steps=10)
        counts = module.calls, module.pulls, rows.reads
        return module.state_dict(), counts, np.loadtxt(tmp_path / "losses"), torch.get_rng_state()

    variance = GradientVariance(every=3)
    torch.testing.assert_close(run([GradientNorm(), variance, Suboptimality()]), run([]), rtol=0, atol=0)
    assert variance.method.partition(",")[0] == method
    assert variance.history["variance_estimate"][9] > 0


def test_a_module_that_cannot_be_copied_has_no_full_data_values(tmp_path):
    with open(tmp_path / "losses", "w") as log, pytest.warns(UserWarning, match="left out.*cannot be copied"):
        history, _ = fit(Effects(nn.Identity(), log), loader(8, X.float()), exact=loader(32, X.float()))
    assert "loss" not in history
    assert list(history["variance_estimate"]) == [0, 1, 2]


def test_the_copy_knows_the_step_and_cannot_reach_the_trainer():
    class Annealed(Classifier):
        def training_step(self, batch, batch_idx):
            self.last_output = self.net(batch[0])
            return super().training_step(batch, batch_idx) * (1 + self.global_step)

    class Steering(Classifier):
        def training_step(self, batch, batch_idx):
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
            return super().training_step(batch, batch_idx)

    history, witness = fit(Annealed(), loader(8), exact=loader(32))
    assert history["loss"][2] == close(3 * loop(Classifier(), witness.weights[2], [(X, Y)])[0].mean())
    module = Steering()
    with pytest.warns(UserWarning, match="left out.*optimizers"):
        fit(module, loader(8), exact=loader(32))
    assert module.trainer.optimizers[0].param_groups[0]["lr"] == close(0.1 * 0.9**3)


def test_complex_weights():
    class Complex(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.tensor([3 + 4j], dtype=torch.complex128))

        def training_step(self, batch):
            return (self.w - batch[0][:, 0]).abs().square().mean() / 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    meters = [GradientNorm(), GradientVariance(every=1)]
    train(Complex(), loader(N), meters, steps=600)
    assert meters[0].history["batch_grad_norm_sq"][0] == close((3 - X[:, 0].mean()) ** 2 + 16)
    assert np.mean([*meters[1].history["variance_estimate"].values()]) == close(X[:, 0].var(), 0.15)


def test_packed_sequences_are_counted_by_the_loader():
    class Packed(Classifier):
        def training_step(self, batch, batch_idx):
            return self.net(batch.data).square().sum() / batch.batch_sizes[0]

    rows = [X[i : i + 3] for i in range(22)]
    history, _ = fit(Packed(lr=0.0), DataLoader(rows, 5, True, collate_fn=pack_sequence, drop_last=True), steps=300)
    module = Packed()
    gradients = [torch.autograd.grad(module.net(row).square().sum(), [*module.parameters()]) for row in rows]
    variance = torch.stack([nn.utils.parameters_to_vector(each) for each in gradients]).var(0, correction=0).sum()
    assert np.mean([*history["variance_estimate"].values()]) == close(variance, 0.15)


def test_batch_norm_is_measured_as_it_is_trained():
    def module():
        return Classifier(nn.BatchNorm1d(8), lr=0.0)

    history, _ = fit(module(), loader(7, X / 30), exact=loader(32, X / 30), steps=1)
    reference, rows = module(), (torch.randperm(N)[:7] for _ in range(3000))
    losses = (reference.training_step((X[some] / 30, Y[some]), 0) for some in rows)
    gradients = torch.stack(
        [nn.utils.parameters_to_vector(torch.autograd.grad(f, [*reference.parameters()])) for f in losses]
    )
    assert history["batch_variance_theory"][0] == close(gradients.var(0).sum(), 0.15)
    assert history["grad_norm_sq"][0] == close(gradients.mean(0).square().sum(), 0.25)


@pytest.mark.parametrize("sampler", ["shuffle", "replacement", "weighted"])
def test_phi_follows_the_sampler(sampler):
    torch.manual_seed(0)
    options = {
        "shuffle": {"shuffle": True},
        "replacement": {"sampler": data.RandomSampler(range(N), replacement=True)},
        "weighted": {"sampler": data.WeightedRandomSampler(1 + 9.0 * (Y == 0), N)},
    }[sampler]
    history, _ = fit(Classifier(lr=0.0), loader(N // 2, **options), exact=loader(N), steps=200)
    if sampler == "weighted":
        assert "batch_variance_theory" not in history
        return
    assert np.mean([*history["batch_variance"].values()]) == close(history["batch_variance_theory"][0], 0.15)
    assert np.mean([*history["variance_estimate"].values()]) == close(history["variance"][0], 0.01)


def test_a_loader_that_misses_rows_is_not_exact():
    for sampler in (data.RandomSampler(range(N), num_samples=30), data.SubsetRandomSampler(range(30))):
        with pytest.raises(InputError, match="each sample once"):
            GradientNorm(loader(8, sampler=sampler))
    with pytest.warns(UserWarning, match="has 30 samples, and the training set 70"):
        assert "loss" not in fit(Classifier(), loader(8), exact=loader(8, X[:30], Y[:30]))[0]


def test_a_second_fit_starts_afresh_and_a_resumed_one_goes_on(tmp_path):
    meter, saver = GradientVariance(), ModelCheckpoint(tmp_path, every_n_train_steps=9, save_top_k=-1)
    train(Classifier(), loader(8), [meter, saver], steps=18, enable_checkpointing=True)
    whole = copy.deepcopy(meter.history["variance_estimate"])
    train(Classifier(), loader(8), [meter], steps=3)
    assert list(meter.history["variance_estimate"]) == [0, 1, 2]
    meter = GradientVariance()
    trainer = lightning.Trainer(max_steps=18, callbacks=[meter], logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), loader(8), ckpt_path=next(tmp_path.glob("*step=9*")), weights_only=True)
    assert meter.history["variance_estimate"] == pytest.approx(whole, rel=1e-14)


def test_monitors_see_the_latest_values(tmp_path):
    meter, saver = GradientNorm(), ModelCheckpoint(tmp_path, monitor="batch_grad_norm_sq", every_n_train_steps=4)
    stopper = EarlyStopping("batch_grad_norm_sq", min_delta=1e9, patience=1, check_on_train_epoch_end=True)
    train(Classifier(), loader(8), [saver, stopper, meter], steps=1000, enable_checkpointing=True)
    values = meter.history["batch_grad_norm_sq"]
    assert len(values) == 18 and stopper.best_score == values[8]
    assert saver.best_model_score == min(values[step] for step in (3, 7, 11, 15))


def test_a_pytorch_lightning_project():
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Classifier().net

        def training_step(self, batch, batch_idx):
            self.log("own", 1.0)
            return F.cross_entropy(self.net(batch[0]), batch[1])

        configure_optimizers = Drawn.configure_optimizers

    meter = GradientVariance(loader(32))
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    pytorch_lightning.Trainer(max_steps=2, callbacks=[meter], **options).fit(Old(), loader(8))
    gradients = loop(Classifier(), Classifier().state_dict(), [(X, Y)])[1]
    assert meter.history["variance_estimate"][0] == close(gradients[:8].var(0).sum())
    assert meter.history["variance"][0] == close(gradients.var(0, correction=0).sum())
