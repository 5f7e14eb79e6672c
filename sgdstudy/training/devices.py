"""Choose the device and number type, and hold PyTorch's global flags for the length of a run."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from sgdstudy import gpu
from sgdstudy.errors import InputError, require_choice

DTYPES = {"float64": torch.float64, "float32": torch.float32}
CPU = torch.device("cpu")
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def resolve_device(device: Any, sparse: bool = False) -> torch.device:
    """ "auto" is a GPU on which a kernel runs. Sparse rows would be padded there, so they stay on the CPU."""
    name = str(device)
    kind, _, number = name.partition(":")
    require_choice("device", kind if number.isdigit() else name, ("auto", "cpu", "cuda"))
    if kind == "cpu" or (kind == "auto" and sparse):
        return CPU
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if kind == "auto" and not visible:
        return CPU
    if int(number or 0) >= visible:
        raise InputError(
            f"device={name} needs a CUDA GPU, and PyTorch {torch.__version__} sees {visible or 'none'}. "
            "Use device=cpu, or check the driver and CUDA_VISIBLE_DEVICES."
        )
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    index = int(number or int(os.environ.get("LOCAL_RANK", current)) % visible)  # DDP sets LOCAL_RANK.
    if not (fault := gpu.fault(index)):
        gpu.avoid_broken_triton()
        return torch.device("cuda", index)
    reason = f"PyTorch {torch.__version__} cannot run on the GPU ({fault}). {gpu.INSTALL}"
    if kind == "cuda":
        raise InputError(f"device={name} is not possible: {reason} Or use device=cpu.")
    gpu.say_once(f"Using the CPU, because {reason}")
    return CPU


def resolve_dtype(dtype: Any, default: torch.dtype) -> torch.dtype:
    name = require_choice("dtype", str(dtype).removeprefix("torch."), ("auto", *DTYPES))
    return DTYPES.get(name, default)


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """On a GPU: no TF32, and no algorithm that varies from run to run. Every flag is put back after."""
    with ExitStack() as undo:
        if device.type == "cuda":
            hold_exact_arithmetic(undo)
            undo.enter_context(torch.cuda.device(device.index if torch.cuda.is_available() else -1))
        else:
            ask_the_driver(undo)
        yield


def hold_exact_arithmetic(undo: ExitStack) -> None:
    """PyTorch has an old and a new switch for TF32, and refuses to read the old one if the two disagree."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    precisions = [matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    old = [(matmul, "allow_tf32", False), (cudnn, "allow_tf32", False)]
    new = [(owner, "fp32_precision", "ieee") for owner in precisions]
    wanted = [*old, *new, (cudnn, "deterministic", True), (cudnn, "benchmark", False)]
    for owner, name, _ in reversed(wanted):  # Setting an old switch resets the new ones, so it is put back first.
        with suppress(RuntimeError):
            undo.callback(setattr, owner, name, getattr(owner, name))
    for owner, name, value in wanted:
        setattr(owner, name, value)


def ask_the_driver(undo: ExitStack) -> None:
    """Lightning has `is_available` count cards without starting CUDA, and then saves their random streams.

    With an old driver that would crash a run on the CPU.
    """
    undo.callback(os.environ.__setitem__, NVML_CHECK, os.environ.get(NVML_CHECK, "0"))
    os.environ[NVML_CHECK] = "0"
    undo.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "CUDA initialization")
