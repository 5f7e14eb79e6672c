"""The Triton kernel, and CUDA graphs."""
