"""Slow twins: SGD and its metrics from autograd and `torch.optim`, one sample and one seed at a time."""

import copy

import numpy as np
import scipy.sparse
import torch
from torch.nn import functional as F

import sgdstudy
from sgdstudy.sampling import Sampler

KINDS = ("ridge", "binary", "multinomial")


def make_data(kind, n=40, d=5, seed=0, sparse=False):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) * rng.uniform(0.5, 1.5, d) * (rng.random((n, d)) < (0.5 if sparse else 2))
    z = X @ rng.normal(size=d) + rng.normal(size=n)
    classes = {"binary": 2, "multinomial": 3}.get(kind)
    y = z.argsort().argsort() * classes // n if classes else z
    return (scipy.sparse.csr_array(X) if sparse else X), y


def make_problem(kind, l2=0.05, **options):
    if kind in KINDS:
        return (sgdstudy.Ridge if kind == "ridge" else sgdstudy.Logistic)(*make_data(kind, **options), l2=l2)
    X, y = make_data("multinomial", d=16, **options)
    if kind == "mlp":
        return sgdstudy.MLP(X, y, hidden=[6, 4], l2=l2)
    return sgdstudy.CNN(X.reshape(-1, 1, 4, 4), y, hidden=[2, 3], l2=l2)


class Twin:
    """A problem as an ordinary float64 module with PyTorch's own losses."""

    def __init__(self, problem):
        X = problem.X.toarray() if scipy.sparse.issparse(problem.X) else problem.X
        self.X, self.y, self.l2, self.problem = (
            torch.tensor(X).double(),
            torch.tensor(problem.y),
            problem.l2,
            problem,
        )
        if problem.convex:
            self.module = torch.nn.Linear(problem.d, problem.outputs, bias=False).double()
            torch.nn.init.zeros_(self.module.weight)
        else:
            self.module = copy.deepcopy(problem.module).double()
        self.parameters = [p for p in self.module.parameters() if p.requires_grad]

    @property
    def theta(self):
        return torch.cat([p.detach().flatten() for p in self.parameters])

    def at(self, theta):
        other = Twin(self.problem)
        torch.nn.utils.vector_to_parameters(torch.as_tensor(theta).flatten().clone(), other.parameters)
        return other

    def loss(self, rows):
        z, y = self.module(self.X[rows]), self.y[rows]
        if not self.problem.classify:
            value = F.mse_loss(z[:, 0], y) / 2
        elif z.shape[1] == 1:
            value = F.binary_cross_entropy_with_logits(z[:, 0], y)
        else:
            value = F.cross_entropy(z, y.long())
        return value + self.l2 / 2 * sum(p.square().sum() for p in self.parameters)

    def per_sample(self, rows):
        losses = [self.loss([int(row)]) for row in rows]
        gradients = [torch.cat([g.flatten() for g in torch.autograd.grad(f, self.parameters)]) for f in losses]
        return torch.stack(losses).detach(), torch.stack(gradients)

    def metrics(self, rows, sampling, total, step):
        """Every metric of one row of the table. `total` is θ_0 + … + θ_τ."""
        n = len(self.y)
        losses, gradients = self.per_sample(range(n))
        full, b = gradients.mean(0), len(rows)
        variance, g = (gradients - full).square().sum(1).mean(), gradients[rows].mean(0)
        scatter = (gradients[rows] - g).square().sum() * (1 if sampling == "iid" else (n - 1) / n)
        found = {
            "loss": losses.mean(),
            "grad_norm_sq": full @ full,
            "variance": variance,
            "batch_loss": losses[rows].mean(),
            "batch_grad_norm_sq": g @ g,
            "variance_estimate": scatter / (b - 1) if b > 1 else np.nan,
            "batch_variance": (g - full).square().sum(),
            "batch_variance_theory": variance * (1 / b if sampling == "iid" else (n - b) / (b * (n - 1))),
            "suboptimality": losses.mean(),
            "suboptimality_estimate": losses[rows].mean(),
        }
        if self.problem.convex:
            best = self.at(self.problem.optimum)
            least, slopes = best.per_sample(range(n))
            found["suboptimality"] = losses.mean() - least.mean()
            found["suboptimality_estimate"] = (losses - least - slopes @ (self.theta - best.theta))[rows].mean()
            found["distance_sq"] = (self.theta - best.theta).square().sum()
            found["averaged_suboptimality"] = self.at(total / (step + 1)).loss(slice(None)).detach() - least.mean()
        return {name: float(value) for name, value in found.items()}


def batches(run, replica):
    sampler = Sampler(run.summary["data"]["n"], run.config["sampling"], run.config["seed"])
    key, position = sampler.keys(range(replica, replica + 1)), 0
    for step, b in enumerate(run.steps["batch"].dropna().astype(int)):
        yield sampler.rows(key, torch.tensor([step]), torch.tensor([position]), b)[0, 0]
        position += b


def follow(problem, run, replica, make_optimizer=torch.optim.SGD, measure=True):
    """The run's replica as a plain loop on the same batches: its last weights, and its rows."""
    twin, rows, total = Twin(problem), [], 0
    optimizer = make_optimizer(twin.parameters, lr=1.0)
    for step, batch in enumerate(batches(run, replica)):
        total = total + twin.theta
        if measure:
            rows.append(twin.metrics(batch, run.config["sampling"], total, step))

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = twin.loss(batch)
            loss.backward()
            return loss

        optimizer.param_groups[0]["lr"] = run.steps["lr"][step]
        optimizer.step(closure)
    return twin.theta, rows


def train_with_weights(problem, *arguments, **settings):
    run = sgdstudy.train(problem, *arguments, **{"dtype": "float64", "device": "cpu"} | settings)
    return run, torch.from_numpy(run.weights)


def assert_same_tables(a, b, tolerance=1e-10):
    for left, right in ((a.steps, b.steps), (a.seeds, b.seeds)):
        assert list(left) == list(right)
        for name in left:
            np.testing.assert_allclose(left[name], right[name], rtol=tolerance, atol=tolerance, err_msg=name)


def ridge_by_enumeration(X, y, l2, lrs):
    """E F − F* at each step and at the averaged iterate, over every sequence of single rows."""
    n, d = X.shape
    H = X.T @ X / n + l2 * np.eye(d)
    star, paths = np.linalg.solve(H, X.T @ y / n), np.zeros((1, 1, d))
    for lr in lrs:
        last = paths[:, -1, None]
        moved = last - lr * (((last * X).sum(-1) - y)[..., None] * X + l2 * last)
        paths = np.concatenate([paths.repeat(n, 0), moved.reshape(-1, 1, d)], 1)
    averaged = paths.cumsum(1) / np.arange(1, len(lrs) + 2)[:, None]
    return [np.einsum("ptd,de,pte->t", each - star, H, each - star) / 2 / len(paths) for each in (paths, averaged)]
