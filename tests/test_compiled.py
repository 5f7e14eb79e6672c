import numpy as np
from numba.core.caching import CacheImpl

from sgdstudy.compiled import compiled
from sgdstudy.steppers.cpu.links import exponentiate


def test_a_kernel_runs_where_no_cache_folder_is_writable(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    kernel = compiled(lambda x: 2 * x)
    assert kernel(21) == 42 and kernel.stats.cache_path is None


def test_the_vectorised_exponential():
    @compiled
    def run(t):
        exponentiate(t, len(t), np.empty(len(t)))

    t = -np.geomspace(1e-12, 700, 5000)
    expected = np.exp(t)
    run(t)
    np.testing.assert_allclose(t, expected, rtol=1e-13)
    np.testing.assert_allclose(t, expected, rtol=0, atol=1e-15)
