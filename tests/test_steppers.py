"""Every fast path against a plain `torch.optim` loop and per-sample autograd."""

import os
import platform
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from references import (
    KINDS,
    Twin,
    assert_same_tables,
    batches,
    follow,
    make_data,
    make_problem,
    train_with_weights,
)

import sgdstudy
from sgdstudy import schedules
from sgdstudy.steppers import groups, optimizers
from sgdstudy.steppers.cpu.functions import ACTIVATIONS
from sgdstudy.training import sizing


def assert_no_theorem_applies(run):
    applied = {claim["id"]: claim["verdict"] for claim in run.summary["claims"] if claim["verdict"] != "not_applicable"}
    assert applied.keys() <= {"update", "f-star", "prediction"} and set(applied.values()) == {"consistent"}


@pytest.fixture
def torch_stepper(monkeypatch):
    monkeypatch.setattr(groups, "uses_numba", lambda *_: False)


def assert_follows_loop(problem, schedule, replica=2, **options):
    run, theta = train_with_weights(problem, schedule, **{"steps": 5, "seeds": 3, "measure_every": 1} | options)
    expected, rows = follow(problem, run, replica, RULES[options.get("optimizer", "sgd")])
    np.testing.assert_allclose(theta[replica], expected, rtol=0, atol=1e-10)
    for name in rows[0]:
        found = run.per_seed(name)[:-1, replica]
        np.testing.assert_allclose(found, [row[name] for row in rows], rtol=1e-10, atol=1e-10, err_msg=name)
    if run.config["batch"] != 1 or run.config["measure"]["every"] == 1:
        weighted = sum(lr * row["grad_norm_sq"] for lr, row in zip(run.steps["lr"], rows, strict=False))
        assert run.per_seed("sum_lr_grad_norm_sq")[-1, replica] == pytest.approx(weighted, rel=1e-9)
    return run


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kernel", [True, False])
def test_linear_steppers_follow_the_loop(request, kernel, kind, sparse):
    if not kernel:
        request.getfixturevalue("torch_stepper")
    assert_follows_loop(make_problem(kind, sparse=sparse), schedules.Sqrt(0.2), batch=7)


RULES = {"sgd": torch.optim.SGD, "momentum": partial(torch.optim.SGD, momentum=0.9), "adam": torch.optim.Adam}


def random_case(number):
    """A linear model or a network of a seeded shape, and the settings of its run."""
    rng = np.random.default_rng(number)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    n, kind = 70, ("linear", "mlp", "cnn")[number % 3]
    options = {"activation": ACTIVATIONS[number % 5], "l2": pick(0, 0.03), "heldout": None}
    y = np.arange(n) % pick(2, 3, 10, 19)
    if kind == "linear":
        problem = make_problem(pick(*KINDS), n=n, d=pick(1, 8, 9, 70, 300), sparse=pick(False, False, True))
    elif kind == "mlp":
        X = rng.normal(size=(n, pick(1, 7, 16, 33, 270)))
        problem = sgdstudy.MLP(
            X, y, [pick(1, 8, 17, 40, 260) for _ in range(pick(0, 1, 2, 3))], **options | {"heldout": (X[:9], y[:9])}
        )
    else:
        X = rng.normal(size=(n, pick(1, 2, 3), pick(8, 9, 11), pick(8, 10, 19)))
        problem = sgdstudy.CNN(
            X, y, [pick(1, 5, 16, 35) for _ in range(pick(1, 2, 3))], **options | {"heldout": (X[:9], y[:9])}
        )
    settings = {"batch": pick(1, 2, 3, 8, 13, 70), "seeds": pick(3, 7, 19), "steps": 3, "optimizer": pick(*RULES)}
    return problem, settings | {"sampling": pick("iid", "distinct", "shuffle")}


