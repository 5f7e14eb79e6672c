import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which the project does not ship."""
    folder = os.environ.get("SGDSTUDY_TEST_DATA")
    if not folder:
        pytest.skip("SGDSTUDY_TEST_DATA is not set")
    return Path(folder)


def pytest_configure(config):
    if config.getoption("markexpr") != "gpu":  # So that device=auto runs the same code on every machine.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Parallel workers whose idle threads spin would starve one another.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
