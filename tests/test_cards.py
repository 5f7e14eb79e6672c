"""CUDA runs against the CPU: on a pretend card, and under `make test-gpu` on a real one."""

import gc
import json
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from pretend_card import CUDA, PretendCard
from references import KINDS, assert_same_tables, make_data, make_problem
from test_callbacks import Classifier, fit, loader
from test_cli_helpers import SMALL, command
from test_cuda import GROWING
from test_experiments import reproduce
from test_own_modules import Memory
from test_tuning import run_tune
from torch import nn

import sgdstudy
from sgdstudy import InputError, gpu, schedules
from sgdstudy.problems.base import PLACED
from sgdstudy.steppers.groups import ReplicaGroups
from sgdstudy.steppers.optimizers import Adam
from sgdstudy.training import devices, sizing

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    """Gives the context in which device="cuda" works."""
    if request.param == "real" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return PretendCard if request.param == "pretend" else nullcontext


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.head = kind(4, 3, num_layers=2, dropout=0.5, batch_first=True), nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.layer(x.view(-1, 4, 4))[0][:, -1])


def problem_of(kind):
    X, y = make_data("multinomial", d=16)
    if kind == "sparse":
        return make_problem("multinomial", sparse=True)
    if kind == "own loss":
        return sgdstudy.LinearModel(*make_data("ridge"), lambda z, y: (z - y).cosh().log(), curvature=1)
    if kind == "own module":
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(16, 6), nn.LayerNorm(6), nn.PReLU(), nn.Linear(6, 3))
        loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]), reduction="none")
        return sgdstudy.Network(module, X, y, loss, heldout=(X, y))
    return sgdstudy.Network(Recurrent(nn.LSTM), X, y) if kind == "lstm" else make_problem(kind)


@pytest.mark.parametrize(
    ("optimizer", "sampling"),
    [("sgd", "iid"), ("momentum", "shuffle"), ("adam", "distinct"), ("svrg", "iid"), (torch.optim.RMSprop, "iid")],
)
@pytest.mark.parametrize("kind", [*KINDS, "sparse", "own loss", "mlp", "cnn", "own module"])
def test_the_card_matches_the_cpu(card, kind, optimizer, sampling):
    options = GROWING | {"optimizer": optimizer, "sampling": sampling, "dtype": "float64"}
    train = partial(sgdstudy.train, problem_of(kind), **options)
    with card():
        found = train(device="cuda")
    assert found.config["device"] == "cuda"
    assert_same_tables(found, train(device="cpu"), 1e-9)


@pytest.mark.parametrize(
    ("kind", "loop"), [("lstm", "blocks"), ("lstm", "plain"), ("ridge", "plain"), ("cnn", "plain")]
)
def test_recurrent_layers_and_the_plain_loop(card, kind, loop):
    train = partial(sgdstudy.train, problem_of(kind), steps=3, batch=5, seeds=1, dtype="float64", measure_every=1)
    with card():
        found = train(device="cuda", loop=loop)
    assert_same_tables(found, train(device="cpu"), 1e-9)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_networks_recurrent_layers_are_exact_and_never_reach_cudnn(kind):
    module, (X, y), seen = Recurrent(kind), make_data("multinomial", d=16), []
    problem = sgdstudy.Network(module, X, y)
    problem.module.layer.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cudnn.enabled))
    variance = sgdstudy.train(problem, steps=1, seeds=1, device="cpu").steps["variance"][0]
    losses = nn.functional.cross_entropy(module.eval()(torch.tensor(X).float()), torch.tensor(y), reduction="none")
    grads = [torch.autograd.grad(loss, [*module.parameters()], retain_graph=True) for loss in losses]
    gradients = torch.stack([nn.utils.parameters_to_vector(each) for each in grads])
    assert variance == pytest.approx(gradients.var(0, correction=0).sum().item(), rel=1e-5)
    assert set(seen) == {False}
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("kind", ["binary", "sparse", "cnn"])
def test_the_same_seed_gives_the_same_run(card, kind):
    with card():
        runs = [sgdstudy.train(problem_of(kind), device="cuda", **GROWING) for _ in range(2)]
    assert_same_tables(*runs, 1e-12 if kind == "sparse" else 0)  # cuSPARSE promises no order of sums.


