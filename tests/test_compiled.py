import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from numba.core.caching import CacheImpl

from sgdstudy.compiled import compiled
from sgdstudy.steppers.cpu.functions import ACTIVATIONS, activate, exp, log
from sgdstudy.steppers.cpu.simd import lanes, load, store


def test_a_kernel_runs_where_no_cache_folder_is_writable(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    kernel = compiled(lambda x: 2 * x)
    assert kernel(21) == 42 and kernel.stats.cache_path is None


@numba.njit
def applied(function, values, *first):
    out = np.empty_like(values)
    for at in range(0, len(values), lanes(values)):
        store(out, at, function(*first, load(values, at)))
    return out


@numba.njit
def activation(kind, part, z):
    return activate(kind, z)[part]


def test_the_vectorised_exponential_and_logarithm():
    t, x = -np.geomspace(1e-12, 700, 4096), np.geomspace(1, 1e300, 4096)
    np.testing.assert_allclose(applied(exp, t), np.exp(t), rtol=1e-13)
    np.testing.assert_allclose(applied(exp, t), np.exp(t), rtol=0, atol=1e-15)
    for values in (x, 1 + 1 / x**0.05):
        np.testing.assert_allclose(applied(log, values), np.log(values), rtol=1e-14)


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 2e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize("kind", range(5))
def test_the_vectorised_activations(kind, dtype, error):
    size = np.geomspace(1e-9, 1e4, 2048)
    z = np.concatenate([-size, size]).astype(dtype)
    given = torch.tensor(z).double().requires_grad_()
    value = getattr(torch.nn.functional, ACTIVATIONS[kind])(given)
    for part, expected in enumerate([value.detach(), *torch.autograd.grad(value.sum(), given)]):
        np.testing.assert_allclose(applied(activation, z, kind, part), expected, rtol=error, atol=error)


def test_a_first_run_says_that_it_compiles(tmp_path):
    code = "import numpy; from sgdstudy.runs.moments import row_moments; row_moments(numpy.ones((2, 2)))"
    cache = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    runs = [subprocess.run([sys.executable, "-c", code], env=cache, capture_output=True, check=True) for _ in range(2)]
    assert [b"Compiling" in run.stderr for run in runs] == [True, False]
