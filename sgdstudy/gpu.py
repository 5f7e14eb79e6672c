"""What really works on this machine's GPU. PyTorch can see a card on which nothing runs."""

import logging
import os
import shutil
import subprocess
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import torch

from sgdstudy.errors import first_line

INSTALL = (
    "CUDA 13 builds of PyTorch need driver 580 and a card of compute capability 7.5. "
    "For older ones, install its CUDA 12.6 build (see docs/cluster.md)."
)


@cache
def say_once(message: str) -> None:
    logging.getLogger("sgdstudy").warning(message)


@cache
def fault(index: int) -> str | None:
    """Why no kernel runs on this card, if none does."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=torch.device("cuda", index)).add_(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return first_line(error).partition(". ")[0]
    return None


@cache
def triton_fault() -> str | None:
    """Triton compiles a small C module on first use, which containers and compute nodes often cannot."""
    if not find_spec("triton"):
        return "it is not installed"
    if not (compiler := os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "there is no C compiler"
    trial = [compiler, "-E", "-x", "c", f"-I{sysconfig.get_config_var('INCLUDEPY')}", "-"]
    try:
        subprocess.run(trial, input=b"#include <Python.h>\n", capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return f"{compiler} does not run, or finds no Python.h"
    return None


def avoid_broken_triton() -> None:
    """From 2.14 on, PyTorch itself sends some products to Triton. Its own kernels take over where that would fail."""
    native = getattr(torch.backends, "python_native", None)
    if native and "triton" in native.available_dsls and triton_fault():
        native.triton.enabled = False


@contextmanager
def forked_torch_streams(device: torch.device) -> Iterator[None]:
    """Put back the CPU's stream, and the device's if it was drawn from. To set a card's reseeds cuDNN's RNN dropout."""
    module = None if device.type == "cpu" else torch.get_device_module(device)
    before = module and module.get_rng_state(device)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        if module and not module.get_rng_state(device).equal(before):
            module.set_rng_state(before, device)