def check_random_case(number):
    problem, settings = random_case(number)
    exact = assert_follows_loop(problem, schedules.Constant(0.02), **settings)
    if problem.convex:
        return
    twin, (X, y) = Twin(problem).at(exact.weights[2]), map(torch.tensor, problem.heldout_data)
    logits = twin.module(X).detach()
    np.testing.assert_allclose(exact.per_seed("heldout_loss")[-1, 2], torch.nn.functional.cross_entropy(logits, y))
    assert exact.per_seed("heldout_accuracy")[-1, 2] == pytest.approx((logits.argmax(1) == y).double().mean())
    single = sgdstudy.train(problem, schedules.Constant(0.02), measure_every=1, dtype="float32", **settings)
    for name in ("loss", "variance", "batch_loss", "batch_grad_norm_sq", "heldout_loss"):
        np.testing.assert_allclose(single.per_seed(name), exact.per_seed(name), rtol=2e-3, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("number", range(30))
def test_the_kernels_at_seeded_shapes(number):
    check_random_case(number)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_the_kernels_without_avx512():
    code = (
        "from sgdstudy.steppers.cpu.product import VECTORS; assert VECTORS == 1\n"
        "import test_steppers; [test_steppers.check_random_case(number) for number in range(30, 42)]"
    )
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, env=os.environ | older, check=True)


@pytest.mark.parametrize("optimizer", ["momentum", "adam", "svrg"])
@pytest.mark.parametrize("kind", ["ridge", "multinomial", "mlp", "cnn"])
def test_a_kernel_equals_the_pytorch_stepper(kind, optimizer, request):
    options = {"optimizer": optimizer, "batch": 8, "steps": 25, "seeds": 5, "dtype": "float64", "measure_every": 3}
    kernel = sgdstudy.train(make_problem(kind), schedules.Sqrt(0.05), **options)
    request.getfixturevalue("torch_stepper")
    assert_same_tables(kernel, sgdstudy.train(make_problem(kind), schedules.Sqrt(0.05), **options), 1e-9)


def test_a_pass_over_several_tiles_of_rows():
    assert_follows_loop(make_problem("multinomial", n=500), schedules.Constant(0.3), steps=2)


def test_a_growing_batch():
    assert_follows_loop(make_problem("binary"), schedules.StagedBatch(0.2, [1, 2]), batch=12, sampling="shuffle")


@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_networks_follow_the_loop_in_pytorch(kind, torch_stepper):
    assert_follows_loop(make_problem(kind), schedules.Sqrt(0.3), batch=6, sampling="distinct", steps=3)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_in_pytorch(activation, torch_stepper):
    problem = sgdstudy.MLP(*make_data("multinomial"), hidden=4, activation=activation)
    assert_follows_loop(problem, schedules.Constant(0.3), batch=4, steps=2)


@pytest.mark.parametrize("kind", [*KINDS, "mlp"])
def test_a_path_depends_on_neither_company_nor_blocks_nor_measuring(kind, monkeypatch):
    problem, options = make_problem(kind), {"batch": 4, "steps": 150}
    _, alone = train_with_weights(problem, seeds=1, measure_every=1, **options)
    run, among = train_with_weights(problem, seeds=64, measure_every=50, **options)
    monkeypatch.setattr(sizing, "block_ends", lambda cost, *_: [*range(7, len(cost) - 1, 7), len(cost)])
    chopped, in_blocks = train_with_weights(problem, seeds=64, measure_every=50, **options)
    np.testing.assert_allclose(among[0], alone[0], rtol=0, atol=1e-10)
    np.testing.assert_allclose(in_blocks, among, rtol=0, atol=1e-10)
    assert_same_tables(run, chopped)
    assert len(np.unique(among[:, 0])) == 64


