"""The meters in modules as people write them: harmless, right or absent, and ending in a report."""

import collections
import copy
import itertools
import random
import sys
import threading
import warnings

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
from torch.utils.data import DataLoader

import sgdstudy
from sgdstudy import InputError
from sgdstudy.callbacks import GradientNorm, GradientVariance, Report, Suboptimality
from sgdstudy.cli import report

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
SHARED = {"stream": np.random.RandomState(0)}
CALLS = 0


class Counter:
    def __init__(self):
        self.count = 0

    def __call__(self):
        self.count += 1
        return 1 / self.count


def from_a_global():
    global CALLS
    CALLS += 1
    return SHARED["stream"].rand() + 1 / CALLS


def closure():
    count = 0

    def weight():
        nonlocal count
        count += 1
        return 1 / count

    return weight


class Window:
    def __init__(self):
        self.recent, self.by_name, self.lock = collections.deque(maxlen=50), {"calls": []}, threading.Lock()

    def __call__(self):
        with self.lock:
            self.recent.append(1)
            self.by_name["calls"].append(1)
        return 1 / len(self.recent) + 1 / len(self.by_name["calls"])


def class_attribute():
    class Tally:
        count = 0

        def __call__(self):
            type(self).count += 1
            return 1 / self.count

    return Tally()


def fresh_global():
    global CALLS
    CALLS, SHARED["stream"] = 0, np.random.RandomState(0)
    return from_a_global


STATES = {
    "none": lambda: lambda: 1.0,
    "RandomState": lambda: np.random.RandomState(1).rand,
    "Random": lambda: random.Random(1).random,
    "counter": Counter,
    "deque and dict of lists": Window,
    "closure": closure,
    "class attribute": class_attribute,
    "global": fresh_global,
    "generator": lambda: (1 / k for k in itertools.count(1)).__next__,
}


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
EXACT = {"linear", "tanh", "norm", "positions", "attention"}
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
    def __init__(self, layers, layout, reduction="mean", state="none"):
        super().__init__()
        torch.manual_seed(0)
        _, self.tokens, self.time = LAYOUTS[layout]
        self.net = nn.Sequential(nn.Embedding(9, 4), *(LAYERS[name](self.time) for name in layers), nn.Linear(4, 9))
        self.double()
        self.reduction, self.weight, self.weights = reduction, STATES[state](), []

    def training_step(self, batch):
        ids = self.tokens(batch)
        losses = F.cross_entropy(self.net(ids).flatten(0, 1), ids.flatten() * 2 % 9, reduction="none")
        each = losses.view_as(ids).mean(self.time)
        self.weights.append(self.weight())
        return self.weights[-1] * getattr(each, self.reduction)()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def run_drawn(layers, layout, reduction="mean", state="none", length=5, noisy=False, measure=True):
    def batches(size):
        return DataLoader(Sequences(length, noisy), size, collate_fn=LAYOUTS[layout][0])

    module = Drawn(layers, layout, reduction, state)
    meters = [GradientNorm(), GradientVariance(batches(6), every=2), Suboptimality()]
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        train(module, batches(4), meters if measure else [], steps=3)
    history = {name: values for meter in meters for name, values in meter.history.items()}
    return module, history, " ".join(str(each.message) for each in said)


def first_gradients(layers, layout, length):
    """Each sample's gradient at θ_0, from a batch of its own."""
    module, collate = Drawn(layers, layout), LAYOUTS[layout][0] or data.default_collate
    losses = [module.training_step(collate([tokens])) for tokens in Sequences(length).tokens]
    gradients = [torch.autograd.grad(loss, [*module.parameters()]) for loss in losses]
    return torch.stack([torch.cat([g.flatten() for g in each]) for each in gradients])


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(sorted(LAYERS)), max_size=3),
    st.sampled_from(sorted(LAYOUTS)),
    st.sampled_from(["mean", "sum"]),
    st.sampled_from(["none", *sorted(STATES)]),
    st.sampled_from([4, 7, 9]),
    st.booleans(),
)
def test_each_value_is_right_or_absent_and_the_weights_never_differ(layers, layout, reduction, state, length, noisy):
    arguments = layers, layout, reduction, state, length, noisy
    module, history, _ = run_drawn(*arguments)
    unmeasured = run_drawn(*arguments, measure=False)[0]
    torch.testing.assert_close(module.state_dict(), unmeasured.state_dict(), rtol=0, atol=0)
    assert module.weights == unmeasured.weights
    if noisy or "batch norm" in layers:
        return
    gradients = module.weights[0] * first_gradients(layers, layout, length)
    expected = {
        "batch_grad_norm_sq": (gradients[:4].mean(0) * (4 if reduction == "sum" else 1)).square().sum(),
        "grad_norm_sq": gradients.mean(0).square().sum(),
        "variance": gradients.var(0, correction=0).sum(),
    }
    if "two_batch_variance" not in history:
        expected["variance_estimate"] = gradients[:4].var(0).sum()
    for name, value in expected.items():
        assert name not in history or history[name][0] == close(value, 1e-8), name
    assert len(expected.keys() & history.keys()) == 4 or state != "none" or not set(layers) <= EXACT


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("layer", ["linear", "batch norm"])
def test_no_state_is_reached(state, layer):
    module, history, said = run_drawn([layer], "batch first", state=state, noisy=True)
    unmeasured = run_drawn([layer], "batch first", state=state, noisy=True, measure=False)[0]
    torch.testing.assert_close(module.state_dict(), unmeasured.state_dict(), rtol=0, atol=0)
    assert ("variance_estimate" in history) == (state != "generator") == ("cannot be copied" not in said)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_learnt_positions_are_exact_in_every_layout(layout):
    _, history, said = run_drawn(["positions", "attention"], layout, length=4)
    gradients = first_gradients(["positions", "attention"], layout, 4)
    assert history["variance_estimate"][0] == close(gradients[:4].var(0).sum(), 1e-8) and "variance" not in said


