import numpy as np
import pytest
import scipy.sparse
import torch
from references import KINDS, Twin, make_data, make_problem
from sklearn.linear_model import LogisticRegression
from torch import nn

import sgdstudy
from sgdstudy import InputError, data, schedules
from sgdstudy.problems import spectrum


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_constants(kind, sparse):
    problem = make_problem(kind, sparse=sparse)
    constants, twin = problem.constants, Twin(problem).at(problem.optimum)
    losses, gradients = twin.per_sample(range(problem.n))
    X, scale = twin.X.numpy(), {"ridge": 1, "binary": 0.25, "multinomial": 0.5}[kind]
    singular = np.linalg.svd(X, compute_uv=False) ** 2 / len(X)
    assert gradients.mean(0).norm() < 1e-13
    assert constants.f_star == pytest.approx(losses.mean().item(), abs=1e-14)
    assert constants.f_star_error < 1e-14
    assert constants.variance_at_optimum == pytest.approx(gradients.square().sum(1).mean().item())
    assert (constants.L, constants.L_max) == pytest.approx(
        (scale * singular[0] + 0.05, scale * (X**2).sum(1).max() + 0.05)
    )
    assert constants.mu == pytest.approx(0.05 + singular[-1] * (kind == "ridge"))


@pytest.mark.parametrize("kind", ["binary", "multinomial"])
def test_the_optimum_matches_scikit_learn(kind):
    X, y = make_data(kind)
    reference = LogisticRegression(C=1 / (0.05 * len(y)), fit_intercept=False, tol=1e-12, solver="newton-cg").fit(X, y)
    np.testing.assert_allclose(make_problem(kind).optimum, reference.coef_.squeeze(), atol=1e-8)


@pytest.mark.parametrize(
    ("name", "rows", "l2", "L", "L_max", "f_star"),
    [
        ("a9a", 32000, 1.572218243011121e-4, 1.5722182430111165, 3.5, 0.3249566846906295),
        ("mushrooms", 8000, 2.593804638935328e-4, 2.59380463893533, 5.25, 0.023224320950514382),
    ],
)
def test_published_constants(real_data, name, rows, l2, L, L_max, f_star):
    """From the code of Gorbunov, Kovalev, Makarenko and Richtárik (NeurIPS 2020), whose L has no penalty."""
    loaded = data.load("file", classify=True, path=str(real_data / "libsvm" / name), rows=rows)
    c = sgdstudy.Logistic(loaded.X, loaded.y, l2=l2).constants
    assert (c.L - l2, c.L_max - l2, c.f_star) == pytest.approx((L, L_max, f_star), abs=1e-9)


def test_norris_matches_nist(real_data):
    loaded = data.load("file", classify=False, path=str(real_data / "nist/norris.csv"), target="y", standardize=False)
    assert sgdstudy.Ridge(loaded.X, loaded.y, l2=0).optimum == pytest.approx(
        [1.00211681802045, -0.262323073774029], rel=1e-10
    )


def test_every_real_file_trains(real_data):
    targets = {
        "winequality-red.csv": "quality",
        "penguins.csv": "species",
        "california_housing.csv": "median_house_value",
    }
    real = {"housing_scale", "boston_housing.data", "california_housing.csv", "longley.csv", "norris.csv"}
    paths = [
        path for folder in ("libsvm", "csv", "nist") for path in (real_data / folder).iterdir() if path.stem != "news20"
    ]
    assert len(paths) >= 16
    for path in paths:
        target = "y" if path.parent.name == "nist" else targets.get(path.name)
        loaded = data.load("file", classify=path.name not in real, path=str(path), target=target)
        problem = (sgdstudy.Ridge if path.name in real else sgdstudy.Logistic)(loaded.X, loaded.y)
        run = sgdstudy.train(problem, steps=200, seeds=4, measure_every=100)
        assert run.status == "finished" and run.final("loss")[0] < run.steps["loss"][0], path.name
        assert run.constants["f_star_error"] < 1e-12 * max(1, run.constants["f_star"]), path.name
        assert "violated" not in {claim["verdict"] for claim in run.summary["claims"]}, path.name


