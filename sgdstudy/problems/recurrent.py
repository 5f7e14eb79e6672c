"""Recurrent layers in a `Network`, which needs their gradients sample by sample, and in evaluation mode."""

from typing import Any

import torch
from torch import nn

FUSING = (torch.backends.cudnn, torch.backends.mkldnn)


def unfuse(module: nn.Module) -> None:
    """A fused layer hides its steps from autograd, and cuDNN's has no backward pass in evaluation mode."""
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.training, layer.dropout = True, 0.0  # The same function as in evaluation mode.
            layer.register_forward_pre_hook(stop_fusing)
            layer.register_forward_hook(resume_fusing, always_call=True)


def stop_fusing(layer: Any, *_: Any) -> None:
    layer.were_fusing = [library.enabled for library in FUSING]
    for library in FUSING:
        library.enabled = False  # type: ignore[attr-defined]


def resume_fusing(layer: Any, *_: Any) -> None:
    for library, enabled in zip(FUSING, layer.were_fusing, strict=True):
        library.enabled = enabled  # type: ignore[attr-defined]
