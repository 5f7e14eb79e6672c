# @package _global_
# A sweep's runs side by side on this machine, through joblib.
defaults:
  - override /hydra/launcher: joblib

cluster:
  workers: auto # one for each visible GPU, or else for each core

hydra:
  mode: MULTIRUN
  launcher:
    batch_size: "1"