@pytest.mark.parametrize("shape", ["duplicate columns", "zero column", "wide"])
def test_a_singular_hessian_gives_the_minimiser_that_sgd_finds(shape):
    X, y = make_data("ridge", n=8 if shape == "wide" else 40, d=12 if shape == "wide" else 3)
    X = {"duplicate columns": np.hstack([X, 3 * X[:, :1]]), "zero column": np.hstack([X, 0 * X[:, :1]])}.get(shape, X)
    problem = sgdstudy.Ridge(X, y, l2=0)
    np.testing.assert_allclose(problem.optimum, np.linalg.pinv(X) @ y, atol=1e-9)
    run = sgdstudy.train(problem, batch="full", steps=20_000, measure_every=10_000)
    assert run.constants["mu"] == 0
    assert run.final("distance_sq")[0] < 1e-12


@pytest.mark.parametrize("l2", [0.0, 1e-3])
def test_badly_scaled_columns(l2):
    (X, y), scales = make_data("binary", n=200), np.array([1e-3, 1, 1e2, 1e5, 1e7])
    problem = sgdstudy.Logistic(X * scales, y, l2=l2)
    gradient = Twin(problem).at(problem.optimum).per_sample(range(200))[1].mean(0).numpy()
    assert abs(gradient / scales).max() < 1e-10


@pytest.mark.parametrize("partly", [False, True])
def test_separable_data_has_no_minimiser(partly):
    X, y = make_data("binary", n=100)
    X[:, 0] = (np.arange(100) < 30) * y if partly else 2 * y - 1
    run = sgdstudy.train(sgdstudy.Logistic(X, y, l2=0), steps=50, seeds=2)
    assert "no minimiser" in run.summary["notes"][0]
    assert run.steps["distance_sq"].isna().all()
    assert (run.constants["f_star"] > 0.1) == partly


def test_wide_sparse_data_builds_no_square_matrix(monkeypatch):
    X = scipy.sparse.random_array((300, 50_000), density=1e-3, rng=0, format="csr")
    monkeypatch.setattr(spectrum, "gram", None)
    monkeypatch.setattr(scipy.sparse.csr_array, "toarray", None)
    run = sgdstudy.train(sgdstudy.Logistic(X, np.arange(300) % 3, l2=1e-3), steps=20, seeds=2, measure_every=10)
    top = scipy.sparse.linalg.svds(X, k=1, return_singular_vectors=False, rng=0)[0]
    assert run.constants["L"] == pytest.approx(top**2 / 300 / 2 + 1e-3)
    assert run.constants["f_star_error"] < 1e-14


def test_identical_rows_have_no_variance():
    run = sgdstudy.train(sgdstudy.Ridge(np.tile([0.3, 1.7, -2.1], (9, 1)), np.full(9, 1.3)), steps=5, batch=4)
    assert (run.steps["variance_estimate"][:-1] == 0).all()
    assert (run.steps["variance"] < 1e-14).all()


@pytest.mark.parametrize("kind", ["ridge", "binary", "multinomial", "mlp"])
def test_heldout_metrics(kind):
    from references import train_with_weights

    X, y = make_data("multinomial" if kind == "mlp" else kind, n=60)
    make = {"ridge": sgdstudy.Ridge, "mlp": sgdstudy.MLP}.get(kind, sgdstudy.Logistic)
    run, theta = train_with_weights(make(X[:40], y[:40], heldout=(X[40:], y[40:])), steps=20, seeds=2)
    twin = Twin(make(X[40:], y[40:], l2=0)).at(theta[1])
    assert run.per_seed("heldout_loss")[-1, 1] == pytest.approx(twin.loss(slice(None)).item())
    z = twin.module(twin.X)
    accuracy = ((z.argmax(1) if z.shape[1] > 1 else z[:, 0] > 0) == twin.y).double().mean().item()
    assert run.per_seed("heldout_accuracy")[-1, 1] == pytest.approx(
        np.nan if kind == "ridge" else accuracy, nan_ok=True
    )