@pytest.mark.parametrize("first", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("kind", "optimizer"), [("ridge", "momentum"), ("mlp", "adam"), ("binary", torch.optim.Adagrad)]
)
def test_a_run_resumes_on_the_other_device(card, kind, optimizer, first, tmp_path):
    options = {"optimizer": optimizer, "seeds": 3, "batch": 5, "dtype": "float64", "report": False, "logger": False}
    train = partial(sgdstudy.train, make_problem(kind), schedules.Sqrt(0.05), exact_curve=False, **options)
    for device, steps in ((first, 5), ("cpu" if first == "cuda" else "cuda", 9)):
        with card() if device == "cuda" else nullcontext():
            resumed = train(steps=steps, device=device, out=tmp_path)
    assert_same_tables(resumed, train(steps=9, device="cpu"), 1e-9)


@pytest.mark.parametrize(
    ("kind", "goal"), [("binary", {"steps": 20}), ("mlp", {"steps": 6}), ("ridge", {"target": 0.2})]
)
def test_a_search_finds_the_same(card, kind, goal):
    tune = partial(sgdstudy.tune, make_problem(kind), schedule=schedules.Constant(), batch=16, dtype="float64", **goal)
    with card():
        found = tune(device="cuda").summary["best"]
    expected = tune(device="cpu").summary["best"]
    assert (found["lr"], found["gap"]) == pytest.approx((expected["lr"], expected["gap"]), rel=1e-6)


def test_the_1_over_b_law(card, tmp_path):
    def slope(device):
        reproduce(tmp_path / device, "experiment=batch_variance", "problem=logistic", f"device={device}")
        (found,) = json.loads((tmp_path / device / "results.json").read_text())["batch_variance"]["problems"].values()
        return found["middle"]["slope"]

    with card():
        found = slope("cuda")
    assert found == pytest.approx(-1, abs=0.03)
    assert found == pytest.approx(slope("cpu"), rel=1e-6)


def test_the_commands(card, tmp_path):
    def gaps(device):
        folder, given = tmp_path / device, [each for each in SMALL if not each.startswith("device")]
        assert command(*given, f"device={device}", f"hydra.run.dir={folder}/run") == 0
        assert command("-m", *given, f"device={device}", "batch=2,4", f"hydra.sweep.dir={folder}/sweep") == 0
        assert run_tune("steps=5", "schedule=sqrt", f"device={device}", f"hydra.run.dir={folder}/search") == 0
        run, sweep, search = (sgdstudy.load(folder / name) for name in ("run", "sweep", "search"))
        return [run.final("suboptimality")[0], *sweep.table["suboptimality"], search.summary["best"]["gap"]]

    with card():
        found = gaps("cuda")
    assert found == pytest.approx(gaps("cpu"), rel=1e-9)


@pytest.mark.parametrize(
    ("middle", "options", "passes"),
    [
        (nn.Identity, {"l2": 0.3}, 2),
        (nn.Identity, {"ignore_index": 0}, 2),
        (partial(nn.BatchNorm1d, 8), {}, 1),
        (partial(Memory, 4, 4, batch_first=True), {"optimizer": partial(torch.optim.SGD, weight_decay=0.1)}, 1),
    ],
)
def test_the_meters(card, middle, options, passes):
    def history(accelerator):
        torch.manual_seed(0)
        trainer = {"accelerator": accelerator, "devices": 1, "accumulate_grad_batches": passes}
        return fit(Classifier(middle(), **options), loader(10), exact=loader(35), **trainer)[0]

    with card():
        found = history("cuda")
    for name, values in history("cpu").items():
        if not isinstance(middle(), Memory) or "variance" not in name:  # cuDNN's layer gets random signs.
            assert found[name] == pytest.approx(values, rel=1e-8), name


@pytest.mark.parametrize("kind", [sgdstudy.Ridge, sgdstudy.Logistic, sgdstudy.MLP])
def test_tensors_on_the_card_are_data(card, kind):
    X, y = map(torch.tensor, make_data("binary"))
    with card():
        on_card = X.cuda(), y.cuda()
        found = kind(*on_card, heldout=on_card)
    assert found.fingerprint == kind(X, y, heldout=(X, y)).fingerprint


def switches():
    backends = torch.backends
    owners = {"cuda": backends.cuda.matmul, "cpu": backends.mkldnn.matmul, "conv": backends.cudnn.conv}
    found = {name: owner.fp32_precision for name, owner in owners.items()}
    return found | {"cudnn": backends.cudnn.allow_tf32, "deterministic": backends.cudnn.deterministic}


