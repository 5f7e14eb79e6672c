"""The benchmark's cases. Each section yields the rows of one table."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import scipy.sparse
import torch
from peers import jax_study, loops
from torch.utils.flop_counter import FlopCounterMode

import sgdstudy
from sgdstudy import data, schedules
from sgdstudy.steppers.cpu.product import product
from sgdstudy.steppers.cpu.stepper import aligned_zeros

LR, L2, ROUNDS = 0.01, 0.01, 4
DATA = Path(os.environ.get("SGDSTUDY_TEST_DATA", "datasets"))
Row = dict[str, Any]


def side_by_side(*runs: Callable[[], Any], rounds: int = ROUNDS) -> list[float]:
    """Each one's best seconds, taking turns, after a first round that compiles and warms up."""

    def seconds(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return np.min([[seconds(run) for run in runs] for _ in range(rounds + 1)][-max(rounds, 1) :], axis=0).tolist()


@cache
def linear(kind: str, n: int = 4096, d: int = 64) -> Any:
    if kind == "a9a" and (DATA / "libsvm/a9a").exists():
        loaded = data.load("file", classify=True, path=str(DATA / "libsvm/a9a"))
        return sgdstudy.Logistic(loaded.X, loaded.y, L2)
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    if kind == "a9a":  # A stand-in of the same size and density.
        X = scipy.sparse.random_array((32561, 123), density=0.113, rng=rng, format="csr")
    z = X @ rng.standard_normal(X.shape[1]) / X.shape[1] ** 0.5 + rng.standard_normal(X.shape[0])
    classes = z.argsort().argsort() * (10 if kind == "multinomial" else 2) // len(z)
    return sgdstudy.Ridge(X, z, L2) if kind == "ridge" else sgdstudy.Logistic(X, classes, L2)


@cache
def network(kind: str, source: str, **options: Any) -> Any:
    """On digits, or on 4,096 random images of MNIST's size."""
    make = sgdstudy.MLP if kind == "mlp" else sgdstudy.CNN
    if source == "digits":
        digits = data.load("digits", classify=True, network=True, holdout=0)
        return make(digits.X, digits.y)
    return make(
        np.random.default_rng(0).standard_normal((4096, 1, 28, 28), np.float32),
        np.arange(4096) % 10,
        **options,
    )


def ours(problem: Any, batch: Any, seeds: int, steps: int, every: int, **settings: Any) -> Callable[[], Any]:
    settings = {"schedule": schedules.Sqrt(LR), "device": "cpu"} | settings
    return partial(sgdstudy.train, problem, batch=batch, seeds=seeds, steps=steps, measure_every=every, **settings)


@cache
def flops_per_second(dtype: Any = np.float64) -> float:
    """Of all the cores, from our product on matrices in the first-level cache. It is faster here than BLAS."""
    A, B, C = (aligned_zeros((64 * 64,), dtype) for _ in range(3))
    columns, width = np.arange(64), 128 // A.itemsize
    rows, lines = 64 * columns, width * columns

    @numba.njit
    def repeat(A: Any, B: Any, C: Any) -> None:
        for _ in range(20_000):
            product(A, rows, columns, B, lines, C, lines, width, False)

    return torch.get_num_threads() * 20_000 * 2 * 64 * 64 * width / side_by_side(lambda: repeat(A, B, C))[0]


def product_floor(problem: Any, batch: int, every: int) -> float:
    """Nanoseconds a seed-step for its matrix products alone, at the peak speed."""
    per_row = 4 * problem.outputs * problem.X.size / problem.n
    exact = problem.d**2 if problem.quadratic else problem.n * per_row
    return 1e9 * (batch * per_row + exact / every) / flops_per_second()


def against_jax(label: str, problem: Any, batch: Any, seeds: int, steps: int, every: int, **settings: Any) -> Row:
    """JAX always draws with replacement, at a fixed batch. For the full batch it runs one seed, as we do."""
    size = problem.n if batch == "full" else settings.pop("mean_batch", batch)
    peer = jax_study.linear(problem, LR, size, seeds, steps, every)
    mine, theirs = (
        1e9 * t / (seeds * steps) for t in side_by_side(ours(problem, batch, seeds, steps, every, **settings), peer)
    )
    shape = {
        "problem": label,
        "n × d": f"{problem.n} × {problem.d}",
        "batch": batch,
        "seeds": seeds,
        "steps": steps,
    }
    return shape | {
        "exact every": every,
        "ours, ns": mine,
        "JAX, ns": theirs,
        "floor, ns": product_floor(problem, size, every),
        "speed-up": theirs / mine,
    }


def convex() -> Iterator[Row]:
    """`sgdstudy.train` beside hand-written JAX, for each seed-step."""
    rows = []
    for kind, *settings in [
        ("ridge", 8, 64, 20_000, 1),
        ("logistic", 64, 32, 1_000, 1),
        ("logistic", 1, 64, 100_000, 1000),
        ("logistic", 64, 64, 10_000, 100),
        ("a9a", 16, 64, 20_000, 1000),
    ]:
        rows.append(against_jax(kind, linear(kind), *settings))
        yield rows[-1]
    yield {
        "problem": "geometric mean",
        "speed-up": float(np.exp(np.mean([np.log(row["speed-up"]) for row in rows]))),
    }


def shapes() -> Iterator[Row]:
    """Other shapes and schemes beside JAX, for each seed-step."""
    logistic = linear("logistic")
    yield against_jax("logistic", logistic, 1, 1, 400_000, 10_000)
    yield against_jax("logistic", logistic, 64, 1, 20_000, 100)
    yield against_jax("logistic", logistic, 8, 1024, 2_000, 500)
    yield against_jax("logistic", logistic, 1024, 16, 1_000, 100)
    yield against_jax("logistic", logistic, "full", 1, 2_000, 1)
    yield against_jax("logistic", linear("logistic", d=2), 8, 32, 50_000, 1000)
    yield against_jax("ridge", linear("ridge", d=2), 8, 32, 50_000, 1)
    yield against_jax("logistic", linear("logistic", d=2000), 16, 16, 2_000, 200)
    yield against_jax("ridge", linear("ridge", d=2000), 16, 16, 2_000, 200)
    yield against_jax("multinomial", linear("multinomial"), 64, 32, 2_000, 200)
    yield against_jax("a9a", linear("a9a"), 256, 8, 4_000, 400)
    yield against_jax("distinct", logistic, 64, 32, 10_000, 1000, sampling="distinct")
    yield against_jax("shuffle", logistic, 64, 32, 10_000, 1000, sampling="shuffle")
    growing = schedules.StagedBatch(LR, [1000] * 3)
    yield against_jax("staged_batch", logistic, 32, 32, 4_000, 1000, schedule=growing, mean_batch=120)


def compared(label: str, peer: str, mine: Any, count: int, theirs: Any, their_count: int, rounds: int = 3) -> Row:
    a, b = side_by_side(mine, theirs, rounds=rounds)
    a, b = 1e6 * a / count, 1e6 * b / their_count
    return {"case": label, "peer": peer, "ours, µs": a, "peer, µs": b, "speed-up": b / a}


def network_floor(problem: Any) -> float:
    """Microseconds for a batch's products, forward and backward, at the peak speed."""
    x, _ = problem.some_rows(64)
    with FlopCounterMode(display=False) as counter:
        problem.as_module()(x).sum().backward()
    return 1e6 * counter.get_total_flops() / flops_per_second(np.float32)


def networks() -> Iterator[Row]:
    """Networks at batch 64 beside JAX, for each seed-step. We also measure exactly at both ends, and the curvature."""
    for label, problem, peer, seeds, steps in [
        ("MLP 64-32-10", network("mlp", "digits"), jax_study.mlp, 32, 4000),
        ("MLP 784-128-10", network("mlp", "images", hidden=128), jax_study.mlp, 8, 2000),
        ("CNN 16-32, 8 × 8", network("cnn", "digits"), jax_study.cnn, 8, 2000),
        ("CNN 16-32, 28 × 28", network("cnn", "images"), jax_study.cnn, 4, 600),
    ]:
        mine, theirs = ours(problem, 64, seeds, steps, steps), peer(problem, LR, 64, seeds, steps // 2)
        row = compared(f"{label}, seeds={seeds}", "JAX", mine, seeds * steps, theirs, seeds * steps // 2, rounds=2)
        yield row | {"floor, µs": network_floor(problem)}


def variants() -> Iterator[Row]:
    """Other optimisers and sampling beside plain SGD, on 3000 × 40 logistic at batch 32, for each seed-step."""
    run, count = partial(ours, linear("logistic", 3000, 40), 32, 32, 20_000, 2000), 32 * 20_000
    cases = [*({"optimizer": name} for name in ("momentum", "adam", "svrg")), {"sampling": "shuffle"}]
    plain, *taken = side_by_side(run(), *(run(**case) for case in cases))
    for case, seconds in zip([{"optimizer": "sgd"}, *cases], [plain, *taken], strict=True):
        yield {"case": next(iter(case.values())), "ns": 1e9 * seconds / count, "× plain SGD": seconds / plain}


def shared() -> Iterator[Row]:
    """Alone, and beside one busy process."""
    cases = {
        "MLP 64-32-10": ours(network("mlp", "digits"), 64, 32, 4000, 4000),
        "logistic, momentum": ours(linear("logistic"), 64, 32, 20_000, 2000, optimizer="momentum"),
    }
    alone = side_by_side(*cases.values())
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            beside = side_by_side(*cases.values())
        finally:
            busy.kill()
    for label, free, crowded in zip(cases, alone, beside, strict=True):
        yield {"case": label, "alone, s": free, "beside, s": crowded, "slower by": crowded / free}


def loop() -> Iterator[Row]:
    """Beside a one-seed PyTorch loop with the same estimates, at batch 64, for each seed-step."""
    cases = [(f"logistic, {getattr(name, '__name__', name)}", linear("logistic"), seeds, 2000, name)
             for name in ("adam", torch.optim.RMSprop) for seeds in (1, 32)]  # fmt: skip
    cases += [
        ("MLP 64-32-10", network("mlp", "digits"), 1, 2000, "sgd"),
        ("MLP 784-1024-1024-10", network("mlp", "images", hidden=(1024, 1024)), 1, 600, "sgd"),
        ("CNN 16-32, 8 × 8", network("cnn", "digits"), 1, 1000, "sgd"),
        ("CNN 16-32, 28 × 28", network("cnn", "images"), 1, 600, "sgd"),
    ]
    for label, problem, seeds, steps, optimizer in cases:
        mine = ours(problem, 64, seeds, steps, steps, optimizer=optimizer)
        theirs = loops.pytorch(problem, LR, 64, steps // 2, optimizer)
        yield compared(f"{label}, seeds={seeds}", "PyTorch loop", mine, seeds * steps, theirs, steps // 2, rounds=2)


def others() -> Iterator[Row]:
    """Beside the other peers, for each seed-step."""
    logistic, wide, steps = linear("logistic"), linear("logistic", 2000, 200), 2_000_000
    mine, theirs = ours(wide, 1, 1, steps, steps), loops.scikit_learn(wide, LR, steps)
    yield compared(
        "logistic 2000 × 200, batch 1, one seed", "scikit-learn, measuring nothing", mine, steps, theirs, steps
    )
    with tempfile.TemporaryDirectory() as folder:

        def logged() -> None:
            ours(logistic, 64, 32, 1000, 1, out=tempfile.mkdtemp(dir=folder), report=False)()

        script = loops.lightning_script(logistic, LR, 64, 300, folder)
        yield compared("logistic, exact at every step, logged", "Lightning script", logged, 32_000, script, 300)


def search() -> Iterator[Row]:
    """The search for the best step, beside the time that Optuna's default sampler needs to get as close."""
    from peers.searches import rows

    return rows(
        {
            "logistic": linear("logistic"),
            "ridge": linear("ridge"),
            "a9a": linear("a9a"),
            "MLP": network("mlp", "digits"),
        }
    )


def commands() -> Iterator[Row]:
    """Whole processes."""
    scripts = Path(__file__).resolve().parents[1]

    def seconds(*arguments: Any, rounds: int = 3) -> float:
        with tempfile.TemporaryDirectory() as folder:
            run = partial(subprocess.run, [sys.executable, *arguments], cwd=folder, capture_output=True)
            return side_by_side(run, rounds=rounds)[0]

    baseline = seconds("-c", "import lightning")
    yield {"command": 'python -c "import lightning"', "seconds": baseline, "× the import": 1.0}
    quick = ["train.py --help", "train.py bacth=8", "train.py", "train.py report=false"]
    longer = [f"train.py problem={name}" for name in ("mlp", "cnn")] + ["tune.py", "tune.py target=0.01"]
    for line in [*quick, *longer, "reproduce.py experiment=batch_variance problem=logistic"]:
        script, *arguments = line.split()
        taken = seconds(scripts / script, *arguments, rounds=2 if line in quick else 0)
        yield {"command": line, "seconds": taken, "× the import": taken / baseline}


def gpu() -> Iterator[Row]:
    """On one card, for each seed-step. The floor is the time to stream the batch's rows from its L2 cache."""
    size = torch.cuda.get_device_properties().L2_cache_size // 4
    cached = torch.zeros(size // 4, device="cuda").expand(256, -1)  # Each row reads the same memory.
    bandwidth = 256 * size / side_by_side(lambda: (cached.sum(1), torch.cuda.synchronize()), rounds=20)[0]
    logistic, mlp = linear("logistic"), network("mlp", "digits")
    cases = [(logistic, batch, seeds, 20_000 if seeds == 64 else 5_000) for batch in (1, 64) for seeds in (64, 4096)]
    for problem, batch, seeds, steps in [*cases, (mlp, 64, 256, 5_000), (network("cnn", "digits"), 64, 32, 1_000)]:
        runs = [ours(problem, batch, seeds, steps, 1000 if problem.convex else steps, device="cuda")]
        if jax_study.has_gpu():
            peer = (
                partial(jax_study.linear, every=1000)
                if problem.convex
                else getattr(jax_study, problem.settings()["name"])
            )
            runs.append(peer(problem, LR, batch, seeds, steps, platform="gpu"))
        mine, *theirs = (1e9 * t / (seeds * steps) for t in side_by_side(*runs, rounds=2))
        floor = 1e9 * batch * problem.X[0].nbytes / bandwidth
        row = {
            "problem": problem.settings()["name"],
            "batch": batch,
            "seeds": seeds,
            "ours, ns": mine,
            "× the floor": mine / floor,
        }
        yield row | ({"JAX, ns": theirs[0], "speed-up": theirs[0] / mine} if theirs else {"JAX, ns": "needs jax[cuda]"})


def meters() -> Iterator[Row]:
    """What the three callbacks add to a Lightning step at batch 64, beside what each peer adds."""
    from peers.meters import rows

    return rows()