def test_a_networks_curvature_is_its_hessians():
    problem = make_problem("mlp")
    twin, names = Twin(problem), [name for name, _ in problem.module.named_parameters()]

    def loss(theta):
        parts = [
            t.view_as(p)
            for t, p in zip(theta.split([p.numel() for p in twin.parameters]), twin.parameters, strict=True)
        ]
        z = torch.func.functional_call(twin.module, dict(zip(names, parts, strict=True)), twin.X)
        return nn.functional.cross_entropy(z, twin.y) + 0.05 / 2 * theta @ theta

    top = torch.linalg.eigvalsh(torch.func.hessian(loss)(twin.theta)).abs().max()
    assert pytest.approx(top.item(), rel=0.02) == problem.constants.L


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_users_network_with_any_reduction(reduction):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4), nn.PReLU(), nn.Dropout(), nn.Linear(4, 1)).double()
    module[0].bias.requires_grad_(False)
    before = [p.clone() for p in module.parameters()]
    problem = sgdstudy.Network(module, *make_data("ridge"), loss=nn.MSELoss(reduction=reduction))
    run = sgdstudy.train(problem, schedules.Constant(0.01), steps=3, seeds=2, measure_every=1)
    losses, gradients = Twin(problem).per_sample(range(40))  # The twin's loss is half of MSELoss.
    assert run.steps["loss"][0] == pytest.approx(2 * losses.mean().item())
    assert run.steps["variance"][0] == pytest.approx(4 * gradients.var(0, correction=0).sum().item())
    assert all(map(torch.equal, before, module.parameters()))


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(
    ("layer", "loss", "message"),
    [
        (nn.BatchNorm1d(3), nn.CrossEntropyLoss(), "BatchNorm"),
        (Centre(), nn.CrossEntropyLoss(), "no exact gradient norms"),
        (nn.Tanh(), nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 25.0])), "neither the mean nor the sum"),
        (nn.Linear(4, 3), nn.CrossEntropyLoss(), "shapes"),
    ],
)
def test_networks_without_per_sample_losses_are_refused(layer, loss, message):
    with pytest.raises(InputError, match=message):
        sgdstudy.train(
            sgdstudy.Network(nn.Sequential(nn.Linear(5, 3), layer), *make_data("multinomial"), loss=loss),
            steps=1,
        )


@pytest.mark.parametrize("make", [sgdstudy.MLP, sgdstudy.CNN])
def test_the_default_step_learns_digits(make):
    digits = data.load("digits", classify=True, network=True)
    run = sgdstudy.train(make(digits.X, digits.y, heldout=digits.heldout), steps=300, seeds=1, measure_every=300)
    assert run.final("heldout_accuracy")[0] > 0.92


def test_a_flat_hessian_does_not_stop_a_run():
    saturated = sgdstudy.train(sgdstudy.MLP(*make_data("multinomial")), schedules.Constant(1e4), steps=50, seeds=2)
    assert len(saturated.steps) == 51
    absolute = sgdstudy.Network(nn.Linear(5, 1), *make_data("ridge"), loss=nn.L1Loss())
    assert sgdstudy.train(absolute, schedules.Constant(0.01), steps=5, seeds=2).status == "finished"
    automatic = sgdstudy.train(absolute, steps=30, seeds=2)
    assert automatic.final("loss")[0] < automatic.steps["loss"][0]
    constant = sgdstudy.Network(nn.Linear(5, 1), *make_data("ridge"), loss=lambda z, y: 0 * z + 1)
    with pytest.raises(InputError, match=r"Give schedule\.lr"):
        sgdstudy.train(constant)


@pytest.mark.parametrize("kind", ["ridge", "binary"])
@pytest.mark.parametrize("narrow", [True, False])
def test_collinear_columns_leave_f_star_as_it_was(kind, narrow, monkeypatch):
    make = sgdstudy.Ridge if kind == "ridge" else sgdstudy.Logistic
    monkeypatch.setattr(spectrum, "MAX_DENSE_WIDTH", 100 if narrow else 2)
    for seed in range(30):
        X, y = make_data(kind, seed=seed)
        once, twice = make(X, y, l2=0), make(np.column_stack([X, X[:, 0]]), y, l2=0)
        assert twice.constants.f_star == pytest.approx(once.constants.f_star, abs=1e-9)
        assert twice.optimum is None if once.optimum is None else twice.optimum[0] == pytest.approx(twice.optimum[-1])