def test_a_fallback_names_the_users_batch_and_the_way_out():
    _, history, said = run_drawn(["lstm"], "time first")
    assert "two batches of 4 samples" in said and "standard layers" in said and "13" not in said
    assert len(history["two_batch_variance"]) == 3


def test_packed_sequences_are_counted_by_the_loader():
    class Packed(Classifier):
        def training_step(self, batch, batch_idx):
            return self.net(batch.data).square().sum() / batch.batch_sizes[0]

    rows = [X[i : i + 3] for i in range(22)]
    with pytest.warns(UserWarning, match="two batches of 5 samples"):
        history, _ = fit(Packed(lr=0.0), DataLoader(rows, 5, True, collate_fn=pack_sequence, drop_last=True), steps=300)
    module = Packed()
    gradients = [torch.autograd.grad(module.net(row).square().sum(), [*module.parameters()]) for row in rows]
    variance = torch.stack([nn.utils.parameters_to_vector(each) for each in gradients]).var(0, correction=0).sum()
    assert np.mean([*history["variance_estimate"].values()]) == close(variance, 0.15)


def test_extra_calls_cannot_reach_the_trainer_and_copies_have_no_hooks():
    class Busy(Classifier):
        def training_step(self, batch, batch_idx):
            self.copies = [*getattr(self, "copies", []), copy.deepcopy(self.net)]
            self.optimizers().param_groups[0]["lr"] *= 0.9
            self.trainer.optimizers[0].param_groups[0]["lr"] += 0.01 * self.global_step
            return super().training_step(batch, batch_idx)

    measured, unmeasured = Busy(), Busy()
    assert len(fit(measured, loader(8), exact=loader(32))[0]["variance"]) == 3
    train(unmeasured, loader(8), [], steps=3)
    torch.testing.assert_close(measured.state_dict(), unmeasured.state_dict(), rtol=0, atol=0)
    assert len(measured.copies) == 3 and not any(each._forward_hooks for net in measured.copies for each in net)
    assert not nn.modules.module._has_any_global_hook()


def test_complex_weights():
    class Complex(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.tensor([3 + 4j]))

        def training_step(self, batch):
            return self.w.abs().square().sum() / 2

        configure_optimizers = Drawn.configure_optimizers

    with pytest.warns(UserWarning, match="complex"):
        history, _ = fit(Complex(), loader(8), exact=loader(32), steps=1)
    assert history["batch_grad_norm_sq"][0] == history["grad_norm_sq"][0] == pytest.approx(25)
    assert history["variance_estimate"][0] == 0


def test_batch_norm_is_measured_as_it_is_trained():
    def module():
        return Classifier(nn.BatchNorm1d(8), lr=0.0)

    with pytest.warns(UserWarning, match="two batches"):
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
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        history, _ = fit(Classifier(lr=0.0), loader(N // 2, **options), exact=loader(N), steps=200)
    if sampler == "weighted":
        assert "batch_variance_theory" not in history and any("φ is not known" in str(each.message) for each in said)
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
    assert meter.history["variance_estimate"] == whole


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


def test_report_makes_a_fit_a_run(tmp_path, monkeypatch):
    folder = tmp_path / "fit"
    history, witness = fit(Classifier(), loader(8), exact=loader(32), steps=5, extra=[Report(folder)])
    run = sgdstudy.load(folder)
    assert run.status == "finished" and run.steps["variance"].dropna().to_dict() == history["variance"]
    by_weight = sum(loop(Classifier(), witness.weights[k], witness.batches[k])[1].var(0) for k in range(5))
    first = by_weight[:48].sum() / by_weight.sum()
    assert run.summary["variance_shares"] == {"net.0": close(first), "net.2": close(1 - first)}
    assert set(sgdstudy.plot(run)) == {"loss", "grad_norm_sq", "variance", "noise_scale", "variance_shares"}

    (folder / "report.html").unlink()
    for target in (folder, tmp_path):
        monkeypatch.setattr(sys, "argv", ["sgdstudy-report", str(target)])
        report.main()
    page = (folder / "report.html").read_text()
    assert all(text in page for text in ("per-sample gradients", "exact, over the loader", f"{first:.1%}"))
    with pytest.raises(InputError, match="holds another run"):
        fit(Classifier(), loader(4), extra=[Report(folder)])
