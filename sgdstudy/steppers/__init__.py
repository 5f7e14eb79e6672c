"""Advance a block of steps: in PyTorch, Numba or Triton."""
