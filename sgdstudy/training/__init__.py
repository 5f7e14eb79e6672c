"""The Lightning modules, and `train`."""