def test_offloaded_groups_equal_one_group(torch_stepper, monkeypatch):
    problem, options = make_problem("binary"), {"steps": 30, "seeds": 5, "batch": 4, "optimizer": "adam"}
    monkeypatch.setattr(sizing, "block_ends", lambda cost, *_: [10, 20, len(cost)])
    whole = sgdstudy.train(problem, **options)

    start = groups.ReplicaGroups.__init__

    def taking_turns(self, *arguments):
        start(self, *arguments)
        place = partial(groups.make_stepper, problem.to(torch.device("cpu"), torch.float64), self.plan)
        self.ranges = groups.split(5, 3)
        self.members = [groups.Offloaded(partial(place, each, self.optimizer)) for each in self.ranges]
        self.on_cpu = False

    monkeypatch.setattr(groups.ReplicaGroups, "__init__", taking_turns)
    assert_same_tables(whole, sgdstudy.train(problem, **options))


class Normalised(torch.optim.Optimizer):
    """Takes a norm over each whole parameter, which would couple stacked replicas."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            closure and closure()
        for p in self.param_groups[0]["params"]:
            p -= self.param_groups[0]["lr"] * p.grad / p.grad.norm()


LBFGS = partial(torch.optim.LBFGS, max_iter=2, history_size=1)


@pytest.mark.parametrize("kind", ["binary", "mlp"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("momentum", partial(torch.optim.SGD, momentum=0.9)),
        ("adam", torch.optim.Adam),
        (torch.optim.RMSprop, torch.optim.RMSprop),
        (torch.optim.Adafactor, torch.optim.Adafactor),
        (LBFGS, LBFGS),
        (Normalised, Normalised),
    ],
)
def test_optimisers_match_torch(kind, ours, theirs):
    problem = make_problem(kind)
    run, theta = train_with_weights(problem, schedules.Sqrt(0.05), optimizer=ours, batch=24, steps=8, seeds=3)
    np.testing.assert_allclose(theta[1], follow(problem, run, 1, theirs, measure=False)[0], rtol=0, atol=1e-10)
    assert_no_theorem_applies(run)


class OwnState(optimizers.Optimizer):
    def start(self):
        self.velocity, self.count = torch.zeros_like(self.theta), 0

    def update(self, direction, rows, lr):
        self.velocity, self.count = 0.9 * self.velocity + direction, self.count + 1
        self.theta -= lr * self.velocity / self.count


class Decayed(optimizers.SGD):
    def make(self, parameters, lr):
        return torch.optim.SGD(parameters, lr, momentum=0.9, nesterov=True, weight_decay=5)


@pytest.mark.parametrize("optimizer", [OwnState(), Decayed(), "momentum", "adam", "svrg"], ids=str)
def test_an_optimiser_keeps_its_state_when_a_run_goes_on(optimizer, tmp_path):
    train = partial(
        sgdstudy.train, make_problem("ridge"), schedules.Constant(0.02), optimizer=optimizer, batch=5, seeds=3
    )
    train(steps=8, out=tmp_path, report=False)
    np.testing.assert_array_equal(train(steps=20, out=tmp_path, report=False).weights, train(steps=20).weights)


def test_a_subclass_of_an_optimiser_is_followed_and_not_accused():
    problem = make_problem("ridge")
    run, theta = train_with_weights(problem, schedules.Constant(0.02), optimizer=Decayed(), steps=8, seeds=2)
    np.testing.assert_allclose(theta[1], follow(problem, run, 1, Decayed().make, measure=False)[0], atol=1e-12)
    assert "violated" not in [claim["verdict"] for claim in run.summary["claims"]]


def test_a_subclass_with_its_own_gradient_does_not_get_the_kernel():
    class Halved(sgdstudy.Ridge):
        def moments(self, theta, rows):
            found = super().moments(theta, rows)
            return found._replace(gradient=found.gradient / 2)

    data, settings = make_data("ridge"), {"steps": 8, "seeds": 2}
    halved = sgdstudy.train(Halved(*data, l2=0), schedules.Constant(0.1), **settings)
    np.testing.assert_allclose(
        halved.weights, sgdstudy.train(sgdstudy.Ridge(*data, l2=0), schedules.Constant(0.05), **settings).weights
    )


def test_a_factory_keeps_its_own_step():
    run = sgdstudy.train(make_problem("ridge"), optimizer=lambda p: torch.optim.AdamW(p, lr=0.007), steps=3, seeds=1)
    assert run.steps["lr"][0] == 0.007


@pytest.mark.parametrize("kind", ["multinomial", "mlp"])
def test_svrg_matches_its_definition(kind):
    problem, optimizer = make_problem(kind), sgdstudy.optimizers.SVRG(epoch=3)
    options = {"batch": 4, "steps": 7, "seeds": 2, "measure_every": 1}
    run, theta = train_with_weights(problem, schedules.Constant(0.1), optimizer=optimizer, **options)
    twin, errors = Twin(problem), []
    for step, rows in enumerate(batches(run, 1)):
        gradients = twin.per_sample(range(problem.n))[1]
        if step % 3 == 0:
            snapshot = gradients
        direction = (gradients - snapshot)[rows].mean(0) + snapshot.mean(0)
        errors.append(float((direction - gradients.mean(0)).square().sum()))
        twin = twin.at(twin.theta - 0.1 * direction)
    np.testing.assert_allclose(theta[1], twin.theta, rtol=0, atol=1e-10)
    np.testing.assert_allclose(run.per_seed("batch_variance")[:-1, 1], errors, atol=1e-10)
    assert run.steps["samples"].iat[-1] == 7 * 2 * 4 + 3 * problem.n
    assert run.steps["batch_variance_theory"].isna().all()


def test_svrg_has_no_floor():
    run = sgdstudy.train(make_problem("ridge"), optimizer="svrg", batch=8, steps=900, seeds=2)
    assert run.per_seed("suboptimality")[-1].max() < 1e-12


@pytest.mark.parametrize(
    ("kind", "optimizer"), [("ridge", "sgd"), ("multinomial", "momentum"), ("mlp", "sgd"), ("cnn", "adam")]
)
def test_the_plain_loop_gives_the_same_table(kind, optimizer):
    options = {
        "steps": 21,
        "batch": 6,
        "seeds": 1,
        "dtype": "float64",
        "measure_every": 4,
        "sampling": "distinct",
    }
    problem, schedule = (
        make_problem(kind),
        schedules.StagedBatch(0.05, [9]) if kind == "mlp" else schedules.Staged(0.05, [5, 5]),
    )
    blocks, plain = (
        sgdstudy.train(problem, schedule, optimizer=optimizer, loop=loop, **options) for loop in ("blocks", "plain")
    )
    assert_same_tables(blocks, plain)


def test_the_plain_loop_takes_trainer_options():
    problem, options = make_problem("binary"), {"steps": 10, "batch": 8, "seeds": 1}
    blocks = sgdstudy.train(problem, **options)
    assert_same_tables(blocks, sgdstudy.train(problem, loop="plain", trainer={"accumulate_grad_batches": 4}, **options))
    clipped = sgdstudy.train(problem, loop="plain", trainer={"gradient_clip_val": 0.01}, **options)
    assert clipped.steps["batch_grad_norm_sq"][0] == pytest.approx(blocks.steps["batch_grad_norm_sq"][0])
    assert clipped.steps["batch_variance"][0] == pytest.approx(blocks.steps["batch_variance"][0])
    assert clipped.final("loss")[0] > blocks.final("loss")[0]
    assert_no_theorem_applies(clipped)
    short = sgdstudy.train(problem, loop="plain", trainer={"max_steps": 4}, **options)
    assert (short.status, len(short.steps)) == ("interrupted", 4)


def test_the_plain_module_fits_in_any_trainer():
    import lightning

    problem, meter = make_problem("ridge"), sgdstudy.callbacks.GradientVariance()
    module = sgdstudy.PlainModule(sgdstudy.Study(problem, steps=9, batch=8, loop="plain"))
    options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "accelerator": "cpu",
    }
    lightning.Trainer(max_epochs=1, callbacks=[meter], **options).fit(module)
    run = sgdstudy.train(problem, steps=9, batch=8, seeds=1)
    np.testing.assert_allclose(list(meter.history["variance_estimate"].values()), run.steps["variance_estimate"][:9])
