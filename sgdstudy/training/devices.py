"""Choose the device and number type, and hold PyTorch's global flags for the length of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sgdstudy.errors import InputError, require_choice

DTYPES = {"float64": torch.float64, "float32": torch.float32}


def resolve_device(device: Any) -> torch.device:
    name = str(device)
    kind, _, index = name.partition(":")
    require_choice("device", kind if index.isdigit() else name, ("auto", "cpu", "cuda"))
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= visible:
        raise InputError(
            f"device={name} needs a CUDA GPU, and PyTorch {torch.__version__} sees {visible or 'none'}. "
            "Use device=cpu, or check the driver and CUDA_VISIBLE_DEVICES."
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def resolve_dtype(dtype: Any, default: torch.dtype) -> torch.dtype:
    name = require_choice("dtype", str(dtype).removeprefix("torch."), ("auto", *DTYPES))
    return DTYPES.get(name, default)


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """On a GPU: no TF32, and no algorithm that varies from run to run. The flags are put back after."""
    if device.type != "cuda":
        yield
        return
    backends = torch.backends
    wanted = [
        (backends.cuda.matmul, "fp32_precision", "ieee"),
        (backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
        (backends.cudnn.rnn, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
        (backends.cudnn, "deterministic", True),
        (backends.cudnn, "benchmark", False),
    ]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
    try:
        for owner, name, value in wanted:
            setattr(owner, name, value)
        with torch.cuda.device(device.index if torch.cuda.is_available() else -1):
            yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)
