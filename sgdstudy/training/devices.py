"""Choose the device and number type, and hold PyTorch's global flags for the length of a run."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from sgdstudy import gpu
from sgdstudy.errors import InputError, first_line, require_choice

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
    """No TF32 or other short cut in products, and on a GPU no algorithm that varies. Every flag is put back after."""
    with ExitStack() as undo:
        hold_exact_products(undo)
        if device.type == "cuda":
            hold(undo, torch.backends.cudnn, deterministic=True, benchmark=False)
            undo.enter_context(torch.cuda.device(device.index if torch.cuda.is_available() else -1))
        else:
            ask_the_driver(undo)
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"The GPU's memory ran out ({first_line(error)}). Lower batch or data.rows, use dtype=float32, "
                "or use device=cpu."
            ) from error


def hold(undo: ExitStack, owner: Any, **values: Any) -> None:
    for name, value in values.items():
        with suppress(RuntimeError):
            undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def hold_exact_products(undo: ExitStack) -> None:
    """From 2.9 on PyTorch has old and new switches, and refuses to read an old one if they disagree.

    Setting an old switch resets the new ones, so those are read first and put back last.
    """
    backends: Any = torch.backends
    owners = [backends.cuda.matmul, getattr(backends.mkldnn, "matmul", None)]
    owners += [getattr(backends.cudnn, name, None) for name in ("conv", "rnn")]
    new: list[Any] = [owner for owner in owners if hasattr(owner, "fp32_precision")]
    for owner in new:
        undo.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    hold(undo, backends.cudnn, allow_tf32=False)
    for owner in new:
        owner.fp32_precision = "ieee"


def ask_the_driver(undo: ExitStack) -> None:
    """Lightning has `is_available` count cards without starting CUDA, and then saves their random streams.

    With an old driver that would crash a run on the CPU.
    """
    undo.callback(os.environ.__setitem__, NVML_CHECK, os.environ.get(NVML_CHECK, "0"))
    os.environ[NVML_CHECK] = "0"
    undo.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "CUDA initialization")
