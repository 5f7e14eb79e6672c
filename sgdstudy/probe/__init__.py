"""Readings from any PyTorch training loop, by watching it. Nothing here knows Lightning."""