@pytest.mark.skipif(not hasattr(torch.backends.mkldnn, "matmul"), reason="this PyTorch has one switch")
@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_products_are_exact_during_a_run_and_the_switches_are_put_back(card, precision):
    torch.set_float32_matmul_precision(precision)
    try:
        before = switches()
        with card():
            sgdstudy.train(make_problem("mlp"), steps=2, seeds=2, device="cuda")
            with devices.running_on(CUDA):
                during = switches()
        assert during == dict.fromkeys(["cuda", "cpu", "conv"], "ieee") | {"cudnn": False, "deterministic": True}
        assert (torch.get_float32_matmul_precision(), switches()) == (precision, before)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_step_count_that_is_baked_into_a_graph_is_caught(monkeypatch):
    def counting(self, gradient, *gains):
        self.count = getattr(self, "count", 0) + 1
        return steer(self, gradient, *gains) / self.count

    steer = Adam.steer
    monkeypatch.setattr(Adam, "steer", counting)
    problem = make_problem("multinomial")
    train = partial(sgdstudy.train, problem, optimizer="adam", steps=9, batch=5, seeds=2, device="cuda")
    with PretendCard() as card:
        replayed = train()
        problem.capturable = False
        eager = train()
    assert card.replays == 9
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_same_tables(replayed, eager, 1e-3)


def test_the_pretend_card_keeps_cudas_rules():
    with PretendCard() as card:
        x = torch.ones(3, device="cuda")
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(3)
        with pytest.raises(TypeError, match="numpy"):
            np.ravel(x)
        with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.sum().item()
        assert (x.sum().item(), card.waits) == (3, 1)


@pytest.mark.parametrize(("kind", "optimizer"), [("ridge", "sgd"), ("binary", "svrg"), ("mlp", "adam"), ("cnn", "sgd")])
def test_the_host_does_not_wait_within_a_block(kind, optimizer):
    with PretendCard() as card:
        study = sgdstudy.Study(make_problem(kind), optimizer=optimizer, device="cuda", **GROWING)
        groups = ReplicaGroups(study.problem, study.plan, study.optimizer, [range(3)], CUDA, study.dtype, 3)
        before = card.waits
        groups.advance(range(10))
    assert card.waits == before


@pytest.mark.parametrize(
    "start",
    [
        lambda problem: sgdstudy.tune(problem, steps=5, batch=[4, 8], schedule=schedules.Constant(), device="cuda"),
        lambda problem: sgdstudy.train(problem, schedules.Constant("best"), steps=5, device="cuda"),
    ],
)
def test_a_search_uploads_the_data_once_and_then_frees_it(start):
    problem = make_problem("binary", n=101, d=7)
    gc.collect()
    gc.disable()
    try:
        with PretendCard() as card:
            start(problem)
        assert not [each for each in PLACED.values() if each.original is problem]
    finally:
        gc.enable()
    assert card.uploads.count(problem.X.size) == 1


def test_seeds_take_turns_in_the_memory_that_the_data_leaves():
    problem = make_problem("mlp", n=4000)
    study = partial(sgdstudy.Study, problem, device="cuda", dtype="float64", **GROWING)
    train = partial(sgdstudy.train, problem, dtype="float64", **GROWING)
    data = 8 * (problem.X.size + problem.n)
    with PretendCard():
        each = sizing.replica_bytes(study(), 20)
    with PretendCard(data + 3 * each):
        assert len(sizing.replica_groups(study(), 3)) == 3
    with PretendCard(data + 3 * each):
        found = train(device="cuda")
    assert_same_tables(found, train(device="cpu"), 1e-9)
    with PretendCard(data + each / 2), pytest.raises(InputError, match=r"One seed with batch=20 .* use device=cpu"):
        train(device="cuda")


def test_a_cards_activations_are_not_charged_to_the_host():
    with PretendCard():
        assert sgdstudy.Study(make_problem("cnn"), batch=10**8, steps=2, device="cuda").batch == 10**8
    with pytest.raises(InputError, match="of the memory here"):
        sgdstudy.Study(make_problem("cnn"), batch=10**8, steps=2, device="cpu")


def test_the_cards_generator_is_set_only_if_it_was_drawn_from():
    with PretendCard() as card:
        fit(Classifier(), loader(8), exact=loader(32), accelerator="cuda", devices=1)
        assert card.reseeds == 0
        with gpu.forked_torch_streams(CUDA):
            card.generator = card.generator + 1
    assert (card.reseeds, card.generator.any()) == (1, False)
