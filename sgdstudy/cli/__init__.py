"""The commands. No other code knows Hydra."""
